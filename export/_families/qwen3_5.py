"""Qwen3.5: the gated delta rule in most layers, and gated attention in the rest."""

from dataclasses import replace

from catlass_ep.export._families.description import DecoderConfig, FurtherTokens, GatedDeltaSettings, Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import layers_of_type, llama_with, partial_rotary
from catlass_ep.export._families.sparse import read_experts

_NAMES = Names(ignored=rf"{Names.ignored}|^mtp\.")
_FURTHER_TOKENS = FurtherTokens(
    layer="mtp.layers.0",
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    final_norm="mtp.norm",
)


def qwen3_5(fields: ConfigFields) -> DecoderConfig:
    fields.require({"hidden_act": "silu", "attn_output_gate": True, "mlp_only_layers": []})
    delta = GatedDeltaSettings(
        taps=fields.count("linear_conv_kernel_dim"),
        key_heads=fields.count("linear_num_key_heads"),
        key_size=fields.count("linear_key_head_dim"),
        heads=fields.count("linear_num_value_heads"),
        value_size=fields.count("linear_value_head_dim"),
    )
    # The rotary embedding has three axes, which all hold the same position in a text.
    config = llama_with(fields, partial_rotary(fields)).with_attention(head_norms=True, output_gate=True)
    config = config.with_mixer(delta, layers_of_type(fields, "linear_attention"))
    return replace(config, norm_offset=1.0, names=_NAMES, further_tokens=_FURTHER_TOKENS)


def qwen3_5_moe(fields: ConfigFields) -> DecoderConfig:
    width = fields.count("shared_expert_intermediate_size")
    fields.assume(intermediate_size=width)
    experts = replace(
        read_experts(fields, "num_experts", "moe_intermediate_size"),
        shared="{mixture}.shared_expert",
        shared_width=width,
        shared_gate="{mixture}.shared_expert_gate",
    )
    return qwen3_5(fields).with_mlp(experts=experts)
