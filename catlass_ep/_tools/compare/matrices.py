"""Finds a source model's matrices among a graph's quantized weights, by content and not by name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.graph_files import nested_nodes
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep.custom_ops import quant_linear
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.custom_ops._linear.dense import PART_SUFFIXES

_SAMPLE_ROWS = 8
# The share of signs that must agree. Unrelated matrices reach a half.
_AGREEMENT = 0.85
# A factor shows smoothing if it is this far from 1, and also this many times the noise of its fit.
_LEAST_SMOOTHING = 0.03
_SIGMAS = 6


@dataclass(frozen=True)
class Match:
    """The graph's form of one source matrix. It is decoded anew for each use, and not kept."""

    decode: Callable[[], Array]
    rows: slice
    row_factors: Array
    column_factors: Array

    def matrix(self) -> Array:
        return np.asarray(self.decode()[self.rows] / self.row_factors[:, None] / self.column_factors)


def match_matrices(flat: FlatModel, source: Mapping[str, Array]) -> dict[str, Match]:
    """One weight may stack several matrices, and smoothing may have scaled its rows and columns."""
    matches: dict[str, Match] = {}
    for decode in _decoders(flat):
        stacked = decode()
        first = 0
        while name := _best_match(stacked[first:], {n: m for n, m in source.items() if n not in matches}):
            rows = slice(first, first + len(source[name]))
            matches[name] = Match(decode, rows, *_fit_factors(stacked[rows], source[name]))
            first = rows.stop
    return matches


def _best_match(rows: Array, candidates: Mapping[str, Array]) -> str | None:
    def agreement(matrix: Array) -> float:
        if matrix.shape[1] != rows.shape[1] or len(matrix) > len(rows):
            return 0
        sample = np.linspace(0, len(matrix) - 1, _SAMPLE_ROWS).astype(int)
        products = np.sign(rows[sample]) * np.sign(matrix[sample])
        return int((products > 0).sum()) / max(int((products != 0).sum()), 1)

    scores = {name: agreement(matrix) for name, matrix in candidates.items()}
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] > _AGREEMENT else None


def _fit_factors(found: Array, source: Array) -> tuple[Array, Array]:
    """Least squares for found = rows * source * columns."""
    products = found * source
    squares = source * source
    rows = np.ones(len(source), np.float32)
    columns = np.ones(source.shape[1], np.float32)

    def ratio(top: Array, bottom: Array) -> Array:
        return np.divide(top, bottom, out=np.ones_like(top), where=(top > 0) & (bottom > 0))

    for _ in range(4):
        columns = ratio(rows @ products, rows**2 @ squares)
        rows = ratio(products @ columns, squares @ columns**2)
    misfits = np.square(found - rows[:, None] * source * columns)
    if _any_stands_out(rows, misfits, squares, 1) or _any_stands_out(columns, misfits, squares, 0):
        return rows, columns
    return np.ones_like(rows), np.ones_like(columns)


def _any_stands_out(factors: Array, misfits: Array, squares: Array, axis: int) -> bool:
    """Smoothing may change only a few channels, but those have the largest activations."""
    distances = np.abs(factors - 1)
    is_certain = distances**2 * squares.sum(axis) > _SIGMAS**2 * misfits.mean(axis)
    return bool((is_certain & (distances > _LEAST_SMOOTHING)).any())


def _decoders(flat: FlatModel) -> Iterator[Callable[[], Array]]:
    ports = [port.name for port in quant_linear.inputs]
    for node in nested_nodes(*flat.proto.graph.node):
        numbers = {attribute.name.lower(): attribute.i for attribute in node.attribute}
        if node.op_type == "QuantLinear":
            starts = [ports.index(f"weight{suffix}") for suffix in PART_SUFFIXES]
        else:
            starts = [1] if node.op_type == "MatMulNBits" and numbers.get("bits", 4) >= 4 else []
        for start in starts:
            names = [name for name in node.input[start : start + 3] if name]
            if len(names) >= 2 and all(name in flat.constants for name in names):
                yield _decoder(flat, names, numbers)


def _decoder(flat: FlatModel, names: list[str], numbers: dict[str, int]) -> Callable[[], Array]:
    def decode() -> Array:
        codes, *tables = map(flat.constant, names)
        k = numbers["k"]
        block_size = numbers.get("block_size", 32)
        rows = numbers.get("n", len(codes))
        scales, *zeros = (table.reshape(rows, -1) for table in tables)
        # MatMulNBits also takes its codes without an axis of blocks.
        blocks = codes.reshape(rows, -(-k // block_size), -1) if codes.ndim != 3 else codes
        return Weight(blocks, scales, *zeros).decode(k, block_size, np.float32)

    return decode
