"""Unsigned integer codes, with a zero point that is the middle code unless the node gives one."""

from dataclasses import dataclass

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BlockFormat, narrow_scales, pack


@dataclass(frozen=True)
class Integers(BlockFormat):
    """An exporter gives them fp16 scales, and no zero points."""

    is_integer = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"int{self.bits}"

    @property
    def _middle(self) -> int:
        return 1 << (self.bits - 1)

    def levels(self) -> Array:
        return np.arange(-self._middle, self._middle, dtype=np.float32)

    def scale(self, name: str, extremes: Array) -> Array:
        """The largest element gets the lowest code, whatever its sign, which uses every level."""
        return narrow_scales(name, extremes, -self._middle).astype(np.float32)

    def row_scale(self, name: str, largest: Array) -> Array:
        return narrow_scales(name, largest, self._middle - 1).astype(np.float32)

    def candidates(self, name: str, extremes: Array, count: int) -> Array:
        # The code that a block's largest element is aimed at. Past the middle it is clipped, for finer steps.
        reach = np.linspace(self._middle - 1, self._middle + 2.5, count, dtype=np.float32)
        reach[1::4] *= -1
        return narrow_scales(name, extremes, -reach[:, None]).astype(np.float32)

    def snap(self, x: Array) -> Array:
        return np.rint(x, out=x).clip(np.float32(-self._middle), np.float32(self._middle - 1), out=x)

    def store(self, levels: Array, scales: Array) -> tuple[Array, Array]:
        return pack(levels + self._middle, self.bits), scales.astype(np.float16)
