"""Moves llama.cpp's quantized blocks into our formats, with every weight's value kept.

The gguf library gives only decoded numbers. Decoding a block again with all its codes set to one known level
gives its scales, and with those the codes. So only the place of a block's codes is written down here.
"""

from typing import NamedTuple

import gguf
import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, pack
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._checkpoint.gguf.file import Tensor, dequantize
from catlass_ep.export._checkpoint.matrices import Layout, Matrix

_ELEMENTS_AT_ONCE = 1 << 18


class _Block(NamedTuple):
    bits: int  # of our format that holds it
    codes: slice  # of its bytes
    fill: int  # with this in each of those bytes,
    level: int  # every code stands for this level
    size: int = BLOCK_SIZE  # of the runs that share a scale
    minimum: slice | None = None  # the bytes of a factor of what is added to each run


_BLOCKS = {
    "Q4_0": _Block(4, slice(2, 18), 0, -8),
    "Q5_0": _Block(8, slice(2, 22), 0, -16),
    "Q8_0": _Block(8, slice(2, 34), 255, -1),
    "Q3_K": _Block(4, slice(0, 96), 0, -4, 16),
    "Q6_K": _Block(8, slice(0, 192), 0, -32, 16),
    "IQ4_NL": _Block(8, slice(2, 18), 0, -127),
    "IQ4_XS": _Block(8, slice(8, 136), 0, -127),
    "Q4_1": _Block(4, slice(4, 20), 255, 15, minimum=slice(2, 4)),
    "Q5_1": _Block(8, slice(4, 24), 255, 31, minimum=slice(2, 4)),
    "Q2_K": _Block(2, slice(16, 80), 255, 3, 16, slice(82, 84)),
    "Q4_K": _Block(4, slice(16, 144), 255, 15, minimum=slice(2, 4)),
    "Q5_K": _Block(8, slice(16, 176), 255, 31, minimum=slice(2, 4)),
}


def can_keep(tensor: Tensor) -> bool:
    """Whether one of our formats holds it."""
    if tensor.kind not in (*_BLOCKS, "MXFP4"):
        return False
    if tensor.columns is None:
        return True
    runs = tensor.columns.reshape(-1, BLOCK_SIZE)
    return np.array_equal(runs, runs[:, :1] // BLOCK_SIZE * BLOCK_SIZE + np.arange(BLOCK_SIZE))


def repacked(name: str, tensor: Tensor) -> Matrix:
    (rows, k), size = tensor.shape, _BLOCKS[tensor.kind].size if tensor.kind in _BLOCKS else BLOCK_SIZE
    order = slice(None) if tensor.columns is None else tensor.columns[::size] // size

    def load() -> Weight:
        stored, step = tensor.stored(), max(1, _ELEMENTS_AT_ONCE // k)
        pieces = (stored[first : first + step] for first in range(0, rows, step))
        weight = Weight.stacked(
            [
                _mxfp4(piece) if tensor.kind == "MXFP4" else _integers(name, piece, tensor.kind)
                for piece in pieces
            ]
        )
        return Weight(*(table[:, order] for table in weight.tables()))

    return Matrix(name, rows, k, load, layout=Layout(True, size))


def _mxfp4(rows: Array) -> Weight:
    """A block is its scale, and then bytes that each hold a code of its first half and one of its second."""
    blocks = rows.reshape(len(rows), -1, 1 + BLOCK_SIZE // 2)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1)
    return Weight(pack(codes, 4), blocks[..., 0])


def _integers(name: str, rows: Array, kind: str) -> Weight:
    own, block_bytes = _BLOCKS[kind], gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]

    def decoded(*changes: tuple[slice | None, int]) -> Array:
        blocks = rows.reshape(-1, block_bytes).copy()
        for place, byte in changes:
            blocks[:, place or slice(0)] = byte
        with np.errstate(invalid="ignore"):
            values = dequantize(blocks.reshape(1, -1), kind)
        if not np.isfinite(values).all():
            raise InputError(f"weight '{name}' of the GGUF file has a scale that is not finite")
        return values.reshape(len(rows), -1, own.size)

    scales = decoded((own.minimum, 0), (own.codes, own.fill))[..., 0] / np.float32(own.level)
    is_flat = scales == 0
    levels = np.rint(decoded((own.minimum, 0)) / np.where(is_flat, 1, scales)[..., None])
    if own.minimum is None:
        narrow = scales.astype(np.float16) if block_bytes < 2 * BLOCK_SIZE else scales
        return Weight(pack(levels + (1 << own.bits - 1), own.bits), narrow)
    # A run without a scale is all its minimum, which then serves as the scale of the level 1.
    lowest = decoded((own.codes, 0))[..., 0]
    zero_points = np.where(is_flat, -1, -lowest / np.where(is_flat, 1, scales))
    return Weight(pack(levels, own.bits), np.where(is_flat, lowest, scales), zero_points.astype(np.float32))
