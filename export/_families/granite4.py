"""Granite 4: Mamba-2 in most layers, and an MLP that experts may join."""

import math
from dataclasses import replace

from catlass_ep.export._families.dense import with_multipliers
from catlass_ep.export._families.description import DecoderConfig, Mamba2Settings, Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import head_size, layers_of_type, llama_with, whole_head_rotary
from catlass_ep.export._families.sparse import read_experts

_NAMES = Names(mlp="shared_mlp", mlp_in=("input_linear",), mlp_out="output_linear")


def granite4(fields: ConfigFields) -> DecoderConfig:
    if tuple(fields.get("time_step_limit", object, ())) not in [(), (0, math.inf)]:  # type: ignore[arg-type]
        fields.require({"time_step_limit": [0.0, math.inf]})
    fields.require({"hidden_act": "silu"})
    has_rotary = fields.get("position_embedding_type", str, "") == "rope"
    config = llama_with(fields, whole_head_rotary(fields, head_size(fields)) if has_rotary else None)
    mamba = Mamba2Settings(
        taps=fields.count("mamba_d_conv"),
        conv_bias=fields.flag("mamba_conv_bias"),
        projection_bias=fields.flag("mamba_proj_bias"),
        key_heads=fields.count("mamba_n_groups"),
        key_size=fields.count("mamba_d_state"),
        heads=fields.count("mamba_n_heads"),
        value_size=fields.count("mamba_d_head"),
    )
    config = config.with_mixer(mamba, layers_of_type(fields, "linear_attention"))
    width = fields.count("shared_intermediate_size")
    config = replace(with_multipliers(fields, config).with_mlp(width=width), names=_NAMES)
    if not fields.count_or_zero("num_local_experts"):
        return config
    experts = read_experts(fields, "num_local_experts", "intermediate_size")
    return config.with_mlp(experts=replace(experts, shared="{layer}.shared_mlp", shared_width=width))
