"""The text part of Gemma 4: heads that differ by layer, shared caches, and an embedding for each layer."""

import math
from dataclasses import replace

from catlass_ep._base.errors import InputError
from catlass_ep.export._families.dense import GEMMA_NAMES
from catlass_ep.export._families.description import DecoderConfig, Layer, Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import (
    llama_with,
    sliding_layers,
    with_windows,
)
from catlass_ep.export._families.rotary import read_rotary
from catlass_ep.export._families.sparse import read_experts, with_experts


def gemma4(fields: ConfigFields) -> DecoderConfig:
    if fields.get("use_bidirectional_attention", object, "") != "vision":
        fields.require({"use_bidirectional_attention": False})
    config = with_windows(fields, llama_with(fields, None, "hidden_activation"), sliding_layers(fields))
    layers = _layers(fields, config)
    if input_size := fields.count_or_zero("hidden_size_per_layer_input"):
        fields.require({"vocab_size_per_layer_input": config.vocabulary})
    # A checkpoint may hold keys and values for the layers that make none.
    sharing = "|".join(str(index) for index, layer in enumerate(layers) if layer.cache_of is not None)
    ignored = rf"{Names.ignored}|layers\.({sharing})\.self_attn\.[kv]_(proj|norm)\."
    config = replace(
        config,
        layers=layers,
        head_norms=True,
        value_norm=True,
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
    return with_experts(config, replace(experts, beside_dense=True))


def _layers(fields: ConfigFields, config: DecoderConfig) -> tuple[Layer, ...]:
    changes = {int(key): own for key, own in fields.get("per_layer_config", dict, {}).items()}
    first_sharing = len(config.layers) - fields.count_or_zero("num_kv_shared_layers")
    latest: dict[str, int] = {}  # for each type of layer, the last that has a cache
    layers: list[Layer] = []
    for index, kind in enumerate(fields.for_each_layer("layer_types")):
        own = ConfigFields(f"per_layer_config in {fields.where}", changes.get(index, {}))
        size, kv_heads = (
            own.count("head_dim", config.head_size),
            own.count("num_key_value_heads", config.kv_heads),
        )
        own.require(dict.fromkeys(own.unread()))
        section = ConfigFields(fields.where, fields.get("rope_parameters", dict)).get(kind, dict)
        if not (shares := index >= first_sharing):
            latest[kind] = index
        elif kind not in latest or layers[latest[kind]].head_size != size:
            raise InputError(
                f"in {fields.where}, layer {index} shares a cache, but no layer makes one for it"
            )
        same = (x.rotary for x in layers if (x.window, x.head_size) == (config.layers[index].window, size))
        layers.append(
            replace(
                config.layers[index],
                rotary=next(same, None) or read_rotary(fields, section, size),
                scale=1.0,
                head_size=size,
                kv_heads=kv_heads,
                intermediate=config.intermediate * (1 + (shares and fields.flag("use_double_wide_mlp"))),
                keys_as_values=fields.flag("attention_k_eq_v") and kind == "full_attention",
                cache_of=latest[kind] if shares else None,
            )
        )
    return tuple(layers)
