"""Llama, from which the other families are told by their differences."""

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep.export._families.description import (
    AttentionSettings,
    DecoderConfig,
    Layer,
    MlpSettings,
    Rotary,
)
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
    heads = fields.count("num_attention_heads")
    layers = fields.count("num_hidden_layers", most=MOST_LAYERS)
    kv_heads = fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise InputError(f"{fields.where} has {heads} heads, which is no multiple of its {kv_heads} KV heads")
    attention = AttentionSettings(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size(fields),
        rotary=rotary,
        qkv_bias=fields.flag("attention_bias"),
        out_bias=fields.flag("attention_bias"),
    )
    mlp = MlpSettings(
        width=fields.count("intermediate_size"),
        activation=ACTIVATIONS[fields.choice(activation_key, ACTIVATIONS)],
        has_biases=fields.flag("mlp_bias"),
    )
    return DecoderConfig(
        vocabulary=fields.count("vocab_size"),
        hidden=fields.count("hidden_size"),
        layers=(Layer(attention, mlp),) * layers,
        context=max(fields.count("max_position_embeddings"), rotary.context if rotary else 0),
        epsilon=fields.positive("rms_norm_eps"),
        tied=fields.flag("tie_word_embeddings"),
    )


def layers_of_type(fields: ConfigFields, kind: str) -> list[int]:
    """The indices of those layers. The others must have full attention."""
    kinds = fields.for_each_layer("layer_types")
    for found in kinds:
        check_choice(f"a layer type in {fields.where}", found, ("full_attention", kind))
    return [index for index, found in enumerate(kinds) if found == kind]


def with_windows(fields: ConfigFields, config: DecoderConfig) -> DecoderConfig:
    """Gives a window to the layers that the config lists as sliding."""
    sliding = layers_of_type(fields, "sliding_attention")
    window = fields.count("sliding_window") if sliding else fields.count_or_zero("sliding_window")
    return config.with_attention(sliding, window=window)


def with_rotaries_by_type(fields: ConfigFields, activation_key: str = "hidden_act") -> DecoderConfig:
    """Llama with windows in some layers, which have a rotary embedding of their own."""
    full = whole_head_rotary(fields, head_size(fields), "full_attention")
    sliding = whole_head_rotary(fields, head_size(fields), "sliding_attention")
    config = with_windows(fields, llama_with(fields, full, activation_key))
    return config.with_attention(layers_of_type(fields, "sliding_attention"), rotary=sliding)
