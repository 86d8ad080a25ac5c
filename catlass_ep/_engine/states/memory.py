"""Host memory for states, which costs nothing until it is written, and can be given back in parts."""

import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._provider.system import Mapping, PageSize

ArraySpec = tuple[Sequence[int], np.dtype[Any]]

# Huge pages make attention faster, but the first token then touches the whole cache.
MAX_HUGE_PAGE_BYTES = 256 << 20
_ALIGNMENT = 64


def can_map(size: int) -> bool:
    """Whether the system would grant this many bytes."""
    try:
        Mapping(min(max(size, 1), sys.maxsize), PageSize.DEFAULT)
    except MemoryError:
        return False
    return True


class ZeroedArrays:
    """Arrays of zeros in one memory mapping. With ``gives_back``, parts of them can be freed early."""

    def __init__(self, specs: Sequence[ArraySpec], gives_back: bool = False) -> None:
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in specs]
        *self._starts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        usual = PageSize.HUGE if total <= MAX_HUGE_PAGE_BYTES else PageSize.DEFAULT
        try:
            self._memory = Mapping(min(max(total, 1), sys.maxsize), PageSize.SMALL if gives_back else usual)
        except MemoryError:
            raise InputError(
                f"there is no room for a cache of {total / 1e9:.1f} GB; ask for fewer tokens"
            ) from None
        self.arrays: list[Array] = [
            np.ndarray(shape, dtype, memoryview(self._memory), start)
            for (shape, dtype), start in zip(specs, self._starts, strict=True)
        ]

    def give_back(self, index: int, first: int, end: int) -> None:
        """Frees the system's pages that lie wholly within these bytes of an array."""
        self._memory.give_back(self._starts[index] + first, self._starts[index] + end)


def joined_bytes(arrays: Sequence[Array]) -> Array:
    """A copy of the arrays' bytes, end to end."""
    return np.concatenate([array.reshape(-1).view(np.uint8) for array in arrays])


def fill_from_bytes(arrays: Sequence[Array], data: Array) -> None:
    """The reverse of ``joined_bytes``."""
    start = 0
    for array in arrays:
        array[...] = data[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        start += array.nbytes
