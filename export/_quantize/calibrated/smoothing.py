"""SmoothQuant: moves range from a product's activations into its weight, as x @ W.T = (x / s) @ (W * s).T.

The division is folded into the constants of the node that makes x, so it costs nothing at run time.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import OPS
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import Format
from catlass_ep.export._graph.embeddings import scale_looked_up
from catlass_ep.export._graph.weights import change_lazily, is_tied, scale_columns, scale_rows, weights_of
from catlass_ep.export._quantize.calibrated.cores import in_parallel, slices

_LARGEST_FACTOR = 32.0  # keeps the fp16 scales that absorb a factor far from their subnormal range
# A factor is its input's mean square to the first power here, over its column's to the second. At 8 bits,
# weights and activations suffer alike. At 4, the weights have little range to spare.
_POWERS_BY_BITS = {8: (0.25, 0.25), 4: (0.11, 0.25)}
_ROTATED_POWERS = (0.12, 0.38)
_ROWS_AT_ONCE = 1024


def choose_factors(x: ir.Value, matrix: Array, input_squares: Array, fmt: Format) -> Array:
    """The factor s of each channel of x. They are all ones if nothing can absorb them."""
    # Narrow floats have range to spare, and a scale that is a power of two could absorb no factor.
    if not _absorbers(x) or not (fmt.is_integer or fmt.is_rotated):
        return np.ones(len(input_squares), np.float32)
    strips = slices(0, len(matrix), _ROWS_AT_ONCE)
    column_squares = np.sum(in_parallel(lambda rows: _column_squares(matrix[rows]), strips), axis=0)
    input_power, column_power = _ROTATED_POWERS if fmt.is_rotated else _POWERS_BY_BITS[fmt.bits]
    logs = input_power * _floored_log(input_squares) - column_power * _floored_log(column_squares)
    return np.asarray(np.exp(logs - logs.mean()).clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR), np.float32)


def _column_squares(rows: Array) -> Array:
    """Each row has a scale of its own, so all count alike."""
    squares = np.square(rows)
    return np.asarray((1 / (squares.mean(axis=1) + 1e-30)) @ squares)


def _floored_log(values: Array) -> Array:
    return np.asarray(np.log(values.astype(np.float64) + 0.01 * np.median(values) + 1e-30))


def _absorbers(x: ir.Value) -> Mapping[str, ir.Value]:
    """The inputs of the norm or the gated MLP that makes x. Empty if x cannot be smoothed."""
    for reader, port in x.uses():
        is_shared = any(len(weight.uses()) > 1 + is_tied(weight) for weight in weights_of(reader))
        if (reader.op_type, port) != ("QuantLinear", 0) or is_shared:
            return {}
    source = x.producer()
    assert source is not None
    is_gated = source.op_type == "QuantLinear" and source.attributes.get_int("gated")
    is_norm = source.op_type in ("RmsNorm", "GatedNorm")
    return OPS[source.op_type].site(source).inputs if is_gated or is_norm else {}


def up_projection(x: ir.Value) -> ir.Value | None:
    """The weight whose rows absorb the factors of x, if a gated MLP makes x."""
    return _absorbers(x).get("weight_2")


def fold(x: ir.Value, factors: Array) -> None:
    """Changes the graph's constants so that x is divided by the factors, and its readers make up for that."""
    if (factors == 1).all():
        return
    for reader in x.consumers():
        scale_columns(reader, factors)
        for table in filter(is_tied, weights_of(reader)):
            scale_looked_up(table, 1 / factors)
    absorbers = _absorbers(x)
    if up := up_projection(x):
        scale_rows(up, 1 / factors)
    else:
        change_lazily(absorbers["weight"], lambda gains: gains / factors.reshape(gains.shape))
    if bias := absorbers.get("bias"):
        change_lazily(
            bias, lambda gate_and_up: gate_and_up / np.concatenate([np.ones_like(factors), factors])
        )
