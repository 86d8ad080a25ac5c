"""Moves range from a product's activations into its weight: x @ W.T = (x / s) @ (W * s).T.

The division is folded into the constants of the node that makes x, so it costs nothing at run time.
"""

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import quant_linear
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.weights import change_lazily
from catlass_ep.export._quantize.calibrated.stages import Step
from catlass_ep.export._quantize.schemes import Scheme

# Keeps the fp16 scales that absorb a factor far from their subnormal range.
_LARGEST_FACTOR = 32.0
# A factor grows with a power of its input's mean square, and falls with a power of its column's. At 8 bits,
# weights and activations suffer alike. At 4, the weights have little range to spare.
_POWERS = {8: (0.25, 0.25), 4: (0.11, 0.25)}
_ROTATED_POWERS = (0.12, 0.38)


def choose_factors(step: Step, moments: Array, scheme: Scheme) -> Array:
    """All ones if nothing can absorb them."""
    shared = any(len(weight.uses()) > 1 for weight in step.weights)
    # Narrow floats have range to spare, and a power of two could absorb no factor.
    if _source(step.node) is None or shared or not (scheme.grid.is_integer or scheme.grid.is_rotated):
        return np.ones(len(moments), np.float32)
    squares = np.square(step.matrix)
    columns = (1 / (squares.mean(axis=1) + 1e-30)) @ squares
    inputs, weights = _ROTATED_POWERS if scheme.grid.is_rotated else _POWERS[scheme.grid.bits]
    logs = inputs * _floored_log(np.diag(moments)) - weights * _floored_log(columns)
    factors: Array = np.exp(logs - logs.mean()).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return factors.astype(np.float32)


def _floored_log(values: Array) -> Array:
    return np.asarray(np.log(values.astype(np.float64) + 0.01 * np.median(values) + 1e-30))


def _source(node: ir.Node) -> ir.Node | None:
    x = node.inputs[0]
    assert x is not None
    source = x.producer()
    if source is None or len(x.uses()) > 1:
        return None
    return source if source.op_type == "RmsNorm" or source.attributes.get_int("gated") else None


def divided_rows(node: ir.Node) -> ir.Value | None:
    """The weight whose rows absorb this node's factors: the up projection before it, if that is one."""
    source = _source(node)
    return (
        quant_linear.site(source).inputs["weight_2"] if source and source.op_type == "QuantLinear" else None
    )


def fold(node: ir.Node, weights: list[ir.Value], factors: Array) -> None:
    source, up = _source(node), divided_rows(node)
    if source is None or (factors == 1).all():
        return
    for weight in weights:
        change_lazily(weight, lambda matrix: matrix * factors)
    if up is None:
        assert source.inputs[1] is not None
        return change_lazily(source.inputs[1], lambda gains: gains / factors)
    change_lazily(up, lambda matrix: matrix / factors[:, None])
    if bias := quant_linear.site(source).inputs.get("bias"):
        change_lazily(bias, lambda both: both / np.concatenate([np.ones_like(factors), factors]))
