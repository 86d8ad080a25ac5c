"""Activation functions by name, for references and for function bodies."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array

ACTIVATION_DOC = "`none`, `relu`, `silu`, `sigmoid`, `tanh`, `gelu` (the tanh approximation) or `gelu_erf`."


def _sigmoid(x: Array) -> Array:
    result: Array = np.exp(-np.logaddexp(0, -x))
    return result


_REFERENCES: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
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
        gate, up = g("Min", gate, limit), g("Clip", up, -limit, limit)
    return g("Mul", g("Mul", gate, emit_activation(g, "sigmoid", g("Mul", gate, alpha))), g("Add", up, beta))
