"""Families with mixtures of experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep.export._families.dense import granite, mistral, with_one_window
from catlass_ep.export._families.description import DecoderConfig, Experts, Latent, Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import llama, llama_with, whole_head_rotary, with_layers
from catlass_ep.export._families.rotary import yarn_magnitude


def read_experts(fields: ConfigFields, count_key: str, width_key: str, **routing: Any) -> Experts:
    count, top_k = fields.count(count_key), fields.count("num_experts_per_tok")
    groups, kept = routing.get("groups", 1), routing.get("top_groups", 1)
    if (
        count % groups
        or kept > groups
        or top_k > count // groups * kept
        or routing.get("group_top_k", 1) > count // groups
    ):
        within = f" from {kept} of {groups} equal groups" if groups > 1 else ""
        raise InputError(f"{fields.where} cannot choose {top_k} of its {count} experts{within}")
    return Experts(count, fields.count(width_key), {"top_k": top_k, **routing})


def with_experts(
    config: DecoderConfig, experts: Experts, in_layer: Callable[[int], bool] = lambda _: True
) -> DecoderConfig:
    return replace(with_layers(config, lambda i: {"has_experts": in_layer(i)}), experts=experts)


def granite_moe(fields: ConfigFields) -> DecoderConfig:
    return with_experts(granite(fields), read_experts(fields, "num_local_experts", "intermediate_size"))


def mixtral(fields: ConfigFields) -> DecoderConfig:
    return with_experts(mistral(fields), read_experts(fields, "num_local_experts", "intermediate_size"))


def qwen3_moe(fields: ConfigFields) -> DecoderConfig:
    config = with_one_window(fields, replace(llama(fields), head_norms=True))
    dense, step = fields.get("mlp_only_layers", list, []), fields.count("decoder_sparse_step")
    experts = read_experts(
        fields, "num_local_experts", "moe_intermediate_size", normalize=fields.flag("norm_topk_prob")
    )
    return with_experts(config, experts, lambda i: i not in dense and (i + 1) % step == 0)


def _deepseek(fields: ConfigFields, interleaved: bool, choice_bias: str, **routing: Any) -> DecoderConfig:
    fields.require({"moe_layer_freq": 1, "num_key_value_heads": fields.count("num_attention_heads")})
    sizes = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    latent = Latent(fields.count_or_zero("q_lora_rank"), *map(fields.count, sizes))
    config = llama_with(fields, replace(whole_head_rotary(fields, latent.rope), interleaved=interleaved))
    rope, scale = (
        ConfigFields(fields.where, fields.get("rope_parameters", dict)),
        (latent.plain + latent.rope) ** -0.5,
    )
    if rope.get("rope_type", str) != "default":
        scale *= yarn_magnitude(rope.positive("factor", 1.0), rope.positive_or_zero("mscale_all_dim")) ** 2
    routing["scale"] = fields.positive("routed_scaling_factor")
    experts = read_experts(fields, "n_routed_experts", "moe_intermediate_size", **routing)
    shared_width = experts.width * fields.count_or_zero("n_shared_experts")
    first, count = fields.count_or_zero("first_k_dense_replace"), len(config.layers)
    # The layers behind the last predict further tokens, and take no part in the logits.
    extra = range(count, count + min(fields.count_or_zero("num_nextn_predict_layers"), 64))
    names = Names(ignored="|".join([Names.ignored, *(rf"^model\.layers\.{index}\." for index in extra)]))
    config = replace(
        with_layers(config, lambda _: {"scale": scale, "mixer": "latent"}), latent=latent, names=names
    )
    return with_experts(
        config,
        replace(experts, shared_width=shared_width, choice_bias=choice_bias),
        lambda i: i >= first,
    )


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
