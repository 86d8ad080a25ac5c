"""The quantization schemes, and rounding to nearest."""

from dataclasses import dataclass

import numpy as np

from catlass_ep._errors import InputError, check_choice
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._weights import Weight, pack, split_blocks

BLOCK_SIZE = 32
METHODS = ("gptq", "rtn")

_ELEMENTS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class Scheme:
    bits: int
    per_token: bool = False  # one scale for each row of weights and of activations, and not each block


# None keeps the floats as they are.
_SCHEMES = {"w4a8": Scheme(4), "w8a8": Scheme(8), "w8a8-token": Scheme(8, per_token=True), "none": None}


def scheme_of(quant: str) -> Scheme | None:
    return _SCHEMES[check_choice("quant", quant, _SCHEMES)]


def narrow_scales(name: str, extremes: Array, divisor: Array | int) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        scales: Array = (extremes / divisor).astype(np.float16)
    if not np.isfinite(scales).all():
        found = np.broadcast_to(extremes, scales.shape)[~np.isfinite(scales)][0]
        limit = np.abs(divisor).min() * 65504
        raise InputError(f"weight '{name}' holds {found}, but only values below {limit:.0f} can be quantized")
    return scales


def round_to_nearest(name: str, matrix: Array, bits: int, per_channel: bool = False) -> Weight:
    """Symmetric blocks with fp16 scales.

    A block's largest element gets the lowest code, whatever its sign. That uses all the levels, one more than
    a scale taken from the magnitude alone.
    """
    middle = 1 << (bits - 1)
    rows, blocks = len(matrix), -(-matrix.shape[1] // BLOCK_SIZE)
    codes = np.empty((rows, blocks, BLOCK_SIZE * bits // 8), np.uint8)
    scales = np.empty((rows, 1 if per_channel else blocks), np.float16)
    step = max(1, _ELEMENTS_AT_ONCE // max(1, matrix.shape[1]))
    for first in range(0, rows, step):
        chunk = split_blocks(matrix[first : first + step].astype(np.float32), BLOCK_SIZE)
        runs = chunk.reshape(len(chunk), 1, -1) if per_channel else chunk
        extreme = np.take_along_axis(runs, np.abs(runs).argmax(axis=-1)[..., None], axis=-1)
        scale = narrow_scales(name, extreme, -middle)
        chunk /= np.where(scale == 0, np.inf, scale).astype(np.float32)
        codes[first : first + step] = pack(np.clip(np.rint(chunk) + middle, 0, 2 * middle - 1), bits)
        scales[first : first + step] = scale[..., 0]
    return Weight(codes, scales)
