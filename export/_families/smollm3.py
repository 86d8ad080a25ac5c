"""SmolLM3: some layers have no rotary embedding."""

from catlass_ep.export._families.dense import ministral
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import with_layers


def smollm3(fields: ConfigFields) -> DecoderConfig:
    # Despite the name, 1 marks a layer that has one.
    turns = fields.for_each_layer("no_rope_layers")
    return with_layers(ministral(fields), lambda index: {} if turns[index] else {"rotary": None})
