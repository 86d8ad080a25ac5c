"""Integer codes of any width on a device that multiplies only by int4 and int8.

A code is cut into planes: fields of 8, 4, 2 or 1 bits. Each plane has a product of its own, and the products
are added. A plane of 1 or 2 bits shares its int4 with other rows, and a shift and a mask bring it out.
"""

import numpy as np
import torch
from torch import Tensor

from catlass_ep._base.arrays import Array
from catlass_ep.ascend._outbound.npu import Npu

# Of a plane's columns: two words of int4.
COLUMN_UNIT = 16


def bias_of(width: int) -> int:
    """The device's integers are signed, so it sees a plane's fields less this."""
    return 1 << width - 1 if width >= 4 else 0


class Plane:
    def __init__(self, npu: Npu, fields: Array, width: int) -> None:
        """``fields`` is uint8 [experts?, K, N]. Below 4 bits, K is a multiple of 4."""
        self._width = width
        if width == 8:
            self._stored = npu.put((fields ^ 128).view(np.int8))
            return
        if width < 4:
            shifts = np.arange(0, 4, width)
            parts = np.split(fields, len(shifts), -2)
            nibbles = sum(part << np.uint8(shift) for part, shift in zip(parts, shifts, strict=True)) ^ 8
            self._shifts = npu.constant(shifts.astype(np.int32)[:, None, None])
        else:
            nibbles = fields
        signed = npu.put(np.asarray(nibbles).view(np.int8) - np.int8(8)).int()
        packed = npu("npu_convert_weight_to_int4pack", b=signed.flatten(0, -2))
        self._stored = packed.unflatten(0, signed.shape[:-1])

    def _spread(self, words: Tensor) -> Tensor:
        if self._width >= 4:
            return words
        mask = ((1 << self._width) - 1) * 0x11111111
        return (words.unsqueeze(-3) >> self._shifts & mask).flatten(-3, -2)

    def operand(self) -> Tensor:
        """int8, or int4 in int32."""
        return self._spread(self._stored)

    def columns(self, chosen: Tensor) -> Tensor:
        """[K, chosen], as numbers."""
        if self._width == 8:
            return self._stored[:, chosen].float()
        nibbles = self._spread(self._stored[:, chosen // 8]) >> (chosen % 8 * 4).to(torch.int32) & 15
        return ((nibbles ^ 8) - 8).float()
