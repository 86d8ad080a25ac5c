"""GPTQ with a search for scales: rounds a matrix so that its products, and not its elements, change least."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._native import round_block
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, BlockFormat, Format
from catlass_ep.custom_ops._formats.rotated import Rotated
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._quantize.calibrated.cores import in_parallel, slices
from catlass_ep.export._quantize.calibrated.feedback import ErrorFeedback
from catlass_ep.export._quantize.rotating import check_finite, likely_sub_scales, row_scales

_ROWS_AT_ONCE = 512
_FEW_ROWS = 128  # not worth a second thread
_PANEL = 256  # columns that take over the errors of all before them in one product


def round_matrix(name: str, matrix: Array, feedback: ErrorFeedback, fmt: Format, candidates: int) -> Weight:
    """Rounds each block of each row with several candidate scales, and keeps the best."""
    if fmt.is_rotated or fmt.bits == 8:
        # Fewer are worth trying, since sub-scales lie far apart, and at 8 bits the scale matters little.
        candidates = -(-candidates // 3)
    chunks = (
        np.array_split(matrix, 2 * -(-len(matrix) // (2 * _ROWS_AT_ONCE)))
        if len(matrix) > _FEW_ROWS
        else [matrix]
    )
    return Weight.stacked(in_parallel(partial(_round_rows, name, feedback, fmt, candidates), chunks))


def _round_rows(name: str, feedback: ErrorFeedback, fmt: Format, candidates: int, rows: Array) -> Weight:
    check_finite(name, rows)
    rows = feedback.arranged_weights(rows)
    if isinstance(fmt, Rotated):
        scales = row_scales(rows, fmt)
        rows /= np.where(scales == 0, np.inf, scales)
        levels, subs = _round(rows, feedback, fmt, lambda x: likely_sub_scales(x, 0, fmt, candidates))
        return Weight(fmt.store(levels, subs), scales)
    assert isinstance(fmt, BlockFormat)
    fixed_scales = fmt.row_scale(name, np.abs(rows).max(axis=1)[None]) if fmt.per_channel else None

    def scales_to_try(block: Array) -> Array:
        extremes = block[np.abs(block).argmax(axis=0), np.arange(len(rows))]
        return fmt.candidates(name, extremes, candidates) if fixed_scales is None else fixed_scales

    levels, scales = _round(rows, feedback, fmt, scales_to_try)
    return Weight(*fmt.store(levels, scales[:, :1] if fmt.per_channel else scales))


def _round(
    matrix: Array, feedback: ErrorFeedback, fmt: Format, scales_to_try: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """GPTQ's loop over the blocks of columns. Returns levels [rows, blocks, 32] and scales [rows, blocks]."""
    shares = feedback.shares
    columns = np.ascontiguousarray(matrix.T[feedback.order])
    errors = np.empty_like(columns)
    levels = np.empty_like(columns)
    scales = np.empty((len(columns) // BLOCK_SIZE, len(matrix)), np.float32)
    grid = _sorted_levels(fmt)
    for panel in reversed(slices(0, len(columns), _PANEL)):
        # Until a block is rounded, its place among the errors holds its updated columns.
        errors[panel] = columns[panel] + shares[panel.stop :, panel].T @ errors[panel.stop :]
        for block in reversed(slices(panel.start, panel.stop, BLOCK_SIZE)):
            done = slice(block.stop, panel.stop)
            updated = errors[block] + shares[done, block].T @ errors[done]
            places = feedback.order[block]
            levels[places], scales[places[0] // BLOCK_SIZE], errors[block] = round_block(
                grid,
                columns[block],
                updated,
                scales_to_try(updated),
                shares[block, block],
                feedback.costs[block],
            )
    return np.ascontiguousarray(levels.T).reshape(len(matrix), -1, BLOCK_SIZE), np.ascontiguousarray(scales.T)


@cache
def _sorted_levels(fmt: Format) -> Array:
    levels = fmt.levels()
    return np.unique(levels[np.isfinite(levels)])
