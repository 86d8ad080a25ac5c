"""Rounds a matrix so that its products, and not its elements, change least: GPTQ with a search for scales."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, BlockFormat, Format, pad_last
from catlass_ep.custom_ops._formats.rotated import HADAMARD, ROTATION, Rotated, rotate
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._quantize.rotating import likely_sub_scales, normalized

# Added to the diagonal, as shares of each entry and of the median. The mean would follow one massive channel.
_OWN_DAMPING, _COMMON_DAMPING = 0.02, 0.3
# From few tokens, most correlations are chance. This times the columns for each token is own damping too.
_DISTRUST = 0.5
# Rows times candidate scales in flight, so that a block's errors stay in the L2 cache.
_LANES = 8192
_ELEMENTS_AT_ONCE, _STRIP = 1 << 22, 128
# Sub-scales lie so far apart that few are worth trying.
_CANDIDATES_FOR_SUB_SCALE = 3


def damped(moments: Array, tokens: int) -> Array:
    result = moments.astype(np.float64)
    diagonal = result.diagonal()
    common = np.median(diagonal) or diagonal.mean() or 1.0
    own = _OWN_DAMPING + _DISTRUST * len(moments) / max(tokens, 1)
    np.fill_diagonal(result, (1 + own) * diagonal + _COMMON_DAMPING * common)
    return result


def _factor(matrix: Array) -> None:
    """Overwrites the lower triangle with its Cholesky factor. NumPy's own would make two copies."""
    for first in range(0, len(matrix), _STRIP):
        strip, done = matrix[first:, first : first + _STRIP], matrix[first:, :first]
        strip -= done @ done[:_STRIP].T
        strip[:_STRIP] = np.linalg.cholesky(strip[:_STRIP])
        strip[_STRIP:] = strip[_STRIP:] @ np.linalg.inv(strip[:_STRIP]).T


@dataclass(frozen=True)
class Feedback:
    """How later columns make up for the errors of earlier ones, given the inputs' second moments."""

    order: Array  # whole blocks, the most active first, and likewise the columns within each
    shares: Array  # [i, j]: what column j takes over of column i's error, for i < j in that order
    costs: Array  # of a unit error in each column, after the later ones have made up for it

    @classmethod
    def of(cls, moments: Array, tokens: int, grid: Format) -> "Feedback":
        """It serves ``grid`` with any number of bits."""
        k, padded = len(moments), damped(moments, tokens)
        if missing := -k % (ROTATION if grid.is_rotated else BLOCK_SIZE):
            padded = np.pad(padded, (0, missing))
            np.fill_diagonal(padded[k:, k:], padded.diagonal()[:k].min())
        # All of this works in place, since a wide layer's moments are larger than its weights.
        for rows in padded.reshape(-1, ROTATION, len(padded)) if grid.is_rotated else ():
            rows[...] = HADAMARD @ rotate(rows)
        activity = np.diag(padded).reshape(-1, BLOCK_SIZE)
        blocks = np.argsort(-activity.sum(axis=1), kind="stable")
        order = (blocks[:, None] * BLOCK_SIZE + np.argsort(-activity[blocks], kind="stable")).ravel()
        # Factoring in reverse gives U with moments = U @ U.T, which needs no inverse.
        for first in range(0, len(padded), _STRIP):
            padded[first : first + _STRIP] = padded[first : first + _STRIP].take(order[::-1], axis=1)
        for first in range(0, len(padded), _STRIP):
            padded[:, first : first + _STRIP] = padded[order[::-1], first : first + _STRIP]
        _factor(padded)
        upper = padded[::-1, ::-1]
        pivots = np.diag(upper)
        costs = pivots**2 / np.mean(pivots**2)
        shares = np.divide(upper, pivots, out=np.empty(upper.shape, np.float32), casting="same_kind")
        return cls(order, shares, costs.astype(np.float32))


