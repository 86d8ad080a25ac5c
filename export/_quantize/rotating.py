"""Chooses the scales of a rotated weight."""

from functools import cache

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.rotated import SUB_BLOCK, Rotated, rotate
from catlass_ep.custom_ops._formats.weight import Weight, split_blocks

# The share of a row's largest element that its largest sub-scale reaches, by bits. Clipping buys finer steps.
_REACH = {2: 0.7, 3: 0.9, 4: 1.0, 5: 1.0, 6: 1.02, 8: 1.0}
# The same for a block's largest element, and the sub-scale that is tried first.
_BLOCK_REACH = {2: 0.65, 3: 0.8, 4: 0.93, 5: 0.95, 6: 1.0, 8: 1.0}


def check_finite(name: str, matrix: Array) -> None:
    if not np.isfinite(matrix).all():
        found = matrix[~np.isfinite(matrix)][0]
        raise InputError(f"weight '{name}' holds {found}, but only finite values can be quantized")


def row_scales(rotated: Array, grid: Rotated) -> Array:
    top = (grid.centre - (grid.step == 1) / 2) * grid.sub_scales().max()
    largest = np.abs(rotated).max(axis=1, initial=0, keepdims=True)
    return np.asarray(largest * np.float32(_REACH[grid.bits] / top))


@cache
def _by_size(grid: Rotated) -> Array:
    return np.array(sorted(set(grid.sub_scales()) - {0}, key=lambda sub: (abs(sub), sub)))


def likely_sub_scales(blocks: Array, axis: int, grid: Rotated, count: int) -> Array:
    """Up to ``count`` for each block that lies along ``axis``, along a new first axis."""
    subs = _by_size(grid)
    count = min(count, len(subs))
    wanted = np.abs(blocks).max(axis=axis) * (_BLOCK_REACH[grid.bits] / grid.centre)
    first = (np.searchsorted(np.abs(subs), wanted) - (count - 1) // 2).clip(0, len(subs) - count)
    return np.asarray(subs[np.add.outer(np.arange(count), first)])


def round_rotated(name: str, matrix: Array, grid: Rotated) -> Weight:
    """To nearest, with the better of two sub-scales for each block."""
    check_finite(name, matrix)
    rotated = rotate(matrix)
    scales = row_scales(rotated, grid)
    rotated /= np.where(scales == 0, np.inf, scales)
    blocks = split_blocks(rotated, SUB_BLOCK)
    if len(_by_size(grid)) == 1:
        return Weight(grid.store(grid.snap(blocks), np.ones(blocks.shape[:2])), scales)
    subs = likely_sub_scales(blocks, -1, grid, 2)[..., None]
    levels = grid.snap(blocks / subs)
    missed = levels * subs - blocks
    best = np.vecdot(missed, missed).argmin(axis=0)[None, ..., None]
    chosen = np.take_along_axis(levels, best, 0)[0], np.take_along_axis(subs, best, 0)[0, ..., 0]
    return Weight(grid.store(*chosen), scales)
