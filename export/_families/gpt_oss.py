"""gpt-oss: attention sinks, windows in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from catlass_ep.export._families.dense import ministral
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.sparse import read_experts


def gpt_oss(fields: ConfigFields) -> DecoderConfig:
    # The published configs repeat two fields under these names, and transformers reads neither.
    fields.assume(hidden_act="silu", experts_per_token=None, initial_context_length=None)
    clamping = {
        "alpha": fields.positive("swiglu_alpha"),
        "beta": 1.0,
        "limit": fields.positive("swiglu_limit"),
    }
    experts = read_experts(fields, "num_local_experts", "intermediate_size")
    experts = replace(experts, has_biases=True, interleaved=True, clamping=clamping)
    return ministral(fields).with_attention(sinks=True).with_mlp(experts=experts)
