"""States with a slot for each token: keys, values and latents. Each run updates them in place."""

import contextlib
import itertools
import math
import mmap
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from catlass_ep._base.errors import InputError
from catlass_ep._engine.runners import PAGE_TOKENS, Runner, pages_for
from catlass_ep._engine.states.kind import Place, StateKind
from catlass_ep._model.states import DeclaredState
from catlass_ep._provider.gpu import empty_on_gpu
from catlass_ep._provider.session import is_on_gpu

# Huge pages make attention faster, but the first token then touches the whole cache.
_HUGE_PAGE_CACHE_BYTES = 256 << 20
# Linux's MAP_NORESERVE, which Python names only from 3.13 on. Most of a long context is never touched.
_NO_RESERVE = 0x4000


def per_token(runner: Runner, states: Sequence[DeclaredState], pages: int) -> StateKind:
    return _Paged(runner, states, pages) if runner.is_paged else _Contiguous(runner, states)


class _InPlace(StateKind):
    """Each tensor serves as both the graph's past input and its present output."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        self._runner, self._states = runner, states
        self._values: list[ort.OrtValue] = []
        self._bound_to: weakref.WeakSet[ort.IOBinding] = weakref.WeakSet()

    def _reserve(self, pages: int, tokens: int) -> None:
        shapes, dtype = self._runner.cache_shapes(pages, tokens), self._runner.cache_type
        on_gpu = is_on_gpu(self._runner.session)
        self._values = [empty_on_gpu(shape, dtype) for shape in shapes] if on_gpu else _on_host(shapes, dtype)
        self._bound_to.clear()

    def bind(self, binding: ort.IOBinding, places: Sequence[Place]) -> None:
        if binding not in self._bound_to:
            for state, value in zip(self._states, self._values, strict=True):
                binding.bind_ortvalue_input(state.past, value)
                binding.bind_ortvalue_output(state.present, value)
            self._bound_to.add(binding)


class _Contiguous(_InPlace):
    """It holds one sequence at a time, which gets all of its room at once."""

    _owner: Place | None = None

    def allocate(self, place: Place, length: int) -> bool:
        if self._owner is None:
            self._reserve(1, max(place.room, self._runner.folder.smallest_cache))
            self._owner = place
        return self._owner is place

    def roll_back(self, place: Place, length: int) -> None:
        """Later tokens overwrite the slots."""

    def share(self, source: Place, place: Place, length: int) -> None:
        raise AssertionError("there is never a second sequence")

    def free(self, place: Place) -> None:
        if self._owner is place:
            self._owner, self._values = None, []


class _Paged(_InPlace):
    """A pool of pages, which sequences take as they grow. A shared page is full, so nobody writes to it."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        super().__init__(runner, states)
        self._reserve(pages, PAGE_TOKENS)
        # The page that was freed last is used first, so untouched ones never take memory.
        self._free = list(range(pages))[::-1]
        self._users: Counter[int] = Counter()
        self._places: set[Place] = set()

    def allocate(self, place: Place, length: int) -> bool:
        # A spare page for each sequence that may still grow keeps a newcomer from being sent back at once.
        spare = sum(len(other.pages) < pages_for(other.room) for other in self._places)
        if pages_for(length) + spare > len(self._free):
            return False
        self._places.add(place)
        return self.grow(place, length)

    def grow(self, place: Place, length: int) -> bool:
        while self._free and len(place.pages) < pages_for(length):
            place.pages.append(self._free.pop())
            self._users[place.pages[-1]] = 1
        return len(place.pages) >= pages_for(length)

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        page, in_page = divmod(length, PAGE_TOKENS)
        return length - in_page if in_page and (to_share or self._users[place.pages[page]] > 1) else length

    def roll_back(self, place: Place, length: int) -> None:
        self._release(place.pages[pages_for(length) :])
        del place.pages[pages_for(length) :]

    def share(self, source: Place, place: Place, length: int) -> None:
        shared = source.pages[: length // PAGE_TOKENS]
        self._release(place.pages[: len(shared)])
        place.pages[: len(shared)] = shared
        self._users.update(shared)

    def free(self, place: Place) -> None:
        self._places.discard(place)
        self.roll_back(place, 0)

    def _release(self, pages: Sequence[int]) -> None:
        self._users.subtract(pages)
        self._free += (page for page in reversed(pages) if not self._users[page])


def _on_host(shapes: list[tuple[int, ...]], dtype: np.dtype[Any]) -> list[ort.OrtValue]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    arrays = np.split(_untouched(ends[-1] * dtype.itemsize).view(dtype), ends[:-1])
    return [
        ort.OrtValue.ortvalue_from_numpy(x.reshape(shape)) for x, shape in zip(arrays, shapes, strict=True)
    ]


def _untouched(size: int) -> npt.NDArray[np.uint8]:
    """Zeros that take memory only as they are written, unless they are few enough for huge pages."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError):
        raise InputError(
            f"there is no room for a cache of {size / 1e9:.1f} GB; ask for fewer tokens"
        ) from None
    if size <= _HUGE_PAGE_CACHE_BYTES:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
