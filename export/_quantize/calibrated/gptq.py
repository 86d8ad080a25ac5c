"""GPTQ with a search for scales: rounds a matrix so that its products, and not its elements, change least."""

from collections.abc import Callable

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, BlockFormat, Format, pad_last
from catlass_ep.custom_ops._formats.rotated import HADAMARD, ROTATION, Rotated, rotate
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._quantize.rotating import likely_sub_scales, normalized

# The three terms of ``damped``.
_ENTRY_DAMPING = 0.02
_MEDIAN_DAMPING = 0.3  # GPTQ uses the mean, but one massive channel would dominate that
_FEW_TOKENS_DAMPING = 0.5  # with few tokens per column, most correlations are chance
_TRIALS_AT_ONCE = 8192  # rows times candidate scales, so that a block's errors stay in the L2 cache
_ELEMENTS_AT_ONCE = 1 << 22
_STRIP = 128  # rows or columns of a Hessian that are worked on together


def hessian_of(x: Array, importance: Array, node_name: str) -> Array:
    """The sum of importance * outer(x, x) over the tokens, which are the rows of x."""
    rows = x * np.sqrt(importance)[:, None]
    hessian: Array = rows.T @ rows
    if not np.isfinite(hessian.diagonal()).all():
        raise InputError(f"the inputs of '{node_name}' are not finite on the calibration text")
    return hessian


def default_importance(x: Array) -> Array:
    """Each token's weight in a Hessian, when no gradient is known.

    Tokens with large inputs count less. The first of each sequence has huge ones, which would drown the rest.
    """
    squares = np.vecdot(x, x)
    median = np.median(squares) or 1
    return np.asarray(np.sqrt(median / np.maximum(squares, median)))


def damped(hessian: Array, tokens: int) -> Array:
    """A float64 copy, in which each diagonal entry grows by shares of itself and of the median entry."""
    result = hessian.astype(np.float64)
    diagonal = result.diagonal()
    median = np.median(diagonal) or diagonal.mean() or 1.0
    share = _ENTRY_DAMPING + _FEW_TOKENS_DAMPING * len(hessian) / max(tokens, 1)
    np.fill_diagonal(result, (1 + share) * diagonal + _MEDIAN_DAMPING * median)
    return result


def _cholesky_in_place(matrix: Array) -> None:
    """Overwrites the lower triangle with its factor. NumPy's function would make two copies."""
    for first in range(0, len(matrix), _STRIP):
        strip = matrix[first:, first : first + _STRIP]
        strip -= matrix[first:, :first] @ matrix[first : first + _STRIP, :first].T
        strip[:_STRIP] = np.linalg.cholesky(strip[:_STRIP])
        strip[_STRIP:] = strip[_STRIP:] @ np.linalg.inv(strip[:_STRIP]).T


class ErrorFeedback:
    """GPTQ's factored Hessian: how later columns make up for the rounding errors of earlier ones.

    Of ``fmt`` it only matters whether it is rotated, so one instance serves any number of bits.
    """

    def __init__(self, hessian: Array, tokens: int, fmt: Format) -> None:
        # The steps below work in place, since a wide layer's Hessian is larger than its weights.
        k = len(hessian)
        hessian = damped(hessian, tokens)
        if padding := -k % (ROTATION if fmt.is_rotated else BLOCK_SIZE):
            hessian = np.pad(hessian, (0, padding))
            np.fill_diagonal(hessian[k:, k:], hessian.diagonal()[:k].min())
        if fmt.is_rotated:
            for rows in hessian.reshape(-1, ROTATION, len(hessian)):
                rows[...] = HADAMARD @ rotate(rows)
        # Activation order: the blocks with the largest inputs come first, as do such columns within a block.
        activity = np.diag(hessian).reshape(-1, BLOCK_SIZE)
        blocks = np.argsort(-activity.sum(axis=1), kind="stable")
        self.order = (blocks[:, None] * BLOCK_SIZE + np.argsort(-activity[blocks], kind="stable")).ravel()
        # Factoring in reverse order gives U with hessian = U @ U.T, so the Hessian needs no inverse.
        for first in range(0, len(hessian), _STRIP):
            hessian[first : first + _STRIP] = hessian[first : first + _STRIP].take(self.order[::-1], axis=1)
        for first in range(0, len(hessian), _STRIP):
            hessian[:, first : first + _STRIP] = hessian[self.order[::-1], first : first + _STRIP]
        _cholesky_in_place(hessian)
        upper = hessian[::-1, ::-1]
        pivots = np.diag(upper)
        # shares[i, j], for i < j, is how much of column i's error column j takes over.
        self.shares = np.divide(upper, pivots, out=np.empty(upper.shape, np.float32), casting="same_kind")
        # What a unit error in each column still costs, after the later columns have made up for it.
        self.costs = (pivots**2 / np.mean(pivots**2)).astype(np.float32)


