"""Families without experts."""

import math
from dataclasses import replace

from catlass_ep.export._families.description import DecoderConfig, Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import (
    head_size,
    llama,
    llama_with,
    partial_rotary,
    whole_head_rotary,
    with_rotaries_by_type,
    with_windows,
)

GEMMA_NAMES = Names(
    norms_before=("input_layernorm", "pre_feedforward_layernorm"),
    norms_after=("post_attention_layernorm", "post_feedforward_layernorm"),
)
_GPT2_NAMES = Names(
    roots=("transformer.", ""),
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
    attention="attn",
    qkv=("c_attn",),
    attention_out="c_proj",
    mlp_in=("c_fc",),
    mlp_out="c_proj",
    norms_before=("ln_1", "ln_2"),
    transposed=True,
    ignored=r"\.attn\.(masked_)?bias$",
)


def with_one_window(fields: ConfigFields, config: DecoderConfig) -> DecoderConfig:
    """Gives every layer the config's window, if there is one."""
    window = fields.count_or_zero("sliding_window")
    kind = "sliding_attention" if window else "full_attention"
    fields.require({"layer_types": [kind] * len(config.layers)})
    return config.with_attention(window=window)


def mistral(fields: ConfigFields) -> DecoderConfig:
    return with_one_window(fields, llama(fields))


def ministral(fields: ConfigFields) -> DecoderConfig:
    return with_windows(fields, llama(fields))


def qwen2(fields: ConfigFields) -> DecoderConfig:
    return ministral(fields).with_attention(qkv_bias=True, out_bias=False)


def qwen3(fields: ConfigFields) -> DecoderConfig:
    return ministral(fields).with_attention(head_norms=True)


def _gemma(fields: ConfigFields, config: DecoderConfig) -> DecoderConfig:
    # Only hidden_activation counts; older configs repeat it here.
    fields.get("hidden_act", str, "")
    scale = fields.positive("query_pre_attn_scalar") ** -0.5
    return replace(
        config.with_attention(scale=scale, softcap=fields.positive_or_zero("attn_logit_softcapping")),
        norm_offset=1.0,
        embedding_scale=math.sqrt(config.hidden),
        logits_softcap=fields.positive_or_zero("final_logit_softcapping"),
        names=GEMMA_NAMES,
    )


def gemma2(fields: ConfigFields) -> DecoderConfig:
    rotary = whole_head_rotary(fields, head_size(fields))
    config = llama_with(fields, rotary, "hidden_activation")
    return _gemma(fields, with_windows(fields, config))


def gemma3(fields: ConfigFields) -> DecoderConfig:
    # transformers stores this for Gemma 3 but does not apply it, so there is nothing to match.
    fields.require({"attn_logit_softcapping": None})
    return _gemma(fields, with_rotaries_by_type(fields, "hidden_activation")).with_attention(head_norms=True)


def phi3(fields: ConfigFields) -> DecoderConfig:
    config = with_one_window(fields, llama_with(fields, partial_rotary(fields)))
    return replace(config, names=Names(qkv=("qkv_proj",), mlp_in=("gate_up_proj",)))


def gpt2(fields: ConfigFields) -> DecoderConfig:
    hidden = fields.count("n_embd")
    as_llama = {
        "vocab_size": fields.count("vocab_size"),
        "hidden_size": hidden,
        "intermediate_size": fields.count("n_inner", 4 * hidden),
        "num_hidden_layers": fields.count("n_layer"),
        "num_attention_heads": fields.count("n_head"),
        "max_position_embeddings": fields.count("n_positions"),
        "rms_norm_eps": fields.positive("layer_norm_epsilon"),
        "activation_function": fields.get("activation_function", str),
        "tie_word_embeddings": fields.flag("tie_word_embeddings"),
        "attention_bias": True,
        "mlp_bias": True,
    }
    config = llama_with(ConfigFields(fields.where, as_llama), None, "activation_function")
    scale = config.attentions[0].head_size ** -0.5 if fields.flag("scale_attn_weights") else 1.0
    fades = fields.flag("scale_attn_by_inverse_layer_idx")
    for index in range(len(config.layers)):
        config = config.with_attention([index], scale=scale / (index + 1) if fades else scale)
    return replace(config.with_mlp(gated=False), layer_norm=True, norm_bias=True, names=_GPT2_NAMES)


def granite(fields: ConfigFields) -> DecoderConfig:
    return with_multipliers(fields, llama(fields))


def with_multipliers(fields: ConfigFields, config: DecoderConfig) -> DecoderConfig:
    scale = fields.positive("attention_multiplier")
    return replace(
        config.with_attention(scale=scale),
        embedding_scale=fields.positive("embedding_multiplier"),
        residual_scale=fields.positive("residual_multiplier"),
        logits_scale=1 / fields.positive("logits_scaling"),
    )
