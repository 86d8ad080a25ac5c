"""A float decoder's ops in fp32 NumPy, each with its derivative, so that exporting needs no torch.

Each takes a node's inputs and attributes by name, for whole sequences without padding or past. It returns the
first output, and a function from that output's gradient to the gradients of the inputs that vary.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from catlass_ep.custom_ops._definition import Array

Backward = Callable[[Array], dict[str, Array]]
Result = tuple[Array, Backward]

# Among a QuantLinear's gradients: that of its products, before the activation.
PRODUCTS = "products"
_GELU_SLOPE, _GELU_CUBIC = 1.59576912, 0.044715


def multiply(x: Array, matrix: Array) -> Array:
    """As one product, where NumPy would loop over the batch."""
    product: Array = x.reshape(-1, x.shape[-1]) @ matrix
    return product.reshape(*x.shape[:-1], -1)


def _activate(name: str, x: Array) -> tuple[Array, Callable[[], Array | float]]:
    if name == "none":
        return x, lambda: 1.0
    if name == "relu":
        return np.maximum(x, 0), lambda: (x > 0).astype(np.float32)
    gate = np.tanh(x * 0.5 if name == "silu" else x * (_GELU_SLOPE / 2) * (1 + _GELU_CUBIC * x * x))
    gate += 1
    gate *= 0.5
    y = x * gate

    def slope() -> Array:
        inner = 1 if name == "silu" else _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
        return np.asarray(gate + y * (1 - gate) * inner)

    return y, slope


def _linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str,
    gated: int,
    **_: Any,
) -> Result:
    """``weight`` is all of the node's weights, stacked."""
    z = multiply(x, weight.T)
    if bias is not None:
        z += bias
    first, up = np.split(z, 2, axis=-1) if gated else (z, None)
    activated, slope = _activate(activation, first)
    y = activated if up is None else activated * up

    def backward(dy: Array) -> dict[str, Array]:
        dz = dy * slope() if up is None else np.concatenate([dy * up * slope(), dy * activated], axis=-1)
        return {"x": multiply(dz, weight), "residual": dy, PRODUCTS: dz}

    return y if residual is None else y + residual, backward


def _rms_norm(x: Array, weight: Array, *, epsilon: float) -> Result:
    factor = 1 / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon)
    unit = x * factor

    def backward(dy: Array) -> dict[str, Array]:
        scaled = dy * weight
        return {"x": (scaled - unit * (np.vecdot(scaled, unit)[..., None] / x.shape[-1])) * factor}

    return unit * weight, backward


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _attention(qkv: Array, frequencies: Array, *, num_heads: int, **_: Any) -> Result:
    (batch, tokens, width), size = qkv.shape, 2 * len(frequencies)
    kv_heads, scale = (width // size - num_heads) // 2, size**-0.5
    angles = np.arange(tokens, dtype=np.float32)[:, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)

    def by_kv_head(x: Array) -> Array:
        return x.reshape(batch, tokens, kv_heads, -1, size).transpose(0, 2, 3, 1, 4)

    def by_token(x: Array) -> Array:
        return x.transpose(0, 3, 1, 2, 4).reshape(batch, tokens, -1)

    q, k, v = map(by_kv_head, np.split(qkv, [num_heads * size, (num_heads + kv_heads) * size], axis=-1))
    q, k = _rotate(q, cos * scale, sin * scale), _rotate(k, cos, sin)
    weights = q @ k.swapaxes(-1, -2)
    visible = np.tri(tokens, dtype=np.float32)
    weights += np.where(visible, np.float32(0), np.float32(-np.inf))
    weights -= weights.max(axis=-1, keepdims=True)
    # The floor keeps subnormal numbers, which are slow, out of the products.
    np.exp(np.maximum(weights, -40, out=weights), out=weights)
    weights *= visible
    weights /= weights.sum(axis=-1, keepdims=True)
    y = weights @ v

    def backward(dy: Array) -> dict[str, Array]:
        dy = by_kv_head(dy)
        scores = dy @ v.swapaxes(-1, -2)
        scores -= np.vecdot(dy, y)[..., None]
        scores *= weights
        dq = _rotate(scores @ k, cos * scale, -sin * scale)
        dk = _rotate((scores.swapaxes(-1, -2) @ q).sum(axis=2, keepdims=True), cos, -sin)
        dv = (weights.swapaxes(-1, -2) @ dy).sum(axis=2, keepdims=True)
        return {"qkv": np.concatenate([by_token(dq), by_token(dk), by_token(dv)], axis=-1)}

    return by_token(y), backward


def _every_position(x: Array) -> Result:
    return x, lambda dy: {"x": dy}


DERIVATIVES: dict[str, Callable[..., Result]] = {
    "QuantLinear": _linear,
    "RmsNorm": _rms_norm,
    "CachedAttention": _attention,
    "Slice": _every_position,
}