def round_matrix(name: str, matrix: Array, feedback: ErrorFeedback, fmt: Format, candidates: int) -> Weight:
    """Rounds each block of each row with several candidate scales, and keeps the best."""
    if fmt.is_rotated or fmt.bits == 8:
        # Fewer are worth trying, since sub-scales lie far apart, and at 8 bits the scale matters little.
        candidates = -(-candidates // 3)
    rows_at_once = max(1, min(_TRIALS_AT_ONCE // candidates, _ELEMENTS_AT_ONCE // len(feedback.order)))
    pieces = np.array_split(matrix, -(-len(matrix) // rows_at_once))
    return Weight.stacked([_round_rows(name, rows, feedback, fmt, candidates) for rows in pieces])


def _round_rows(name: str, rows: Array, feedback: ErrorFeedback, fmt: Format, candidates: int) -> Weight:
    if isinstance(fmt, Rotated):
        rotated, scales = normalized(name, rows, fmt)
        levels, subs = _round(rotated, feedback, fmt, lambda x: likely_sub_scales(x, 0, fmt, candidates))
        return Weight(fmt.store(levels, subs), scales)
    assert isinstance(fmt, BlockFormat)
    row_scales = fmt.row_scale(name, np.abs(rows).max(axis=1)[None]) if fmt.per_channel else None

    def scales_to_try(block: Array) -> Array:
        extremes = block[np.abs(block).argmax(axis=0), np.arange(len(rows))]
        return fmt.candidates(name, extremes, candidates) if row_scales is None else row_scales

    levels, scales = _round(pad_last(rows, BLOCK_SIZE), feedback, fmt, scales_to_try)
    return Weight(*fmt.store(levels, scales[:, :1] if fmt.per_channel else scales))


def _round(
    matrix: Array, feedback: ErrorFeedback, fmt: Format, scales_to_try: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """GPTQ's loop over the blocks of columns. Returns levels [rows, blocks, 32] and scales [rows, blocks]."""
    rows = len(matrix)
    columns = np.ascontiguousarray(matrix.T[feedback.order])
    errors = np.empty_like(columns)
    levels = np.empty_like(columns)
    scales = np.empty((len(columns) // BLOCK_SIZE, rows), np.float32)
    for first in range(0, len(columns), BLOCK_SIZE):
        block = slice(first, first + BLOCK_SIZE)
        # The lazy batch update: a block takes over the errors of all earlier blocks in one product.
        updated = columns[block] + feedback.shares[:first, block].T @ errors[:first]
        tried = scales_to_try(updated)
        tried_errors, losses = _try_scales(columns[block], updated, tried, feedback, block, fmt)
        best = losses.argmin(axis=0) * rows + np.arange(rows)
        chosen = tried.take(best)
        errors[block] = tried_errors.take(best, axis=1)
        places = feedback.order[block]
        scales[places[0] // BLOCK_SIZE] = chosen
        levels[places] = fmt.snap((columns[block] - errors[block]) / np.where(chosen == 0, np.inf, chosen))
    return np.ascontiguousarray(levels.T).reshape(rows, -1, BLOCK_SIZE), np.ascontiguousarray(scales.T)


def _try_scales(
    original: Array, updated: Array, scales: Array, feedback: ErrorFeedback, block: slice, fmt: Format
) -> tuple[Array, Array]:
    """Rounds a block [32, rows] with scales [candidates, rows]. Returns each trial's errors and its loss."""
    shares = feedback.shares[block, block].T.copy()
    inverse = 1 / np.where(scales == 0, np.inf, scales)
    errors = np.empty((BLOCK_SIZE, scales.size), np.float32)  # against the original columns
    residues = np.empty((BLOCK_SIZE, *scales.shape), np.float32)  # against the columns after feedback
    for j in range(BLOCK_SIZE):
        target = np.add((shares[j, :j] @ errors[:j]).reshape(scales.shape), updated[j], out=residues[j])
        rounded = fmt.snap(target * inverse)
        rounded *= scales
        target -= rounded
        np.subtract(original[j], rounded, out=errors[j].reshape(scales.shape))
    residues *= residues
    return errors, (feedback.costs[block] @ residues.reshape(BLOCK_SIZE, -1)).reshape(scales.shape)
