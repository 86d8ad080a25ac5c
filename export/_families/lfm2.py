"""LFM2: a gated short convolution in most layers."""

from dataclasses import replace

from catlass_ep.export._families.description import DecoderConfig, Names, ShortConvSettings
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import layers_of_type, llama
from catlass_ep.export._families.sparse import read_experts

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
    bias = fields.flag("conv_bias")
    conv = ShortConvSettings(taps=fields.count("conv_L_cache"), conv_bias=bias, projection_bias=bias)
    config = llama(fields).with_attention(head_norms=True).with_mixer(conv, layers_of_type(fields, "conv"))
    return replace(config, names=_NAMES)


def lfm2(fields: ConfigFields) -> DecoderConfig:
    config = _with_convolutions(fields)
    if not fields.flag("block_auto_adjust_ff_dim"):
        return config
    width = int(2 * fields.count("intermediate_size") / 3)
    if factor := fields.positive_or_zero("block_ffn_dim_multiplier"):
        width = int(factor * width)
        width += -width % fields.count("block_multiple_of")
    return config.with_mlp(width=width)


def lfm2_moe(fields: ConfigFields) -> DecoderConfig:
    routing = {"normalize": fields.flag("norm_topk_prob"), "scale": fields.positive("routed_scaling_factor")}
    experts = read_experts(fields, "num_experts", "moe_intermediate_size", scoring="sigmoid", **routing)
    if fields.flag("use_expert_bias"):
        experts = replace(experts, choice_bias="{mixture}.expert_bias")
    config = _with_convolutions(fields)
    sparse = range(fields.count_or_zero("num_dense_layers"), len(config.layers))
    return config.with_mlp(sparse, experts=experts)
