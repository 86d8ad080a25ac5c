"""Host memory for states, which costs nothing until it is written, and can be given back in parts."""

import contextlib
import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError

Form = tuple[Sequence[int], np.dtype[Any]]

# Huge pages make attention faster, but the first token then touches the whole cache.
_HUGE_PAGE_BYTES = 256 << 20
# Linux's MAP_NORESERVE, which Python names only from 3.13 on. Most of a long context is never touched.
_NO_RESERVE = 0x4000
_ALIGNMENT = 64


class Zeros:
    """``arrays`` has one of each shape and type."""

    def __init__(self, forms: Sequence[Form], gives_back: bool = False) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        *self._starts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        try:
            self._memory = mmap.mmap(-1, max(total, 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        except (OSError, OverflowError):
            raise InputError(
                f"there is no room for a cache of {total / 1e9:.1f} GB; ask for fewer tokens"
            ) from None
        with contextlib.suppress(OSError):
            if gives_back or total <= _HUGE_PAGE_BYTES:
                self._memory.madvise(mmap.MADV_NOHUGEPAGE if gives_back else mmap.MADV_HUGEPAGE)
        self.arrays: list[Array] = [
            np.ndarray(shape, dtype, self._memory, start)
            for (shape, dtype), start in zip(forms, self._starts, strict=True)
        ]

    def give_back(self, index: int, first: int, end: int) -> None:
        """Frees the system's pages that lie wholly within these bytes of an array."""
        first, end = self._starts[index] + first, self._starts[index] + end
        first, end = first + -first % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if first < end:
            self._memory.madvise(mmap.MADV_DONTNEED, first, end - first)
