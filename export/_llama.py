"""Reads a Llama-family config."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from catlass_ep._errors import InputError, check_choice
from catlass_ep._files import Fields

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
}


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    activation: str
    tied: bool
    attention_bias: bool
    mlp_bias: bool
    frequencies: npt.NDArray[np.float32]


def read_config(name: str, config: dict[str, Any]) -> DecoderConfig:
    """Missing fields get transformers' defaults."""
    architectures = config.get("architectures") or ["LlamaForCausalLM"]
    if config.get("model_type") != "llama" or architectures != ["LlamaForCausalLM"]:
        raise InputError(
            f"{name} has an unsupported architecture (model_type {config.get('model_type')!r}, architectures "
            f"{config.get('architectures')}); the exporter needs model_type 'llama' and LlamaForCausalLM"
        )
    if config.get("quantization_config"):
        raise InputError(
            f"{name} is already quantized (it has a quantization_config); give its float checkpoint"
        )
    fields = Fields(f"the config of {name}", config)
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads, head_size = (
        fields.count("num_key_value_heads", heads),
        fields.count("head_dim", hidden // heads),
    )
    if heads % kv_heads or head_size % 2:
        raise InputError(
            f"{fields.where} has {heads} heads of size {head_size} and {kv_heads} KV heads; "
            "the size must be even and the heads a multiple of the KV heads"
        )
    activation = check_choice(
        f"hidden_act in {fields.where}", fields.get("hidden_act", str, "silu"), _ACTIVATIONS
    )
    return DecoderConfig(
        vocabulary=fields.count("vocab_size"),
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
        layers=fields.count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=fields.count("max_position_embeddings", 2048),
        epsilon=fields.positive("rms_norm_eps", 1e-6),
        activation=_ACTIVATIONS[activation],
        tied=fields.get("tie_word_embeddings", bool, False),
        attention_bias=fields.get("attention_bias", bool, False),
        mlp_bias=fields.get("mlp_bias", bool, False),
        frequencies=_rotary_frequencies(fields, head_size),
    )


def _rotary_frequencies(fields: Fields, head_size: int) -> npt.NDArray[np.float32]:
    # transformers 4 writes rope_theta and rope_scaling; version 5 gathers them in rope_parameters.
    rope = Fields(
        fields.where, fields.get("rope_scaling", dict, {}) or fields.get("rope_parameters", dict, {})
    )
    kind = rope.get("rope_type", str, rope.get("type", str, "default"))
    check_choice(f"rope_type in {fields.where}", kind, ("default", "linear", "llama3"))
    if rope.positive("partial_rotary_factor", fields.positive("partial_rotary_factor", 1.0)) != 1:
        raise InputError(f"{fields.where} sets partial_rotary_factor, which a Llama model cannot use")
    theta = rope.positive("rope_theta", fields.positive("rope_theta", 10000.0))
    # Rounded to fp32 at the steps where transformers rounds, since long positions magnify the last bit.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    frequencies = np.float32(1) / (theta ** exponents.astype(np.float64)).astype(np.float32)
    if kind == "default":
        return frequencies
    kept = np.zeros_like(frequencies)
    if kind == "llama3":
        low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
        turns = frequencies * (rope.count("original_max_position_embeddings") / (2 * np.pi))
        kept = (
            np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > high).astype(np.float32)
        )
    return np.asarray(kept * frequencies + (1 - kept) * frequencies / rope.positive("factor"), np.float32)
