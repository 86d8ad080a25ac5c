"""SmolLM3: some layers have no rotary embedding."""

from catlass_ep.export._families.dense import ministral
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields


def smollm3(fields: ConfigFields) -> DecoderConfig:
    # Despite the name, 1 marks a layer that has one.
    without = [
        index for index, has_rotary in enumerate(fields.for_each_layer("no_rope_layers")) if not has_rotary
    ]
    return ministral(fields).with_attention(without, rotary=None)
