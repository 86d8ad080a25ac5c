"""The derivatives of the products with weights, and of the choice of experts."""

from collections.abc import Callable
from typing import Any

import numpy as np

from catlass_ep.custom_ops import route_tokens
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._linear.experts import expert_scores

Backward = Callable[..., dict[str, Array]]
Result = tuple[Array | tuple[Array, ...], Backward]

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


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str,
    gated: int,
    **_: Any,
) -> tuple[Array, Backward]:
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


def expert_linear(
    x: Array,
    experts: Array,
    weight: Array,
    mix: Array | None = None,
    residual: Array | None = None,
    *,
    num_experts: int,
    activation: str,
    dims: dict[str, Any],
    **_: Any,
) -> Result:
    gated, k = int("weight_2" in dims), x.shape[-1]
    matrices = weight.reshape(1 + gated, num_experts, -1, k)
    rows = np.broadcast_to(x[..., None, :], (*experts.shape, k)) if mix is None else x
    z, groups = np.empty((*experts.shape, matrices.shape[2]), np.float32), []
    for expert in np.unique(experts):
        own = experts == expert
        z[own], backward = linear(
            rows[own], matrices[:, expert].reshape(-1, k), activation=activation, gated=gated
        )
        groups.append((own, backward))

    def backward_all(dy: Array) -> dict[str, Array]:
        dz = dy if mix is None else dy[..., None, :] * mix[..., None]
        dx, found = (
            np.empty(rows.shape, np.float32),
            np.empty((*experts.shape, len(weight) // num_experts), np.float32),
        )
        for own, backward in groups:
            gradients = backward(dz[own])
            dx[own], found[own] = gradients["x"], gradients[PRODUCTS]
        if mix is None:
            return {"x": dx.sum(axis=-2), PRODUCTS: found}
        return {"x": dx, "mix": np.vecdot(z, dy[..., None, :]), "residual": dy, PRODUCTS: found}

    if mix is None:
        return z, backward_all
    return (mix[..., None, :] @ z)[..., 0, :] + (0 if residual is None else residual), backward_all


def routing(logits: Array, bias: Array | None = None, *, dims: Any, **attributes: Any) -> Result:
    mix, experts = route_tokens(logits, bias, **attributes)
    mix, scores = mix.astype(np.float32), expert_scores(logits, attributes["scoring"])

    def backward(dy: Array) -> dict[str, Array]:
        # First the gradient of the chosen scores' logarithms.
        chosen, logs = dy * mix, np.zeros_like(logits)
        if attributes["normalize"]:
            chosen -= mix / attributes["scale"] * chosen.sum(axis=-1, keepdims=True)
        np.put_along_axis(logs, experts, chosen, axis=-1)
        pull = logs if attributes["scoring"] == "sigmoid" else logs.sum(axis=-1, keepdims=True)
        return {"logits": logs - scores * pull}

    return (mix, experts), backward
