"""LFM2: a gated short convolution in most layers."""

from dataclasses import replace

from catlass_ep.export._families.description import DecoderConfig, Names, Recurrence
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import layers_of_type, llama, with_recurrence
from catlass_ep.export._families.sparse import read_experts, with_experts

_NAMES = Names(
    final_norm="embedding_norm",
    attention_out="out_proj",
    head_norms=("q_layernorm", "k_layernorm"),
    mlp="feed_forward",
    mlp_in=("w1", "w3"),
    mlp_out="w2",
    norms_before=("operator_norm", "ffn_norm"),
)


def _with_convolutions(fields: ConfigFields) -> DecoderConfig:
    fields.assume(rms_norm_eps=fields.positive("norm_eps"), hidden_act="silu")
    settings = Recurrence(fields.count("conv_L_cache"), fields.flag("conv_bias"), fields.flag("conv_bias"))
    config = with_recurrence(llama(fields), layers_of_type(fields, "conv"), "short_conv", settings)
    return replace(config, head_norms=True, names=_NAMES)


def lfm2(fields: ConfigFields) -> DecoderConfig:
    config = _with_convolutions(fields)
    if not fields.flag("block_auto_adjust_ff_dim"):
        return config
    width = int(2 * config.intermediate / 3)
    if factor := fields.positive_or_zero("block_ffn_dim_multiplier"):
        width = int(factor * width)
        width += -width % fields.count("block_multiple_of")
    return replace(config, intermediate=width)


def lfm2_moe(fields: ConfigFields) -> DecoderConfig:
    routing = {"normalize": fields.flag("norm_topk_prob"), "scale": fields.positive("routed_scaling_factor")}
    experts = read_experts(fields, "num_experts", "moe_intermediate_size", scoring="sigmoid", **routing)
    experts = replace(experts, choice_bias="{mixture}.expert_bias" * fields.flag("use_expert_bias"))
    first = fields.count_or_zero("num_dense_layers")
    return with_experts(_with_convolutions(fields), experts, lambda index: index >= first)
