"""Frees the slots that a sliding window has left behind.

The caches keep their full length, so a graph addresses them like any other. Only their memory goes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from catlass_ep._base.arrays import Array
from catlass_ep._engine.runners import PAGE_TOKENS, pages_for
from catlass_ep._engine.states.kind import SavedStates, SequenceCache
from catlass_ep._engine.states.memory import ArraySpec, ZeroedArrays, fill_from_bytes, joined_bytes

# This many tokens stay behind the window, so that a sequence can still roll back, or share its prefix.
_SPARE_TOKENS = 2048
# A memory page of the system may span several KV pages, so free neighbours are given back along with one.
_NEIGHBOURS = 8


class SlidingWindow(SavedStates):
    """The caches of the layers with one window size. Each is [pages or 1, heads, slots, size]."""

    def __init__(self, size: int, specs: Sequence[ArraySpec], is_paged: bool) -> None:
        self._size = size
        self._is_paged = is_paged
        self._memory = ZeroedArrays(specs, gives_back=True)
        self.arrays = self._memory.arrays
        self.name = f"window {size}"
        self.piece_bytes = sum(array[0].nbytes for array in self.arrays)
        # Each sequence's pages that are not yet freed: the number in the sequence, and that in the pool.
        self._held: defaultdict[SequenceCache, dict[int, int]] = defaultdict(dict)
        self._holders: Counter[int] = Counter()
        # The lengths of each sequence's snapshots, by reason. The pages that a snapshot needs are not freed.
        self._marks: defaultdict[SequenceCache, dict[str, int]] = defaultdict(dict)

    def _pages_read(self, length: int, spare: int = 0) -> range:
        """The numbers of the pages that the next token of a sequence reads."""
        return range(max(length - self._size + 1 - spare, 0) // PAGE_TOKENS, pages_for(length))

    def mark(self, cache: SequenceCache, reason: str) -> None:
        self._marks[cache][reason] = cache.length

    def advance(self, caches: Sequence[SequenceCache]) -> None:
        """Frees pages after a step. New pages are held first, or they might be freed as neighbours."""
        new = {
            cache: range(next(reversed(self._held[cache]), -1) + 1, pages_for(cache.length))
            for cache in caches
        }
        for cache, numbers in new.items():
            self._hold(
                cache, {number: cache.pages[number] if self._is_paged else number for number in numbers}
            )
        for cache in filter(new.get, caches):
            kept = set(self._pages_read(cache.length, _SPARE_TOKENS))
            kept.update(*map(self._pages_read, self._marks[cache].values()))
            self._drop(cache, [number for number in self._held[cache] if number not in kept])

    def reachable(self, cache: SequenceCache, length: int) -> int:
        marks = [mark for mark in self._marks[cache].values() if mark < length]
        for tried in (length, *sorted(marks, reverse=True)):
            if all(number in self._held[cache] for number in self._pages_read(tried)):
                return tried
        return 0

    def roll_back(self, cache: SequenceCache, length: int) -> None:
        self._drop(cache, [number for number in self._held[cache] if number >= pages_for(length)])
        if not length:
            del self._held[cache]
            self._marks.pop(cache, None)

    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        self._hold(cache, {n: page for n, page in self._held[source].items() if n < pages_for(length)})

    def ends_needed(self, length: int) -> range:
        return range((self._pages_read(length).start + 1) * PAGE_TOKENS, length + 1, PAGE_TOKENS)

    def copy(self, cache: SequenceCache, end: int) -> Array | None:
        page = self._held[cache].get(end // PAGE_TOKENS - 1)
        return None if page is None else joined_bytes([array[page] for array in self.arrays])

    def restore(self, cache: SequenceCache, end: int, data: Array) -> None:
        number = end // PAGE_TOKENS - 1
        page = cache.pages[number]
        if number not in self._held[cache]:
            self._hold(cache, {number: page})
        fill_from_bytes([array[page] for array in self.arrays], data)

    def _hold(self, cache: SequenceCache, pages: dict[int, int]) -> None:
        self._held[cache] |= pages
        self._holders.update(pages.values())

    def _drop(self, cache: SequenceCache, numbers: list[int]) -> None:
        for page in map(self._held[cache].pop, numbers):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._give_back(page)

    def _give_back(self, page: int) -> None:
        first = page
        while first > max(page - _NEIGHBOURS, 0) and first - 1 not in self._holders:
            first -= 1
        for index, array in enumerate(self.arrays):
            by_page, by_head, by_slot, _ = array.strides
            if self._is_paged:
                self._memory.give_back(index, first * by_page, (page + 1) * by_page)
                continue
            cut = first * PAGE_TOKENS * by_slot, min((page + 1) * PAGE_TOKENS, array.shape[2]) * by_slot
            for head in range(array.shape[1]):
                self._memory.give_back(index, *(head * by_head + end for end in cut))
