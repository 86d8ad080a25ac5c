"""Llama, from which the other families are told by their differences."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep.export._families.description import DecoderConfig, Layer, Recurrence, Rotary
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.rotary import read_rotary

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
}


def head_size(fields: ConfigFields) -> int:
    return fields.count("head_dim", fields.count("hidden_size") // fields.count("num_attention_heads"))


def whole_head_rotary(fields: ConfigFields, size: int, layer_type: str = "") -> Rotary:
    section = fields.get("rope_parameters", dict)
    section = ConfigFields(fields.where, section).get(layer_type, dict) if layer_type else section
    for source in (fields, ConfigFields(fields.where, section)):
        source.require({"partial_rotary_factor": 1.0})
    return read_rotary(fields, section, size)


def partial_rotary(fields: ConfigFields) -> Rotary:
    section = fields.get("rope_parameters", dict)
    share = ConfigFields(fields.where, section).positive("partial_rotary_factor", 1.0)
    return read_rotary(fields, section, int(head_size(fields) * min(share, 1)))


def llama(fields: ConfigFields) -> DecoderConfig:
    return llama_with(fields, whole_head_rotary(fields, head_size(fields)))


def llama_with(
    fields: ConfigFields, rotary: Rotary | None, activation_key: str = "hidden_act"
) -> DecoderConfig:
    heads, layers = fields.count("num_attention_heads"), fields.count("num_hidden_layers", most=MOST_LAYERS)
    kv_heads = fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"{fields.where} has {heads} heads, which is no multiple of its {kv_heads} KV heads")
    return DecoderConfig(
        vocabulary=fields.count("vocab_size"),
        hidden=fields.count("hidden_size"),
        intermediate=fields.count("intermediate_size"),
        layers=(Layer(rotary),) * layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size(fields),
        context=max(fields.count("max_position_embeddings"), rotary.context if rotary else 0),
        epsilon=fields.positive("rms_norm_eps"),
        activation=ACTIVATIONS[fields.choice(activation_key, ACTIVATIONS)],
        tied=fields.flag("tie_word_embeddings"),
        qkv_bias=fields.flag("attention_bias"),
        out_bias=fields.flag("attention_bias"),
        mlp_bias=fields.flag("mlp_bias"),
    )


def with_layers(config: DecoderConfig, changes: Callable[[int], dict[str, Any]]) -> DecoderConfig:
    return replace(
        config, layers=tuple(replace(layer, **changes(i)) for i, layer in enumerate(config.layers))
    )


def layers_of_type(fields: ConfigFields, kind: str) -> list[bool]:
    """The other layers must have full attention."""
    what, valid = f"a layer type in {fields.where}", ("full_attention", kind)
    return [check_choice(what, own, valid) == kind for own in fields.for_each_layer("layer_types")]


def sliding_layers(fields: ConfigFields) -> list[bool]:
    return layers_of_type(fields, "sliding_attention")


def with_windows(fields: ConfigFields, config: DecoderConfig, sliding: list[bool]) -> DecoderConfig:
    window = fields.count("sliding_window") if any(sliding) else fields.count_or_zero("sliding_window")
    return with_layers(config, lambda i: {"window": window * sliding[i]})


def with_rotaries_by_type(fields: ConfigFields, activation_key: str = "hidden_act") -> DecoderConfig:
    """Llama with windows in some layers, which have a rotary embedding of their own."""
    full, near = (
        whole_head_rotary(fields, head_size(fields), kind) for kind in ("full_attention", "sliding_attention")
    )
    config = with_windows(fields, llama_with(fields, full, activation_key), sliding_layers(fields))
    return with_layers(config, lambda i: {"rotary": near if config.layers[i].window else full})


def with_recurrence(
    config: DecoderConfig, chosen: list[bool], mixer: str, settings: Recurrence
) -> DecoderConfig:
    return with_layers(config, lambda i: {"mixer": mixer, "settings": settings} if chosen[i] else {})
