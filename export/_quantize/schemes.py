"""The quantization schemes, and rounding to nearest."""

from dataclasses import dataclass, replace

import numpy as np

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.floats import Fp8, Mxfp4, Mxfp8
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, BlockFormat, Format
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.rotated import Rotated
from catlass_ep.custom_ops._formats.weight import Weight, split_blocks
from catlass_ep.export._quantize.rotating import round_rotated

_ELEMENTS_AT_ONCE = 1 << 19
_EIGHT_BITS = Integers(8)


@dataclass(frozen=True)
class Scheme:
    grid: Format
    compute: str = "int8"
    # A tied embedding and output layer. An output layer loses the most at 4 bits.
    table: Format = _EIGHT_BITS

    def widened(self) -> "Scheme":
        """For the matrices that must lose next to nothing."""
        return Scheme(self.table, "fp32" if self.compute == "fp32" else "int8", self.table)


# None keeps the floats as they are.
_SCHEMES = {
    "rotated": Scheme(Rotated(4), table=Rotated(8)),
    "w4a8": Scheme(Integers(4)),
    "w8a8": Scheme(Integers(8)),
    "w8a8-token": Scheme(Integers(8, per_channel=True), "int8_token"),
    "w4a16": Scheme(Integers(4), "fp32"),
    "w8a16": Scheme(Integers(8), "fp32"),
    "fp8": Scheme(Fp8(), "fp32"),
    "mxfp8": Scheme(Mxfp8(), "fp32"),
    "mxfp4": Scheme(Mxfp4(), "fp32"),
    "none": None,
}


def scheme_of(quant: str, table: str = "blocks") -> Scheme | None:
    scheme = _SCHEMES[check_choice("quant", quant, _SCHEMES)]
    by_rows = check_choice("table", table, ("blocks", "rows")) == "rows"
    if by_rows and scheme is None:
        raise InputError("table is 'rows', which needs a quant other than none")
    # A rotated table always has one scale for each row.
    return (
        replace(scheme, table=Integers(8, True))
        if scheme and by_rows and not scheme.grid.is_rotated
        else scheme
    )


def round_to_nearest(name: str, matrix: Array, grid: Format) -> Weight:
    step, parts = max(1, _ELEMENTS_AT_ONCE // max(1, matrix.shape[1])), []
    for first in range(0, max(len(matrix), 1), step):
        if isinstance(grid, Rotated):
            parts.append(round_rotated(name, matrix[first : first + step].astype(np.float32), grid))
            continue
        assert isinstance(grid, BlockFormat)
        chunk = split_blocks(matrix[first : first + step].astype(np.float32), BLOCK_SIZE)
        runs = chunk.reshape(len(chunk), 1, chunk.shape[1] * BLOCK_SIZE) if grid.per_channel else chunk
        scales = grid.scale(name, np.take_along_axis(runs, np.abs(runs).argmax(axis=-1)[..., None], axis=-1))
        chunk /= np.where(scales == 0, np.inf, scales)
        parts.append(Weight(*grid.store(grid.snap(chunk), scales[..., 0])))
    # Stacking copies the parts, so free the floats first.
    del matrix
    return Weight.stacked(parts)
