"""Activation functions by name, for references, function bodies and derivatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Differentiated

ACTIVATION_DOC = "`none`, `relu`, `silu`, `sigmoid`, `tanh`, `gelu` (the tanh approximation) or `gelu_erf`."
_GELU_SLOPE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


_REFERENCES: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _sigmoid(_GELU_SLOPE * (x + _GELU_CUBIC * x**3)),
    "gelu_erf": lambda x: x / 2 * np.vectorize(math.erfc, [float])(-x / math.sqrt(2)),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}

_BODIES: dict[str, Callable[[Builder, ir.Value], ir.Value]] = {
    "none": lambda g, x: x,
    "relu": lambda g, x: g("Relu", x),
    # onnxruntime's Sigmoid has only an absolute accuracy, which a large gate would magnify.
    "silu": lambda g, x: g("Div", x, g("Add", g("Exp", g("Neg", x)), 1.0)),
    "gelu": lambda g, x: g("Gelu", x, approximate="tanh"),
    "gelu_erf": lambda g, x: g("Gelu", x),
    "sigmoid": lambda g, x: g("Reciprocal", g("Add", g("Exp", g("Neg", x)), 1.0)),
    "tanh": lambda g, x: g("Tanh", x),
}


def _checked(name: str) -> str:
    if name not in _REFERENCES:
        raise ValueError(f"activation is '{name}'; choose from {', '.join(_REFERENCES)}")
    return name


def activate(name: str, x: Array, slope: float = 0.0) -> Array:
    if name == "leaky_relu":
        return np.where(x < 0, slope * x, x)
    return _REFERENCES[_checked(name)](x)


def emit_activation(g: Builder, name: str, x: ir.Value, slope: float = 0.0) -> ir.Value:
    if name == "leaky_relu":
        return g("LeakyRelu", x, alpha=slope)
    return _BODIES[_checked(name)](g, x)


def clamped_swiglu(gate: Array, up: Array, alpha: float, beta: float, limit: float) -> Array:
    bound = limit or np.inf
    capped = np.minimum(gate, bound)
    return np.asarray(capped * _sigmoid(alpha * capped) * (np.clip(up, -bound, bound) + beta))


def emit_clamped_swiglu(
    g: Builder, gate: ir.Value, up: ir.Value, alpha: float, beta: float, limit: float
) -> ir.Value:
    if limit:
        gate = g("Min", gate, limit)
        up = g("Clip", up, -limit, limit)
    return g("Mul", g("Mul", gate, emit_activation(g, "sigmoid", g("Mul", gate, alpha))), g("Add", up, beta))


def fast_sigmoid(x: Array) -> Array:
    """Several times faster than the reference, but only its absolute error is small."""
    y = np.tanh(x * 0.5)
    y += 1
    y *= 0.5
    return y


def activate_with_slope(name: str, x: Array, alpha: float = 1.0) -> tuple[Array, Callable[[], Any]]:
    """The result, and a function that computes its slope. ``alpha`` is the steepness of silu's sigmoid."""
    if name == "none":
        return x, lambda: 1.0
    if name == "relu":
        return np.maximum(x, 0), lambda: x > 0
    if name == "sigmoid":
        y = fast_sigmoid(x)
        return y, lambda: y * (1 - y)
    if name == "silu":
        gate = fast_sigmoid(x if alpha == 1 else x * alpha)
        y = x * gate
        return y, lambda: gate + y * (1 - gate) * alpha
    if name == "gelu":
        gate = fast_sigmoid(x * _GELU_SLOPE * (1 + _GELU_CUBIC * x * x))
        y = x * gate
        return y, lambda: gate + y * (1 - gate) * (_GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x))
    raise NotImplementedError(f"the activation {name}")


def differentiate_gate(
    name: str, gate: Array, up: Array, alpha: float = 1.0, beta: float = 0.0, limit: float = 0.0
) -> Differentiated:
    """The derivative of activation(gate) * up. The last three arguments make it the clamped SwiGLU."""
    activated, slope = activate_with_slope(name, np.minimum(gate, limit) if limit else gate, alpha)
    factor = up.clip(-limit, limit) if limit else up
    factor = factor + beta if beta else factor

    def backward(dy: Array) -> dict[str, Array]:
        gradients = {"gate": dy * factor * slope(), "up": dy * activated}
        if limit:
            gradients["gate"][gate > limit] = 0
            gradients["up"][np.abs(up) > limit] = 0
        return gradients

    return [activated * factor], backward
