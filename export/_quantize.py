"""Weight quantizers."""

from typing import Any

import numpy as np
import numpy.typing as npt

from catlass_ep._errors import InputError, check_choice
from catlass_ep.custom_ops._weights import Weight, pack, split_blocks

BLOCK_SIZE = 32
# The bits of a weight under each `quant`; None keeps the floats as they are.
WEIGHT_BITS = {"w4a8": 4, "w8a8": 8, "none": None}
METHODS = ("rtn",)

_ELEMENTS_AT_ONCE = 1 << 19


def weight_bits(quant: str) -> int | None:
    return WEIGHT_BITS[check_choice("quant", quant, WEIGHT_BITS)]


def round_to_nearest(name: str, matrix: npt.NDArray[Any], bits: int) -> Weight:
    """Symmetric blocks with fp16 scales.

    A block's largest element gets the lowest code, whatever its sign. That uses all the levels, one more than
    a scale taken from the magnitude alone.
    """
    middle = 1 << (bits - 1)
    rows, blocks = len(matrix), -(-matrix.shape[1] // BLOCK_SIZE)
    codes = np.empty((rows, blocks, BLOCK_SIZE * bits // 8), np.uint8)
    scales = np.empty((rows, blocks), np.float16)
    step = max(1, _ELEMENTS_AT_ONCE // max(1, matrix.shape[1]))
    for first in range(0, rows, step):
        chunk = split_blocks(matrix[first : first + step].astype(np.float32), BLOCK_SIZE)
        extreme = np.take_along_axis(chunk, np.abs(chunk).argmax(axis=-1)[..., None], axis=-1)
        with np.errstate(over="ignore"):
            scale = (extreme / -middle).astype(np.float16)
        if not np.isfinite(scale).all():
            found = extreme[~np.isfinite(scale)][0]
            raise InputError(
                f"weight '{name}' holds {found}, but only values below {middle * 65504} can be quantized"
            )
        chunk /= np.where(scale == 0, np.inf, scale).astype(np.float32)
        codes[first : first + step] = pack(np.clip(np.rint(chunk) + middle, 0, 2 * middle - 1), bits)
        scales[first : first + step] = scale[..., 0]
    return Weight(codes, scales)
