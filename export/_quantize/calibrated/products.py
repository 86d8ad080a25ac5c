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


def sigmoid(x: Array) -> Array:
    y = np.tanh(x * 0.5)
    y += 1
    y *= 0.5
    return y


def activate(name: str, x: Array, alpha: float = 1.0) -> tuple[Array, Callable[[], Array | float]]:
    """The result, and what gives its slope. ``alpha`` is the steepness of silu's sigmoid."""
    if name == "none":
        return x, lambda: 1.0
    if name == "relu":
        return np.maximum(x, 0), lambda: (x > 0).astype(np.float32)
    if name == "sigmoid":
        gate = sigmoid(x)
        return gate, lambda: gate * (1 - gate)
    gate = sigmoid(
        x * _GELU_SLOPE * (1 + _GELU_CUBIC * x * x) if name == "gelu" else x if alpha == 1 else x * alpha
    )
    y = x * gate

    def slope() -> Array:
        inner = _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x) if name == "gelu" else alpha
        return np.asarray(gate + y * (1 - gate) * inner)

    return y, slope


def gated_activation(
    gate: Array,
    up: Array,
    *,
    activation: str,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float = 0.0,
    **_: Any,
) -> tuple[Array, Backward]:
    """With the last three, it is ExpertLinear's clamped SwiGLU."""
    activated, slope = activate(activation, np.minimum(gate, limit) if limit else gate, alpha)
    factor = up.clip(-limit, limit) if limit else up
    factor = factor + beta if beta else factor

    def backward(dy: Array) -> dict[str, Array]:
        d_gate, d_up = dy * factor * slope(), dy * activated
        if limit:
            d_gate *= gate <= limit
            d_up *= np.abs(up) <= limit
        return {"gate": d_gate, "up": d_up}

    return activated * factor, backward


def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str,
    gated: int,
    **rest: Any,
) -> tuple[Array, Backward]:
    """``weight`` is all of the node's weights, stacked."""
    z = multiply(x, weight.T)
    if bias is not None:
        z += bias
    if gated:
        y, halves = gated_activation(*np.split(z, 2, axis=-1), activation=activation, **rest)
    else:
        y, slope = activate(activation, z)

    def backward(dy: Array) -> dict[str, Array]:
        dz = np.concatenate(list(halves(dy).values()), axis=-1) if gated else dy * slope()
        return {"x": multiply(dz, weight), "residual": dy, PRODUCTS: dz}

    return y if residual is None else y + residual, backward


def expert_linear(
    x: Array,
    experts: Array,
    weight: Array,
    mix: Array | None = None,
    residual: Array | None = None,
    bias: Array | None = None,
    *,
    num_experts: int,
    dims: dict[str, Any],
    **epilogue: Any,
) -> Result:
    gated, k = int("weight_2" in dims), x.shape[-1]
    matrices = weight.reshape(1 + gated, num_experts, -1, k)
    rows = np.broadcast_to(x[..., None, :], (*experts.shape, k)) if mix is None else x
    z, groups = np.empty((*experts.shape, matrices.shape[2]), np.float32), []
    for expert in np.unique(experts):
        own = experts == expert
        z[own], backward = linear(
            rows[own],
            matrices[:, expert].reshape(-1, k),
            None if bias is None else bias[expert],
            gated=gated,
            **epilogue,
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