def round_with_feedback(
    name: str, matrix: Array, feedback: Feedback, grid: Format, candidates: int
) -> Weight:
    """Each block of each row is rounded with several scales, feedback included, and keeps the best."""
    if grid.is_rotated or grid.bits == 8:
        candidates = -(-candidates // _CANDIDATES_FOR_SUB_SCALE)
    step = max(1, min(_LANES // candidates, _ELEMENTS_AT_ONCE // len(feedback.order)))
    round_rows = _round_rotated if grid.is_rotated else _round_blocks
    pieces = np.array_split(matrix, -(-len(matrix) // step))
    return Weight.stacked([round_rows(name, rows, feedback, grid, candidates) for rows in pieces])


def _round_rotated(name: str, rows: Array, feedback: Feedback, grid: Format, candidates: int) -> Weight:
    assert isinstance(grid, Rotated)
    rotated, scales = normalized(name, rows, grid)
    levels, subs = _round(rotated, feedback, grid, lambda x: likely_sub_scales(x, 0, grid, candidates))
    return Weight(grid.store(levels, subs), scales)


def _round_blocks(name: str, rows: Array, feedback: Feedback, grid: Format, candidates: int) -> Weight:
    assert isinstance(grid, BlockFormat)
    row_scales = grid.row_scale(name, np.abs(rows).max(axis=1)[None]) if grid.per_channel else None

    def propose(wanted: Array) -> Array:
        extreme = wanted[np.abs(wanted).argmax(axis=0), np.arange(len(rows))]
        return grid.candidates(name, extreme, candidates) if row_scales is None else row_scales

    levels, scales = _round(pad_last(rows, BLOCK_SIZE), feedback, grid, propose)
    return Weight(*grid.store(levels, scales[:, :1] if grid.per_channel else scales))


def _round(
    matrix: Array, feedback: Feedback, grid: Format, propose: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Levels [rows, blocks, 32] and scales [rows, blocks].

    ``propose`` turns a block [32, rows] into the scales to try, [candidates, rows].
    """
    columns, rows = np.ascontiguousarray(matrix.T[feedback.order]), np.arange(len(matrix))
    errors, levels = np.empty_like(columns), np.empty_like(columns)
    scales = np.empty((len(columns) // BLOCK_SIZE, len(rows)), np.float32)
    for first in range(0, len(columns), BLOCK_SIZE):
        block = slice(first, first + BLOCK_SIZE)
        wanted = columns[block] + feedback.shares[:first, block].T @ errors[:first]
        tried = propose(wanted)
        found, losses = _try_scales(columns[block], wanted, tried, feedback, block, grid)
        best = losses.argmin(axis=0) * len(rows) + rows
        chosen, errors[block] = tried.take(best), found.reshape(BLOCK_SIZE, -1).take(best, axis=1)
        places = feedback.order[block]
        scales[places[0] // BLOCK_SIZE] = chosen
        levels[places] = grid.snap((columns[block] - errors[block]) / np.where(chosen == 0, np.inf, chosen))
    return np.ascontiguousarray(levels.T).reshape(len(rows), -1, BLOCK_SIZE), np.ascontiguousarray(scales.T)


def _try_scales(
    original: Array, wanted: Array, scales: Array, feedback: Feedback, block: slice, grid: Format
) -> tuple[Array, Array]:
    """One block's errors [column, candidate, row] and losses [candidate, row]."""
    shares, costs = feedback.shares[block, block].T.copy(), feedback.costs[block]
    inverse = 1 / np.where(scales == 0, np.inf, scales)
    errors = np.empty((BLOCK_SIZE, *scales.shape), np.float32)
    missed, flat = np.empty_like(errors), errors.reshape(BLOCK_SIZE, -1)
    for j in range(BLOCK_SIZE):
        target = np.add((shares[j, :j] @ flat[:j]).reshape(scales.shape), wanted[j], out=missed[j])
        rounded = grid.snap(target * inverse)
        rounded *= scales
        target -= rounded
        np.subtract(original[j], rounded, out=errors[j])
    missed *= missed
    return errors, (costs @ missed.reshape(BLOCK_SIZE, -1)).reshape(scales.shape)
