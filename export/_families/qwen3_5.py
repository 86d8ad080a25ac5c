"""Qwen3.5: the gated delta rule in most layers, and gated attention in the rest."""

from dataclasses import replace

from catlass_ep.export._families.description import DecoderConfig, Names, Recurrence
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import layers_of_type, llama_with, partial_rotary, with_recurrence
from catlass_ep.export._families.sparse import read_experts, with_experts

# Those layers predict further tokens, and take no part in the logits.
_NAMES = Names(ignored=rf"{Names.ignored}|^mtp\.")


def qwen3_5(fields: ConfigFields) -> DecoderConfig:
    fields.require({"hidden_act": "silu", "attn_output_gate": True, "mlp_only_layers": []})
    sizes = ("num_key_heads", "key_head_dim", "num_value_heads", "value_head_dim")
    settings = Recurrence(
        fields.count("linear_conv_kernel_dim"),
        False,
        False,
        *(fields.count(f"linear_{key}") for key in sizes),
    )
    # Its rotary embedding has three axes, which all hold the same position in a text.
    config = llama_with(fields, partial_rotary(fields))
    config = with_recurrence(config, layers_of_type(fields, "linear_attention"), "gated_delta", settings)
    return replace(config, head_norms=True, output_gate=True, norm_offset=1.0, names=_NAMES)


def qwen3_5_moe(fields: ConfigFields) -> DecoderConfig:
    fields.assume(intermediate_size=(width := fields.count("shared_expert_intermediate_size")))
    experts = replace(
        read_experts(fields, "num_experts", "moe_intermediate_size"),
        shared="{mixture}.shared_expert",
        shared_width=width,
        shared_gate="{mixture}.shared_expert_gate",
    )
    return with_experts(qwen3_5(fields), experts)
