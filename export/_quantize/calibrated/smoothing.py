"""Moves range from a product's activations into its weight: x @ W.T = (x / s) @ (W * s).T.

The division is folded into the constants of the node that makes x, so it costs nothing at run time.
"""

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import quant_linear
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.weights import change_lazily, weights_of
from catlass_ep.export._quantize.calibrated.stages import Step
from catlass_ep.export._quantize.schemes import Scheme

# Keeps the fp16 scales that absorb a factor far from their subnormal range.
_LARGEST_FACTOR = 32.0
# A factor grows with a power of its input's mean square, and falls with a power of its column's. At 8 bits,
# weights and activations suffer alike. At 4, the weights have little range to spare.
_POWERS = {8: (0.25, 0.25), 4: (0.11, 0.25)}
_ROTATED_POWERS = (0.12, 0.38)
# The norms, and which input holds their gains.
_GAINS = {"RmsNorm": 1, "GatedNorm": 2}


def choose_factors(step: Step, moments: Array, scheme: Scheme) -> Array:
    """All ones if nothing can absorb them."""
    # Narrow floats have range to spare, and a power of two could absorb no factor.
    if _source(step.operands["x"]) is None or not (scheme.grid.is_integer or scheme.grid.is_rotated):
        return np.ones(len(moments), np.float32)
    squares = np.square(step.matrix)
    columns = (1 / (squares.mean(axis=1) + 1e-30)) @ squares
    inputs, weights = _ROTATED_POWERS if scheme.grid.is_rotated else _POWERS[scheme.grid.bits]
    logs = inputs * _floored_log(np.diag(moments)) - weights * _floored_log(columns)
    factors: Array = np.exp(logs - logs.mean()).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    return factors.astype(np.float32)


def _floored_log(values: Array) -> Array:
    return np.asarray(np.log(values.astype(np.float64) + 0.01 * np.median(values) + 1e-30))


def _source(x: ir.Value) -> ir.Node | None:
    """The node that makes x, if it can divide x, and if all that read x can make up for that."""
    for reader, port in x.uses():
        if (reader.op_type, port) != ("QuantLinear", 0) or any(len(w.uses()) > 1 for w in weights_of(reader)):
            return None
    source = x.producer()
    assert source is not None
    is_gated = source.op_type == "QuantLinear" and source.attributes.get_int("gated")
    return source if is_gated or source.op_type in _GAINS else None


def divided_rows(x: ir.Value) -> ir.Value | None:
    """The weight whose rows absorb the factors of x: the up projection that makes it, if that is one."""
    source = _source(x)
    return (
        quant_linear.site(source).inputs["weight_2"] if source and source.op_type == "QuantLinear" else None
    )


def fold(x: ir.Value, factors: Array) -> None:
    source, up = _source(x), divided_rows(x)
    if source is None or (factors == 1).all():
        return
    for weight in (weight for reader in x.consumers() for weight in weights_of(reader)):
        change_lazily(weight, lambda matrix: matrix * factors)
    if up is None:
        constant = source.inputs[_GAINS[source.op_type]]
        assert constant is not None
        return change_lazily(constant, lambda gains: gains / factors.reshape(gains.shape))
    change_lazily(up, lambda matrix: matrix / factors[:, None])
    if bias := quant_linear.site(source).inputs.get("bias"):
        change_lazily(bias, lambda both: both / np.concatenate([np.ones_like(factors), factors]))
