"""A cache gives sequences room for their keys and values. The scheduler asks, and knows no kind of cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from catlass_ep._engine.memory import BoundMemory
from catlass_ep._engine.runners import PAGE_TOKENS, Runner, Span, pages_for
from catlass_ep._engine.sampling import Logits


@dataclass(eq=False)
class Place:
    """One sequence's part of a cache."""

    room: int  # the most tokens that the sequence will have
    length: int = 0  # the tokens that it holds; lowering this takes the last ones back
    pages: list[int] = field(default_factory=list)


class Cache(ABC):
    _memory: BoundMemory

    @abstractmethod
    def allocate(self, room: int, length: int) -> Place | None:
        """A place for ``length`` tokens now, and ``room`` in the end. None if the sequence must wait."""

    @abstractmethod
    def grow(self, place: Place, length: int) -> bool:
        """Returns False if there is no room until another place is freed."""

    @abstractmethod
    def free(self, place: Place) -> None: ...

    def run(self, spans: Sequence[Span]) -> Logits:
        return self._memory.run(spans)


class ContiguousCache(Cache):
    """It holds one sequence at a time, which gets all of its room at once."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._is_taken = runner, False

    def allocate(self, room: int, length: int) -> Place | None:
        if self._is_taken:
            return None
        self._memory = BoundMemory(self._runner, 1, max(room, self._runner.folder.smallest_cache))
        self._is_taken = True
        return Place(room)

    def grow(self, place: Place, length: int) -> bool:
        return True

    def free(self, place: Place) -> None:
        del self._memory
        self._is_taken = False


class PagedCache(Cache):
    """A pool of pages, which sequences take as they grow."""

    def __init__(self, runner: Runner, pages: int) -> None:
        self._memory = BoundMemory(runner, pages, PAGE_TOKENS)
        # The page that was freed last is used first, so untouched ones never take memory.
        self._free = list(range(pages))[::-1]
        self._places: set[Place] = set()

    def allocate(self, room: int, length: int) -> Place | None:
        # A spare page for each sequence that may still grow keeps a newcomer from being sent back at once.
        spare = sum(len(other.pages) < pages_for(other.room) for other in self._places)
        if pages_for(length) + spare > len(self._free):
            return None
        self._places.add(place := Place(room))
        self.grow(place, length)
        return place

    def grow(self, place: Place, length: int) -> bool:
        while self._free and len(place.pages) < pages_for(length):
            place.pages.append(self._free.pop())
        return len(place.pages) >= pages_for(length)

    def free(self, place: Place) -> None:
        self._places.remove(place)
        self._free += reversed(place.pages)


def new_cache(runner: Runner, pages: int) -> Cache:
    """``pages`` is the size of a pool, if the model has one."""
    return PagedCache(runner, pages) if runner.is_paged else ContiguousCache(runner)
