"""Frees the slots that a sliding window has left behind.

The caches keep their full length, so a graph addresses them like any other. Only their memory goes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from catlass_ep._engine.runners import PAGE_TOKENS, pages_for
from catlass_ep._engine.states.kind import Place
from catlass_ep._engine.states.memory import Form, Zeros

# So many tokens stay behind the window, so that a sequence can still go back, or lend its start to another.
_SPARE_TOKENS = 2048
# One of the system's pages may span several of ours, if rows are short.
_NEIGHBOURS = 8


class Window:
    """The caches of the layers with one window size. Each is [pages or 1, heads, slots, size]."""

    def __init__(self, size: int, forms: Sequence[Form], is_paged: bool) -> None:
        self._size = size
        self._is_paged = is_paged
        self._memory = Zeros(forms, gives_back=True)
        self.arrays = self._memory.arrays
        # Of each sequence's pages that are still there: their numbers in it, and in the cache.
        self._held: defaultdict[Place, dict[int, int]] = defaultdict(dict)
        self._holders: Counter[int] = Counter()
        # The lengths of each sequence's snapshots, by reason. The pages that they read stay.
        self._marks: defaultdict[Place, dict[str, int]] = defaultdict(dict)

    def _read_after(self, length: int, spare: int = 0) -> range:
        """The pages that the next token of a sequence reads."""
        return range(max(length - self._size + 1 - spare, 0) // PAGE_TOKENS, pages_for(length))

    def mark(self, place: Place, reason: str) -> None:
        self._marks[place][reason] = place.length

    def advance(self, places: Sequence[Place]) -> None:
        """After a run. Every new page is held first, or it might be freed as another's neighbour."""
        new = {
            place: range(next(reversed(self._held[place]), -1) + 1, pages_for(place.length))
            for place in places
        }
        for place, numbers in new.items():
            self._hold(
                place, {number: place.pages[number] if self._is_paged else number for number in numbers}
            )
        for place in filter(new.get, places):
            kept = set(self._read_after(place.length, _SPARE_TOKENS))
            kept.update(*map(self._read_after, self._marks[place].values()))
            self._drop(place, [number for number in self._held[place] if number not in kept])

    def reachable(self, place: Place, length: int) -> int:
        marks = [mark for mark in self._marks[place].values() if mark < length]
        for tried in (length, *sorted(marks, reverse=True)):
            if all(number in self._held[place] for number in self._read_after(tried)):
                return tried
        return 0

    def roll_back(self, place: Place, length: int) -> None:
        self._drop(place, [number for number in self._held[place] if number >= pages_for(length)])
        if not length:
            del self._held[place]
            self._marks.pop(place, None)

    def share(self, source: Place, place: Place, length: int) -> None:
        self._hold(place, {n: page for n, page in self._held[source].items() if n < pages_for(length)})

    def _hold(self, place: Place, pages: dict[int, int]) -> None:
        self._held[place] |= pages
        self._holders.update(pages.values())

    def _drop(self, place: Place, numbers: list[int]) -> None:
        for page in map(self._held[place].pop, numbers):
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
