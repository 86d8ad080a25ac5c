"""A float decoder's ops in fp32 NumPy, each with its derivative, so that exporting needs no torch.

Each takes a node's inputs and attributes by name, for whole sequences [batch, tokens, ...] without padding or
past. It returns its outputs, and a function from their gradients to those of the inputs that vary.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._quantize.calibrated import attention, products, recurrent
from catlass_ep.export._quantize.calibrated.products import Result


def _rms_norm(x: Array, weight: Array, *, epsilon: float, **_: Any) -> tuple[Array, products.Backward]:
    factor = 1 / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon)
    unit = x * factor

    def backward(dy: Array) -> dict[str, Array]:
        scaled = dy * weight
        return {"x": (scaled - unit * (np.vecdot(scaled, unit)[..., None] / x.shape[-1])) * factor}

    return unit * weight, backward


def _layer_norm(x: Array, other: Array, bias: Array, *, epsilon: float) -> Result:
    def centered(rows: Array) -> Array:
        return np.asarray(rows - rows.mean(axis=-1, keepdims=True))

    y, backward = _rms_norm(centered(x), other, epsilon=epsilon)
    return y + bias, lambda dy: {"x": centered(backward(dy)["x"])}


def _head_norm(
    x: Array, weight: Array, *, epsilon: float, start: int = 0, **_: Any
) -> tuple[Array, products.Backward]:
    end = start + weight.size

    def heads(rows: Array) -> Array:
        return rows[..., start:end].reshape(*x.shape[:-1], *weight.shape)

    def joined(changed: Array, rows: Array) -> Array:
        return np.concatenate(
            [rows[..., :start], changed.reshape(*x.shape[:-1], -1), rows[..., end:]], axis=-1
        )

    y, backward = _rms_norm(heads(x), weight, epsilon=epsilon)
    return joined(y, x), lambda dy: {"x": joined(backward(heads(dy))["x"], dy)}


def _gated_norm(x: Array, gate: Array, weight: Array, *, epsilon: float, gate_first: int, **_: Any) -> Result:
    unread = gate.shape[-1] - x.shape[-1]
    if gate_first:
        inner, ungate = products.gated_activation(gate[..., unread:], x, activation="silu")
        y, unnorm = _head_norm(inner, weight, epsilon=epsilon)
    else:
        inner, unnorm = _head_norm(x, weight, epsilon=epsilon)
        y, ungate = products.gated_activation(gate[..., unread:], inner, activation="silu")

    def backward(dy: Array) -> dict[str, Array]:
        found = ungate(unnorm(dy)["x"] if gate_first else dy)
        dx = found["up"] if gate_first else unnorm(found["up"])["x"]
        return {"x": dx, "gate": np.pad(found["gate"], [(0, 0), (0, 0), (unread, 0)])}

    return y, backward


def _split(x: Array, *, axis: int, num_outputs: int) -> Result:
    return tuple(np.split(x, num_outputs, axis)), lambda *parts: {"x": np.concatenate(parts, axis)}


def _add(x: Array, other: Array) -> Result:
    is_table_of_positions = other.ndim == 2
    return x + (other[: x.shape[1]] if is_table_of_positions else other), lambda dy: {"x": dy, "other": dy}


def _scale(x: Array, other: Array) -> Result:
    """By one number, or by one for each token."""
    return x * other, lambda dy: {"x": dy * other, "other": np.vecdot(dy, x)[..., None]}


def _tanh(x: Array) -> Result:
    y = np.tanh(x)
    return y, lambda dy: {"x": dy * (1 - y * y)}


def _unchanged(x: Array, **_: Any) -> Result:
    """For nodes that choose positions, or change only a layout or a type."""
    return x, lambda dy: {"x": dy}


DERIVATIVES: dict[str, Callable[..., Result]] = {
    "QuantLinear": products.linear,
    "ExpertLinear": products.expert_linear,
    "RouteTokens": products.routing,
    "CachedAttention": attention.grouped,
    "PagedAttention": attention.grouped,
    "SharedAttention": attention.shared,
    "CausalConv": recurrent.conv,
    "LinearAttention": recurrent.linear_attention,
    "GatedNorm": _gated_norm,
    "GatedActivation": products.gated_activation,
    "Split": _split,
    "LatentAppend": attention.latent_append,
    "Matmul": attention.by_head,
    "Mla": attention.latent,
    "AttentionPost": attention.post,
    "RmsNorm": _rms_norm,
    "LayerNormalization": _layer_norm,
    "HeadNorm": _head_norm,
    "Add": _add,
    "Mul": _scale,
    "Tanh": _tanh,
    **dict.fromkeys(["GatherND", "Gather", "Transpose", "Unsqueeze", "Squeeze", "Cast"], _unchanged),
}
