"""A float decoder's ops in fp32 NumPy, each with its derivative, so that exporting needs no torch.

Each takes a node's inputs and attributes by name, for whole sequences [batch, tokens, ...] without padding or
past. It returns its outputs, and a function from their gradients to those of the inputs that vary.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._quantize.calibrated import attention, products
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


def _head_norm(x: Array, weight: Array, *, epsilon: float, **_: Any) -> Result:
    def heads(rows: Array) -> Array:
        return rows[..., : weight.size].reshape(*x.shape[:-1], *weight.shape)

    def joined(changed: Array, rows: Array) -> Array:
        return np.concatenate([changed.reshape(*x.shape[:-1], -1), rows[..., weight.size :]], axis=-1)

    y, backward = _rms_norm(heads(x), weight, epsilon=epsilon)
    return joined(y, x), lambda dy: {"x": joined(backward(heads(dy))["x"], dy)}


def _add(x: Array, other: Array) -> Result:
    is_table_of_positions = other.ndim == 2
    return x + (other[: x.shape[1]] if is_table_of_positions else other), lambda dy: {"x": dy, "other": dy}


def _scale(x: Array, other: Array) -> Result:
    return x * other, lambda dy: {"x": dy * other}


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
