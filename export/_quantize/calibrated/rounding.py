"""Rounds a matrix so that its products, and not its elements, change least: GPTQ with a search for scales."""

from dataclasses import dataclass

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format, pad_last
from catlass_ep.custom_ops._formats.weight import Weight

# Added to the diagonal, as shares of each entry and of the median. The mean would follow one massive channel.
_OWN_DAMPING, _COMMON_DAMPING = 0.02, 0.15
# Rows times candidate scales in flight, so that a block's errors stay in the L2 cache.
_LANES = 8192
_ELEMENTS_AT_ONCE = 1 << 22


def damped(moments: Array) -> Array:
    diagonal = np.diag(moments).astype(np.float64)
    common = np.median(diagonal) or diagonal.mean() or 1.0
    return np.asarray(moments + np.diag(_OWN_DAMPING * diagonal + _COMMON_DAMPING * common))


@dataclass(frozen=True)
class Feedback:
    """How later columns make up for the errors of earlier ones, given the inputs' second moments."""

    order: Array  # whole blocks, the most active first, and likewise the columns within each
    shares: Array  # [i, j]: what column j takes over of column i's error, for i < j in that order
    costs: Array  # of a unit error in each column, after the later ones have made up for it

    @classmethod
    def of(cls, moments: Array) -> "Feedback":
        missing = -len(moments) % BLOCK_SIZE
        padded = np.pad(damped(moments), (0, missing))
        padding = np.arange(len(moments), len(padded))
        padded[padding, padding] = np.diag(padded)[: len(moments)].min()
        activity = np.diag(padded).reshape(-1, BLOCK_SIZE)
        blocks = np.argsort(-activity.sum(axis=1), kind="stable")
        order = (blocks[:, None] * BLOCK_SIZE + np.argsort(-activity[blocks], kind="stable")).ravel()
        # Factoring in reverse gives U with moments = U @ U.T, which needs no inverse.
        upper = np.linalg.cholesky(padded[np.ix_(order[::-1], order[::-1])])[::-1, ::-1]
        pivots = np.diag(upper)
        costs = pivots**2 / np.mean(pivots**2)
        return cls(order, (upper / pivots).astype(np.float32, order="F"), costs.astype(np.float32))


def round_with_feedback(
    name: str, matrix: Array, feedback: Feedback, grid: Format, candidates: int
) -> Weight:
    """Each block of each row is rounded with several scales, feedback included, and keeps the best."""
    step = max(1, min(_LANES // candidates, _ELEMENTS_AT_ONCE // len(feedback.order)))
    stored, parts = np.argsort(feedback.order), []
    for first in range(0, len(matrix), step):
        columns = np.ascontiguousarray(pad_last(matrix[first : first + step], BLOCK_SIZE).T[feedback.order])
        levels, scales = _round_rows(name, columns, feedback, grid, candidates)
        scales = scales[stored[:: len(stored) if grid.per_channel else BLOCK_SIZE] // BLOCK_SIZE]
        parts.append(
            Weight(*grid.store(levels[stored].T.reshape(columns.shape[1], -1, BLOCK_SIZE), scales.T))
        )
    return Weight.stacked(parts)


def _round_rows(
    name: str, columns: Array, feedback: Feedback, grid: Format, candidates: int
) -> tuple[Array, Array]:
    """``columns`` is [K, rows] in the feedback's order. Returns signed levels like it, and [blocks, rows]."""
    rows = np.arange(columns.shape[1])
    errors, levels = np.empty_like(columns), np.empty_like(columns)
    scales = np.empty((len(columns) // BLOCK_SIZE, len(rows)), np.float32)
    row_scales = grid.row_scale(name, np.abs(columns).max(axis=0)[None]) if grid.per_channel else None
    for index in range(len(scales)):
        block = slice(index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE)
        wanted = columns[block] + feedback.shares[: block.start, block].T @ errors[: block.start]
        extreme = wanted[np.abs(wanted).argmax(axis=0), rows]
        tried = grid.candidates(name, extreme, candidates) if row_scales is None else row_scales
        found, losses = _try_scales(columns[block], wanted, tried, feedback, block, grid)
        best = losses.argmin(axis=0)
        scales[index], errors[block] = tried[best, rows], found[:, best, rows]
        divisor = np.where(scales[index] == 0, np.inf, scales[index])
        levels[block] = grid.snap((columns[block] - errors[block]) / divisor)
    return levels, scales


def _try_scales(
    original: Array, wanted: Array, scales: Array, feedback: Feedback, block: slice, grid: Format
) -> tuple[Array, Array]:
    """One block's errors [column, candidate, row] and losses [candidate, row]."""
    shares, costs = feedback.shares[block, block], feedback.costs[block]
    inverse = 1 / np.where(scales == 0, np.inf, scales)
    errors = np.empty((BLOCK_SIZE, *scales.shape), np.float32)
    missed, flat = np.empty_like(errors), errors.reshape(BLOCK_SIZE, -1)
    for j in range(BLOCK_SIZE):
        target = np.add((shares[:j, j] @ flat[:j]).reshape(scales.shape), wanted[j], out=missed[j])
        rounded = grid.snap(target * inverse)
        rounded *= scales
        target -= rounded
        np.subtract(original[j], rounded, out=errors[j])
    missed *= missed
    return errors, (costs @ missed.reshape(BLOCK_SIZE, -1)).reshape(scales.shape)
