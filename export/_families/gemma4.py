"""The text part of Gemma 4: heads that differ by layer, shared caches, and an embedding for each layer."""

import math
from dataclasses import replace

from catlass_ep._base.errors import InputError
from catlass_ep.export._families.dense import GEMMA_NAMES
from catlass_ep.export._families.description import DecoderConfig, Names, Rotary
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import llama_with, with_windows
from catlass_ep.export._families.rotary import read_rotary
from catlass_ep.export._families.sparse import read_experts


def gemma4(fields: ConfigFields) -> DecoderConfig:
    if fields.get("use_bidirectional_attention", object, "") != "vision":
        fields.require({"use_bidirectional_attention": False})
    config = with_windows(fields, llama_with(fields, None, "hidden_activation"))
    config = config.with_attention(scale=1.0, head_norms=True, value_norm=True)
    config = _with_heads_by_layer(fields, config)
    count = len(config.layers)
    sharing = range(max(count - fields.count_or_zero("num_kv_shared_layers"), 0), count)
    config = _with_shared_caches(fields, config, sharing)
    if fields.flag("use_double_wide_mlp"):
        config = config.with_mlp(sharing, width=2 * fields.count("intermediate_size"))
    if input_size := fields.count_or_zero("hidden_size_per_layer_input"):
        fields.require({"vocab_size_per_layer_input": config.vocabulary})
    # A checkpoint may hold keys and values for the layers that make none.
    ignored = rf"{Names.ignored}|layers\.({'|'.join(map(str, sharing))})\.self_attn\.[kv]_(proj|norm)\."
    config = replace(
        config,
        layer_input_size=input_size,
        layer_scalars=True,
        embedding_scale=math.sqrt(config.hidden),
        logits_softcap=fields.positive_or_zero("final_logit_softcapping"),
        names=replace(GEMMA_NAMES, ignored=ignored),
    )
    if not fields.flag("enable_moe_block"):
        return config
    fields.assume(num_experts_per_tok=fields.count("top_k_experts"))
    experts = read_experts(fields, "num_experts", "moe_intermediate_size")
    return config.with_mlp(experts=replace(experts, beside_dense=True))


def _with_heads_by_layer(fields: ConfigFields, config: DecoderConfig) -> DecoderConfig:
    overrides = {int(key): value for key, value in fields.get("per_layer_config", dict, {}).items()}
    sections = ConfigFields(fields.where, fields.get("rope_parameters", dict))
    usual = config.attentions[0]
    # Layers of one type and head size share a Rotary, so that the graph holds its table once.
    rotaries: dict[tuple[str, int], Rotary] = {}
    for index, kind in enumerate(fields.for_each_layer("layer_types")):
        layer = ConfigFields(f"per_layer_config in {fields.where}", overrides.get(index, {}))
        size = layer.count("head_dim", usual.head_size)
        config = config.with_attention(
            [index],
            head_size=size,
            kv_heads=layer.count("num_key_value_heads", usual.kv_heads),
            rotary=rotaries.setdefault((kind, size), read_rotary(fields, sections.get(kind, dict), size)),
            keys_as_values=fields.flag("attention_k_eq_v") and kind == "full_attention",
        )
        layer.require(dict.fromkeys(layer.unread()))
    return config


def _with_shared_caches(fields: ConfigFields, config: DecoderConfig, sharing: range) -> DecoderConfig:
    """Each of the ``sharing`` layers reads the cache of the last earlier layer of its type."""
    kinds = fields.for_each_layer("layer_types")
    sizes = [attention.head_size for attention in config.attentions]
    makers = {kind: index for index, kind in enumerate(kinds[: sharing.start])}
    for index in sharing:
        maker = makers.get(kinds[index])
        if maker is None or sizes[maker] != sizes[index]:
            raise InputError(
                f"in {fields.where}, layer {index} shares a cache, but no layer makes one for it"
            )
        config = config.with_attention([index], cache_of=maker)
    return config
