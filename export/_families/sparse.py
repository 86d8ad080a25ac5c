"""Families with mixtures of experts."""

from dataclasses import replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep.export._families.dense import granite, mistral, with_one_window
from catlass_ep.export._families.description import (
    DecoderConfig,
    Experts,
    FurtherTokens,
    LatentSettings,
    Names,
)
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import llama, llama_with, whole_head_rotary
from catlass_ep.export._families.rotary import yarn_magnitude


def read_experts(fields: ConfigFields, count_key: str, width_key: str, **routing: Any) -> Experts:
    count = fields.count(count_key)
    top_k = fields.count("num_experts_per_tok")
    groups = routing.get("groups", 1)
    kept = routing.get("top_groups", 1)
    if (
        count % groups
        or kept > groups
        or top_k > count // groups * kept
        or routing.get("group_top_k", 1) > count // groups
    ):
        within = f" from {kept} of {groups} equal groups" if groups > 1 else ""
        raise InputError(f"{fields.where} cannot choose {top_k} of its {count} experts{within}")
    return Experts(count, fields.count(width_key), {"top_k": top_k, **routing})


def granite_moe(fields: ConfigFields) -> DecoderConfig:
    return granite(fields).with_mlp(experts=read_experts(fields, "num_local_experts", "intermediate_size"))


def mixtral(fields: ConfigFields) -> DecoderConfig:
    return mistral(fields).with_mlp(experts=read_experts(fields, "num_local_experts", "intermediate_size"))


def qwen3_moe(fields: ConfigFields) -> DecoderConfig:
    config = with_one_window(fields, llama(fields)).with_attention(head_norms=True)
    dense = fields.get("mlp_only_layers", list, [])
    step = fields.count("decoder_sparse_step")
    sparse = [index for index in range(step - 1, len(config.layers), step) if index not in dense]
    experts = read_experts(
        fields, "num_local_experts", "moe_intermediate_size", normalize=fields.flag("norm_topk_prob")
    )
    return config.with_mlp(sparse, experts=experts)


def _latent_attention(fields: ConfigFields, interleaved: bool) -> LatentSettings:
    plain_size = fields.count("qk_nope_head_dim")
    rope_size = fields.count("qk_rope_head_dim")
    rotary = replace(whole_head_rotary(fields, rope_size), interleaved=interleaved)
    scale = (plain_size + rope_size) ** -0.5
    rope = ConfigFields(fields.where, fields.get("rope_parameters", dict))
    if rope.get("rope_type", str) != "default":
        scale *= yarn_magnitude(rope.positive("factor", 1.0), rope.positive_or_zero("mscale_all_dim")) ** 2
    return LatentSettings(
        heads=fields.count("num_attention_heads"),
        q_rank=fields.count_or_zero("q_lora_rank"),
        kv_rank=fields.count("kv_lora_rank"),
        plain_size=plain_size,
        rope_size=rope_size,
        value_size=fields.count("v_head_dim"),
        rotary=rotary,
        scale=scale,
        has_biases=fields.flag("attention_bias"),
    )


def _deepseek(fields: ConfigFields, interleaved: bool, choice_bias: str, **routing: Any) -> DecoderConfig:
    fields.require({"moe_layer_freq": 1, "num_key_value_heads": fields.count("num_attention_heads")})
    latent = _latent_attention(fields, interleaved)
    config = llama_with(fields, latent.rotary).with_mixer(latent)
    routing["scale"] = fields.positive("routed_scaling_factor")
    experts = read_experts(fields, "n_routed_experts", "moe_intermediate_size", **routing)
    shared_width = experts.width * fields.count_or_zero("n_shared_experts")
    experts = replace(experts, shared_width=shared_width, choice_bias=choice_bias)
    count = len(config.layers)
    config = config.with_mlp(range(fields.count_or_zero("first_k_dense_replace"), count), experts=experts)
    # The layers behind the last predict further tokens, and take no part in the logits.
    extra = range(count, count + min(fields.count_or_zero("num_nextn_predict_layers"), 64))
    ignored = "|".join([Names.ignored, *(rf"^model\.layers\.{index}\." for index in extra)])
    layer = f"model.layers.{count}"
    further_tokens = FurtherTokens(
        layer=layer,
        embedding_norm=f"{layer}.enorm",
        hidden_norm=f"{layer}.hnorm",
        projection=f"{layer}.eh_proj",
        final_norm=f"{layer}.shared_head.norm",
    )
    return replace(config, names=Names(ignored=ignored), further_tokens=further_tokens)


def _groups(fields: ConfigFields) -> dict[str, Any]:
    return {"groups": fields.count("n_group", 1), "top_groups": fields.count("topk_group", 1)}


def deepseek_v2(fields: ConfigFields) -> DecoderConfig:
    fields.require({"scoring_func": "softmax", "norm_topk_prob": False})
    groups = _groups(fields)
    greedy = fields.choice("topk_method", ("greedy", "group_limited_greedy")) == "greedy"
    return _deepseek(fields, True, "", normalize=False, **({} if greedy else groups))


def deepseek_v3(fields: ConfigFields) -> DecoderConfig:
    fields.require({"scoring_func": "sigmoid", "topk_method": "noaux_tc"})
    routing = {
        "scoring": "sigmoid",
        "normalize": fields.flag("norm_topk_prob"),
        "group_top_k": 2,
        **_groups(fields),
    }
    return _deepseek(fields, fields.flag("rope_interleave"), "{router}.e_score_correction_bias", **routing)
