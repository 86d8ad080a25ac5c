"""The derivatives of the stock ops in a decoder, which work like those of ``Op.derivative``.

Each takes a node's inputs, under the names in PORTS, and its attributes. A node with any other is refused.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._definition import Array, Differentiated
from catlass_ep.custom_ops._rowwise.elementwise import differentiate_norm

PORTS = ("x", "other", "bias")


def _shifted(axes: Sequence[int] | Array) -> tuple[int, ...]:
    """A node's axes, as those of an array that has the sequences in front."""
    return tuple(axis if axis < 0 else axis + 1 for axis in axes)


def _layer_norm(x: Array, other: Array, bias: Array, epsilon: float) -> Differentiated:
    def centered(rows: Array) -> Array:
        return np.asarray(rows - rows.mean(axis=-1, keepdims=True))

    (y,), backward = differentiate_norm(centered(x), other, epsilon)
    return [y + bias], lambda dy: {"x": centered(backward(dy)["x"])}


def _split(x: Array, axis: int, num_outputs: int) -> Differentiated:
    (axis,) = _shifted([axis])
    return np.split(x, num_outputs, axis), lambda *parts: {"x": np.concatenate(parts, axis)}


def _transpose(x: Array, perm: Sequence[int]) -> Differentiated:
    order = (0, *_shifted(perm))
    return [x.transpose(order)], lambda dy: {"x": dy.transpose(np.argsort(order))}


def _gather(x: Array, other: Array, axis: int = 0) -> Differentiated:
    """A decoder gathers the tokens that need logits, and in calibration all do."""
    if axis != 0 or not np.array_equal(other, np.arange(x.shape[1])):
        raise NotImplementedError("indices other than all tokens in order")
    return [x], lambda dy: {"x": dy}


def _cast(x: Array, to: int) -> Differentiated:
    if to != ir.DataType.FLOAT:
        raise NotImplementedError(f"the type {ir.DataType(to).name}")
    return [x], lambda dy: {"x": dy}


def _tanh(x: Array) -> Differentiated:
    y = np.tanh(x)
    return [y], lambda dy: {"x": dy * (1 - y * y)}


def _add(x: Array, other: Array) -> Differentiated:
    return [x + other], lambda dy: {"x": dy, "other": dy}


def _mul(x: Array, other: Array) -> Differentiated:
    """``other`` is a constant, or one number for each token."""
    return [x * other], lambda dy: {"x": dy * other, "other": np.vecdot(dy, x)[..., None]}


def _squeeze(x: Array, other: Array) -> Differentiated:
    return [x.squeeze(_shifted(other))], lambda dy: {"x": dy.reshape(x.shape)}


def _unsqueeze(x: Array, other: Array) -> Differentiated:
    return [np.expand_dims(x, _shifted(other))], lambda dy: {"x": dy.reshape(x.shape)}


STOCK_DERIVATIVES: dict[str, Callable[..., Differentiated]] = {
    "Add": _add,
    "Cast": _cast,
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
    "Mul": _mul,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tanh": _tanh,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
