"""OLMo 3: the norms come after each half of a layer, and not before it."""

from dataclasses import replace

from catlass_ep.export._families.description import DecoderConfig, Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import with_rotaries_by_type

_NAMES = Names(norms_before=("", ""), norms_after=("post_attention_layernorm", "post_feedforward_layernorm"))


def olmo3(fields: ConfigFields) -> DecoderConfig:
    return replace(with_rotaries_by_type(fields).with_attention(whole_norms=True), names=_NAMES)
