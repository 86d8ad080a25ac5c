"""The list of weight formats. csrc/formats/all.h has its twin, and a test holds the two together."""

from typing import Any

import numpy as np

from catlass_ep.custom_ops._formats.floats import Fp8, Mxfp4, Mxfp8
from catlass_ep.custom_ops._formats.format import Format
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.rotated import Rotated

FORMATS = (Integers(2), Integers(4), Integers(8), Fp8(), Mxfp8(), Mxfp4(), *map(Rotated, (2, 3, 4, 5, 6, 8)))


def find_format(code_type: Any, block_bytes: int, block_size: int, scale_type: Any) -> Format:
    """The one place that tells a format from a node's tensors."""
    # Only a rotated weight has an odd number of bytes in a block: its last holds the sub-scales.
    is_rotated = block_bytes % 2 == 1
    bits = (block_bytes - 1) / 8 if is_rotated else 8 * block_bytes / block_size
    wanted = (np.dtype(code_type).name, bits, scale_type == np.uint8, is_rotated)
    for known in FORMATS:
        if (known.code_type, known.bits, known.has_e8m0_scales, known.is_rotated) == wanted:
            return known
    codes = f"codes of {wanted[1]:g} bits in {wanted[0]}"
    raise ValueError(f"no weight format has {codes} and scales of {np.dtype(scale_type)}")
