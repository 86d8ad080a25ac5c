"""Chooses the scales of a rotated weight."""

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.rotated import SUB_BLOCK, Rotated, rotate
from catlass_ep.custom_ops._formats.weight import Weight

# The share of a row's largest element that its largest sub-scale reaches, by bits. Clipping buys finer steps.
_REACH = {2: 0.6, 3: 0.85, 4: 1.0, 5: 0.97, 6: 0.97, 8: 1.0}
# The same for a block's largest element, and the sub-scale that is tried first.
_BLOCK_REACH = {2: 0.65, 3: 0.85, 4: 0.97, 5: 1.0, 6: 1.0, 8: 1.0}


def row_scales(name: str, rotated: Array, grid: Rotated) -> Array:
    largest = np.abs(rotated).max(axis=1, initial=0)
    if not np.isfinite(largest).all():
        raise InputError(f"weight '{name}' holds an infinity or a NaN, which cannot be quantized")
    top = (grid.centre - (grid.step == 1) / 2) * grid.sub_scales().max()
    return np.asarray(largest * np.float32(_REACH[grid.bits] / top))


def likely_sub_codes(largest: Array, grid: Rotated, count: int) -> Array:
    """The codes of up to ``count`` sub-scales for blocks with these largest elements, along a new first axis."""
    subs, codes = np.unique(grid.sub_scales(), return_index=True)
    order = [index for index in np.argsort(np.abs(subs), kind="stable") if subs[index]]
    sizes, count = np.abs(subs[order]), min(count, len(order))
    nearest = np.searchsorted(sizes, largest * (_BLOCK_REACH[grid.bits] / grid.centre))
    first = (nearest - (count - 1) // 2).clip(0, len(order) - count)
    return np.asarray(codes[order][np.add.outer(np.arange(count), first)])


def round_rotated(name: str, matrix: Array, grid: Rotated) -> Weight:
    """To nearest, with the better of two sub-scales for each block."""
    rotated = rotate(matrix)
    scales = row_scales(name, rotated, grid)[:, None]
    blocks = (rotated / np.where(scales == 0, np.inf, scales)).reshape(
        len(matrix), rotated.shape[1] // SUB_BLOCK, SUB_BLOCK
    )
    tried = likely_sub_codes(np.abs(blocks).max(axis=-1), grid, 2)
    subs = grid.sub_scales()[tried][..., None]
    levels = grid.snap(blocks / subs)
    missed = levels * subs - blocks
    best = np.vecdot(missed, missed).argmin(axis=0)[None]
    chosen = np.take_along_axis(levels, best[..., None], 0)[0], np.take_along_axis(tried, best, 0)[0]
    return Weight(grid.store(*chosen), scales)
