"""Which matrices get 8 bits."""

import math

import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.export._graph.weights import all_weights, is_quantizable, is_tied
from catlass_ep.export._output.store import stored_bytes
from catlass_ep.export._quantize.schemes import Scheme

# The growth over round-to-nearest that is spent by default. Decoding slows down in the same proportion.
_DEFAULT_GROWTH = 0.02


def _bytes(weight: ir.Value, grid: Format) -> int:
    assert weight.shape is not None
    rows, k = weight.shape.numpy()
    blocks = rows * -(-k // BLOCK_SIZE)
    return stored_bytes(blocks * BLOCK_SIZE * grid.bits // 8) + stored_bytes(
        2 * (rows if grid.per_channel else blocks)
    )


def spare_bytes(graph: ir.Graph, scheme: Scheme, megabytes: float | None) -> int:
    """What the data file may hold beyond its smallest form."""
    weights = set(filter(is_quantizable, all_weights(graph)))
    smallest = sum(_bytes(weight, scheme.table if is_tied(weight) else scheme.grid) for weight in weights)
    for value in set(graph.initializers.values()) - weights:
        assert value.const_value is not None
        smallest += stored_bytes(value.const_value.nbytes)
    if megabytes is None:
        return int(_DEFAULT_GROWTH * smallest)
    if megabytes * 1e6 < smallest:
        needed = math.ceil(smallest / 1e4) / 100
        raise InputError(f"size is {megabytes:g} MB, but this model's weights need at least {needed} MB")
    return int(megabytes * 1e6) - smallest


def choose_wide(losses: dict[ir.Value, float], spare: int) -> set[ir.Value]:
    """Takes matrices by their loss at 4 bits for each byte that 8 would add, while they fit."""
    growth = {weight: max(_bytes(weight, Integers(8)) - _bytes(weight, Integers(4)), 0) for weight in losses}
    wide = set()
    for weight in sorted(losses, key=lambda weight: -losses[weight] / max(growth[weight], 1)):
        if growth[weight] <= spare:
            wide.add(weight)
            spare -= growth[weight]
    return wide
