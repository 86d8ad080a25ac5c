"""Mixed precision: chooses how many bits each matrix gets, within a size."""

import math
from itertools import pairwise

import onnx_ir as ir

from catlass_ep._base.data_hash import DATA_HEADER
from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._formats.format import Format
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.rotated import Rotated
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import all_weights, is_quantizable, is_tied
from catlass_ep.export._output.store import stored_bytes
from catlass_ep.export._quantize.schemes import Scheme

_LOSS_BY_BITS = {2: 17.0, 3: 4.1, 4: 1.0, 5: 0.275, 6: 0.084, 8: 0.009}  # as multiples of that at 4 bits
_DEFAULT_GROWTH = 0.02  # of a file that is not rotated; decoding slows down in the same proportion
# Calibration sees no images, so answers about them lose a third more than others. This makes up for that.
_BITS_FOR_IMAGES = 0.25


def _bytes(weight: ir.Value, fmt: Format) -> int:
    return sum(map(stored_bytes, fmt.stored_bytes(*dims_of(weight))))


def _choices(weight: ir.Value, scheme: Scheme) -> list[Format]:
    """The formats that a weight may get, from the narrowest to the widest."""
    if scheme.grid.is_rotated:
        return [Rotated(bits) for bits in _LOSS_BY_BITS]
    if is_tied(weight):
        return [scheme.table]
    is_dense = all(use.node.op_type == "QuantLinear" for use in weight.uses())
    return [Integers(4), Integers(8)] if is_dense and scheme.grid == Integers(4) else [scheme.grid]


def _default_rotated_bytes(weights: list[ir.Value], sees: bool) -> int:
    """Up to 135M parameters, each gets almost 5 bits. Larger models suffer less, and get fewer."""
    count = sum(math.prod(dims_of(weight)) for weight in weights)
    extra_bits = 0.98 * min(1, 135e6 / count) ** 0.42 + (_BITS_FOR_IMAGES if sees else 0)
    return sum(_bytes(weight, Rotated(4)) for weight in weights) + int(count * extra_bits / 8)


class Budget:
    """The formats that each weight may get, and the bytes to spend beyond the narrowest of them."""

    def __init__(self, graph: ir.Graph, scheme: Scheme, megabytes: float | None, sees: bool = False) -> None:
        self.choices = {w: _choices(w, scheme) for w in all_weights(graph) if is_quantizable(w)}
        self.flexible = {weight for weight, formats in self.choices.items() if len(formats) > 1}
        narrowest = sum(_bytes(weight, formats[0]) for weight, formats in self.choices.items())
        others = [value.const_value for value in graph.initializers.values() if value not in self.choices]
        smallest = narrowest + sum(stored_bytes(tensor.nbytes) for tensor in others if tensor is not None)
        # Smoothing gives a tied table a float for each column, which restores the rows that are looked up.
        smallest += sum(stored_bytes(4 * dims_of(weight)[1]) for weight in self.choices if is_tied(weight))
        smallest_file = len(DATA_HEADER) + smallest
        if megabytes is None and scheme.grid.is_rotated:
            self._spare = _default_rotated_bytes(list(self.choices), sees) - narrowest
        elif megabytes is None:
            self._spare = int(_DEFAULT_GROWTH * smallest)
        elif megabytes * 1e6 < smallest_file:
            needed = math.ceil(smallest_file / 1e4) / 100
            raise InputError(f"size is {megabytes:g} MB, but this model's weights need at least {needed} MB")
        else:
            self._spare = int(megabytes * 1e6) - smallest_file
        widest = sum(_bytes(weight, formats[-1]) for weight, formats in self.choices.items())
        self.bytes = smallest_file + min(self._spare, widest - narrowest)  # about those of the weights file

    def spend(self, losses: dict[str, float]) -> dict[ir.Value, Format]:
        """Greedily widens the weights that gain most for each bit, given their losses at 4 bits by name."""
        gains = {}
        for weight, formats in self.choices.items():
            for old, new in pairwise(formats):
                # A weight that no gradient reached is of unknown worth, so it gets 4 bits before all others.
                loss = losses.get(str(weight.name), math.inf if new.bits <= 4 else 0)
                gain = loss * (_LOSS_BY_BITS[old.bits] - _LOSS_BY_BITS[new.bits])
                gains[weight, old, new] = gain / (new.bits - old.bits) / math.prod(dims_of(weight))
        chosen = {weight: formats[0] for weight, formats in self.choices.items()}
        spare = self._spare
        # Among equal gains, the steps to fewer bits come first.
        for weight, old, new in sorted(gains, key=lambda step: (-gains[step], step[2].bits)):
            growth = _bytes(weight, new) - _bytes(weight, old)
            if chosen[weight] == old and growth <= spare:
                chosen[weight] = new
                spare -= growth
        return chosen
