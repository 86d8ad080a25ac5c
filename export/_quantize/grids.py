"""The values that a quantized weight can take."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._weights import Weight, pack


def narrow_scales(name: str, extremes: Array, divisor: Array | int) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        scales: Array = (extremes / divisor).astype(np.float16)
    if not np.isfinite(scales).all():
        found = np.broadcast_to(extremes, scales.shape)[~np.isfinite(scales)][0]
        limit = np.abs(divisor).min() * 65504
        raise InputError(f"weight '{name}' holds {found}, but only values below {limit:.0f} can be quantized")
    return scales


@dataclass(frozen=True)
class Integers:
    """Symmetric codes with fp16 scales."""

    bits: int
    per_channel: bool = False  # one scale for each row, and not each block

    @property
    def _middle(self) -> int:
        return 1 << (self.bits - 1)

    def scale(self, name: str, extremes: Array) -> Array:
        """The largest element gets the lowest code, whatever its sign, which uses every level."""
        return narrow_scales(name, extremes, -self._middle).astype(np.float32)

    def row_scale(self, name: str, largest: Array) -> Array:
        return narrow_scales(name, largest, self._middle - 1).astype(np.float32)

    def candidates(self, name: str, extremes: Array, count: int) -> Array:
        """[count, rows]."""
        # The code that a block's largest element is aimed at. Past the middle it is clipped, for finer steps.
        reach = np.linspace(self._middle - 1, self._middle + 2.5, count, dtype=np.float32)
        reach[1::4] *= -1
        return narrow_scales(name, extremes, -reach[:, None]).astype(np.float32)

    def snap(self, x: Array) -> Array:
        """The nearest levels. It may overwrite x."""
        return np.rint(x, out=x).clip(np.float32(-self._middle), np.float32(self._middle - 1), out=x)

    def weight(self, levels: Array, scales: Array) -> Weight:
        return Weight(pack(levels + self._middle, self.bits), scales.astype(np.float16))


@dataclass(frozen=True)
class NarrowFloats:
    """e2m1 or e4m3 with a power of two for each block, or e4m3 with an fp32 scale for each row."""

    bits: int
    per_channel: bool = False

    def scale(self, name: str, extremes: Array) -> Array:
        if not np.isfinite(extremes).all():
            raise InputError(
                f"weight '{name}' holds {extremes[~np.isfinite(extremes)][0]}, which cannot be quantized"
            )
        # Up to 7, clipping to e2m1's 6 costs no more than rounding does.
        exact = np.abs(extremes) / np.float32(448 if self.bits == 8 else 7)
        if self.per_channel:
            return np.asarray(exact)
        # The floor keeps the scales within fp16, in which the kernels then hold them.
        return np.asarray(np.exp2(np.ceil(np.log2(np.maximum(exact, 2.0**-24)))))

    row_scale = scale

    def candidates(self, name: str, extremes: Array, count: int) -> Array:
        scale = self.scale(name, extremes)
        return (
            scale[None] if self.bits == 8 else np.stack([scale, np.maximum(scale / 2, 2.0**-24), scale * 2])
        )

    def _codes(self, x: Array) -> Array:
        if self.bits == 8:
            return x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        return x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)

    def snap(self, x: Array) -> Array:
        return self._codes(x).astype(np.float32)

    def weight(self, levels: Array, scales: Array) -> Weight:
        codes = self._codes(levels) if self.bits == 8 else pack(self._codes(levels).view(np.uint8) & 15, 4)
        return Weight(codes, scales if self.per_channel else (np.frexp(scales)[1] + 126).astype(np.uint8))


Grid = Integers | NarrowFloats
