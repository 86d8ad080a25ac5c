"""Codes that are small floats: e4m3 in 8 bits, and e2m1 in 4."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BlockFormat, pack

# This floor keeps the scales within fp16, in which the kernels then hold them.
_SMALLEST_POWER = 2.0**-24


@dataclass(frozen=True)
class Fp8(BlockFormat):
    """An exporter gives each row an fp32 scale."""

    name, code_type = "fp8", "float8_e4m3fn"
    _element, _largest, _reach = np.dtype(ml_dtypes.float8_e4m3fn), 448, 448
    bits: int = 8
    per_channel: bool = True

    def levels(self) -> Array:
        return np.asarray(np.arange(1 << self.bits, dtype=np.uint8).view(self._element), np.float32)

    def scale(self, name: str, extremes: Array) -> Array:
        if (bad := extremes[~np.isfinite(extremes)]).size:
            raise InputError(f"weight '{name}' holds {bad[0]}, which cannot be quantized")
        exact: Array = np.abs(extremes) / np.float32(self._reach)
        return (
            np.exp2(np.ceil(np.log2(np.maximum(exact, _SMALLEST_POWER)))) if self.has_e8m0_scales else exact
        )

    def snap(self, x: Array) -> Array:
        return x.clip(-self._largest, self._largest).astype(self._element).astype(np.float32)

    def store(self, levels: Array, scales: Array) -> tuple[Array, Array]:
        codes = pack(levels.astype(self._element).view(np.uint8), self.bits).view(self.code_type)
        return codes, (np.frexp(scales)[1] + 126).astype(np.uint8) if self.has_e8m0_scales else scales


@dataclass(frozen=True)
class Mxfp8(Fp8):
    name, has_e8m0_scales = "mxfp8", True
    per_channel: bool = False


@dataclass(frozen=True)
class Mxfp4(Mxfp8):
    name, code_type = "mxfp4", "uint8"
    is_e2m1 = True
    # Up to 7, clipping to 6 costs no more than rounding does.
    _element, _largest, _reach = np.dtype(ml_dtypes.float4_e2m1fn), 6, 7
    bits: int = 4

    def candidates(self, name: str, extremes: Array, count: int) -> Array:
        scale = self.scale(name, extremes)
        return np.stack([scale, np.maximum(scale / 2, _SMALLEST_POWER), scale * 2])
