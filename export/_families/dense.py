"""Families without experts."""

import math
from dataclasses import replace

from catlass_ep.export._families.description import DecoderConfig, Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import (
    head_size,
    llama,
    llama_with,
    sliding_layers,
    whole_head_rotary,
    with_layers,
)
from catlass_ep.export._families.rotary import read_rotary

_GEMMA_NAMES = Names(
    # The last two are those of the text part of a model that also sees images.
    roots=("model.", "language_model.model.", "model.language_model."),
    norms_before=("input_layernorm", "pre_feedforward_layernorm"),
    norms_after=("post_attention_layernorm", "post_feedforward_layernorm"),
    ignored=r"rotary_emb\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.",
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


def _windowed(fields: ConfigFields, config: DecoderConfig, sliding: list[bool]) -> DecoderConfig:
    window = fields.count("sliding_window") if any(sliding) else fields.count_or_zero("sliding_window")
    return with_layers(config, lambda i: {"window": window * sliding[i]})


def with_one_window(fields: ConfigFields, config: DecoderConfig) -> DecoderConfig:
    sliding = bool(fields.count_or_zero("sliding_window"))
    fields.require(
        {"layer_types": ["sliding_attention" if sliding else "full_attention"] * len(config.layers)}
    )
    return _windowed(fields, config, [sliding] * len(config.layers))


def mistral(fields: ConfigFields) -> DecoderConfig:
    return with_one_window(fields, llama(fields))


def ministral(fields: ConfigFields) -> DecoderConfig:
    return _windowed(fields, llama(fields), sliding_layers(fields))


def qwen2(fields: ConfigFields) -> DecoderConfig:
    return replace(ministral(fields), qkv_bias=True, out_bias=False)


def qwen3(fields: ConfigFields) -> DecoderConfig:
    return replace(ministral(fields), head_norms=True)


def _gemma(fields: ConfigFields, config: DecoderConfig) -> DecoderConfig:
    # Only hidden_activation counts; older configs repeat it here.
    fields.get("hidden_act", str, "")
    scale = fields.positive("query_pre_attn_scalar") ** -0.5
    config = _windowed(fields, config, sliding_layers(fields))
    return replace(
        with_layers(config, lambda _: {"scale": scale}),
        norm_offset=1.0,
        softcap=fields.positive_or_zero("attn_logit_softcapping"),
        embedding_scale=math.sqrt(config.hidden),
        logits_softcap=fields.positive_or_zero("final_logit_softcapping"),
        names=_GEMMA_NAMES,
    )


def gemma2(fields: ConfigFields) -> DecoderConfig:
    rotary = whole_head_rotary(fields, head_size(fields))
    return _gemma(fields, llama_with(fields, rotary, "hidden_activation"))


def gemma3(fields: ConfigFields) -> DecoderConfig:
    # transformers stores this for Gemma 3 but does not apply it, so there is nothing to match.
    fields.require({"attn_logit_softcapping": None})
    full, near = (
        whole_head_rotary(fields, head_size(fields), kind) for kind in ("full_attention", "sliding_attention")
    )
    config = _gemma(fields, llama_with(fields, full, "hidden_activation"))
    rotaries = [near if layer.window else full for layer in config.layers]
    return replace(with_layers(config, lambda i: {"rotary": rotaries[i]}), head_norms=True)


def phi3(fields: ConfigFields) -> DecoderConfig:
    section = fields.get("rope_parameters", dict)
    share = ConfigFields(fields.where, section).positive("partial_rotary_factor")
    rotary = read_rotary(fields, section, int(head_size(fields) * min(share, 1)))
    config = with_one_window(fields, llama_with(fields, rotary))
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
    scale = config.head_size**-0.5 if fields.flag("scale_attn_weights") else 1.0
    fades = fields.flag("scale_attn_by_inverse_layer_idx")
    config = with_layers(config, lambda i: {"scale": scale / (i + 1) if fades else scale})
    return replace(config, gated=False, layer_norm=True, names=_GPT2_NAMES)


def granite(fields: ConfigFields) -> DecoderConfig:
    scale = fields.positive("attention_multiplier")
    return replace(
        with_layers(llama(fields), lambda _: {"scale": scale}),
        embedding_scale=fields.positive("embedding_multiplier"),
        residual_scale=fields.positive("residual_multiplier"),
        logits_scale=1 / fields.positive("logits_scaling"),
    )
