"""How many bits each matrix gets."""

import math
from itertools import pairwise

import onnx_ir as ir

from catlass_ep._base.data_hash import DATA_HEADER
from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._formats.format import Format
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.rotated import Rotated
from catlass_ep.export._graph.weights import all_weights, is_quantizable, is_tied
from catlass_ep.export._output.store import stored_bytes
from catlass_ep.export._quantize.schemes import Scheme

# What rounding costs with so many bits, as a multiple of its cost with 4.
_LOSS = {2: 17.0, 3: 4.1, 4: 1.0, 5: 0.275, 6: 0.084, 8: 0.009}
# By default, rotated weights get up to one bit more than 4. Large models suffer less, and get less.
_EXTRA_BITS, _SMALL_MODEL, _EXTRA_BITS_DECAY = 0.98, 135e6, 0.42
# By default, other formats grow by this share. Decoding slows down in the same proportion.
_DEFAULT_GROWTH = 0.02


def _shape(weight: ir.Value) -> tuple[int, ...]:
    assert weight.shape is not None
    return weight.shape.numpy()


def _bytes(weight: ir.Value, grid: Format) -> int:
    return sum(map(stored_bytes, grid.stored_bytes(*_shape(weight))))


def _choices(weight: ir.Value, scheme: Scheme) -> list[Format]:
    """From the narrowest to the widest."""
    if scheme.grid.is_rotated:
        return [Rotated(bits) for bits in _LOSS]
    if is_tied(weight):
        return [scheme.table]
    is_dense = all(use.node.op_type == "QuantLinear" for use in weight.uses())
    return [Integers(4), Integers(8)] if is_dense and scheme.grid == Integers(4) else [scheme.grid]


class Budget:
    """The formats that each weight may get, and the bytes to spend beyond the narrowest of them."""

    def __init__(self, graph: ir.Graph, scheme: Scheme, megabytes: float | None) -> None:
        self.choices = {w: _choices(w, scheme) for w in all_weights(graph) if is_quantizable(w)}
        narrowest = smallest = sum(_bytes(weight, grids[0]) for weight, grids in self.choices.items())
        for value in set(graph.initializers.values()) - set(self.choices):
            assert value.const_value is not None
            smallest += stored_bytes(value.const_value.nbytes)
        smallest_file = len(DATA_HEADER) + smallest
        if megabytes is None:
            is_rotated = scheme.grid.is_rotated
            self._spare = self._usual_bytes() - narrowest if is_rotated else int(_DEFAULT_GROWTH * smallest)
        elif megabytes * 1e6 < smallest_file:
            needed = math.ceil(smallest_file / 1e4) / 100
            raise InputError(f"size is {megabytes:g} MB, but this model's weights need at least {needed} MB")
        else:
            self._spare = int(megabytes * 1e6) - smallest_file

    def _usual_bytes(self) -> int:
        count = sum(math.prod(_shape(weight)) for weight in self.choices)
        extra_bits = _EXTRA_BITS * min(1, _SMALL_MODEL / count) ** _EXTRA_BITS_DECAY
        return sum(_bytes(weight, Rotated(4)) for weight in self.choices) + int(count * extra_bits / 8)

    def spend(self, losses: dict[ir.Value, float]) -> dict[ir.Value, Format]:
        """Widens first what gains most for each byte, given the weights' losses at 4 bits."""
        offers = []
        for weight, grids in self.choices.items():
            for old, new in pairwise(grids):
                growth = _bytes(weight, new) - _bytes(weight, old)
                # A weight that no gradient reached is of unknown worth, so it gets 4 bits before all others.
                loss = losses.get(weight, math.inf if new.bits <= 4 else 0)
                gain = loss * (_LOSS[old.bits] - _LOSS[new.bits])
                offers.append(
                    (gain / (new.bits - old.bits) / math.prod(_shape(weight)), growth, weight, old, new)
                )
        chosen, spare = {weight: grids[0] for weight, grids in self.choices.items()}, self._spare
        for _, growth, weight, old, new in sorted(offers, key=lambda offer: (-offer[0], offer[4].bits)):
            if chosen[weight] == old and growth <= spare:
                chosen[weight] = new
                spare -= growth
        return chosen
