"""The list of weight formats. csrc/formats/all.h has its twin, and a test holds the two together."""

from typing import Any

import numpy as np

from catlass_ep.custom_ops._formats.floats import Fp8, Mxfp4, Mxfp8
from catlass_ep.custom_ops._formats.format import Format
from catlass_ep.custom_ops._formats.integers import Integers

FORMATS = (Integers(2), Integers(4), Integers(8), Fp8(), Mxfp8(), Mxfp4())


def find_format(code_type: Any, block_bytes: int, block_size: int, scale_type: Any) -> Format:
    """The one place that tells a format from a node's tensors."""
    wanted = (np.dtype(code_type).name, 8 * block_bytes / block_size, scale_type == np.uint8)
    for known in FORMATS:
        if (known.code_type, known.bits, known.has_e8m0_scales) == wanted:
            return known
    codes = f"codes of {wanted[1]:g} bits in {wanted[0]}"
    raise ValueError(f"no weight format has {codes} and scales of {np.dtype(scale_type)}")
