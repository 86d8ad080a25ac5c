"""Keeps the caches of sequences that do not run, and starts a sequence from the best one that it may use."""

from catlass_ep._engine.cache import Cache
from catlass_ep._engine.runners import PAGE_TOKENS, Runner, pages_for
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import BRANCH, HISTORY, PROMPT_END, Place

# Each new request is compared with all that are kept.
_MOST_KEPT = 64
# A shorter common start is not worth a snapshot, or a step of its own.
_SHORTEST_BRANCH = 32
# A recurrent state is kept with up to three snapshots.
_COPIES_OF_A_STATE = 4


class PrefixCache:
    """A kept sequence has either ended, or is suspended and will go on when there is room.

    Those that have ended take up to ``most_bytes``. The last of them stays whatever its size, so that a long
    conversation can go on. Without pages, only one sequence is kept.
    """

    def __init__(self, runner: Runner, cache: Cache, most_bytes: float, longest: int) -> None:
        self._runner = runner
        self._cache = cache
        self._most_bytes = most_bytes
        self._longest = longest
        self._kept: list[TokenSequence] = []  # the one that was used last is last

    def keep(self, sequence: TokenSequence) -> None:
        request = sequence.request
        is_reusable = request.owner is not None and request.error is None and self._most_bytes
        if not sequence.place.length or (sequence.has_ended and not is_reusable):
            return self.drop(sequence)
        if sequence not in self._kept:
            self._cache.park(sequence.place)
            self._kept.append(sequence)
        if len(self._kept) > (_MOST_KEPT if self._runner.is_paged else 1):
            self.drop(self._least_useful(self._kept[:-1]))
        ended = [kept for kept in self._kept if kept.has_ended]
        total = sum(map(self._bytes_of, ended))
        while len(ended) > 1 and total > self._most_bytes:
            total -= self._bytes_of(ended[0])
            self.drop(ended.pop(0))

    def drop(self, sequence: TokenSequence) -> None:
        """Frees its cache, whether it is kept or not."""
        if sequence in self._kept:
            self._kept.remove(sequence)
        self._cache.free(sequence.place)
        sequence.place = Place(0)

    def shrink(self) -> bool:
        """Gives up the last page of one kept sequence. Returns False if none is kept."""
        if not self._kept:
            return False
        sequence = self._least_useful(self._kept)
        self._cache.roll_back(sequence.place, max(len(sequence.place.pages) - 1, 0) * PAGE_TOKENS)
        if not sequence.place.length:
            self.drop(sequence)
        return True

    def place(self, sequence: TokenSequence, running: list[TokenSequence]) -> None:
        """Gives a sequence a place that holds as many of its tokens as can be had without computing them."""
        if sequence in self._kept:
            return self._kept.remove(sequence)
        sequence.is_long = self._runner.is_long(len(sequence.tokens))
        matches = {
            other: length
            for other in running + self._kept
            if (length := min(other.reusable_by(sequence), other.place.length, sequence.first_wanted))
        }
        sequence.place = self._best_place(sequence, matches)
        if self._cache.needs_snapshots and sequence.request.owner is not None:
            self._plan_snapshots(sequence, max(matches.values(), default=0))

    def _best_place(self, sequence: TokenSequence, matches: dict[TokenSequence, int]) -> Place:
        """Sharing leaves the other sequence as it is. Taking one over serves where sharing falls short."""
        cache = self._cache
        shared = {other: cache.shareable(other.place, length) for other, length in matches.items()}
        taken = {
            other: cache.reachable(other.place, length)
            for other, length in matches.items()
            if other.has_ended and other.place.room >= sequence.request.room
        }
        most_shared = max(shared.values(), default=0)
        if max(taken.values(), default=0) > most_shared:
            source = max(taken, key=taken.__getitem__)
            self._kept.remove(source)
            cache.roll_back(source.place, taken[source])
            return source.place
        place = cache.allocate(self._room_for(sequence))
        if most_shared:
            source = max(shared, key=shared.__getitem__)
            cache.share(source.place, place, most_shared)
            if source in self._kept:
                self._kept.remove(source)
                self._kept.append(source)
        return place

    def _room_for(self, sequence: TokenSequence) -> int:
        """A cache without pages cannot grow later, and some kernels take longer the more room it has."""
        request = sequence.request
        if self._runner.is_paged or request.history_length:
            return self._longest
        return request.room if request.owner is None else min(2 * request.room, self._longest)

    def _plan_snapshots(self, sequence: TokenSequence, common: int) -> None:
        """Where later prompts are likely to part from this one, as an earlier one did at ``common``."""
        request = sequence.request
        sequence.snapshots = {PROMPT_END: len(request.prompt)}
        if request.history_length:
            sequence.snapshots[HISTORY] = request.history_length
        if self._runner.bytes_for_sequence and common - sequence.place.length >= _SHORTEST_BRANCH:
            sequence.snapshots[BRANCH] = common

    def _bytes_of(self, sequence: TokenSequence) -> int:
        """Shared pages count for each of their users."""
        tokens = pages_for(sequence.place.length) * PAGE_TOKENS
        return tokens * self._runner.bytes_for_token + _COPIES_OF_A_STATE * self._runner.bytes_for_sequence

    @staticmethod
    def _least_useful(sequences: list[TokenSequence]) -> TokenSequence:
        return next((sequence for sequence in sequences if sequence.has_ended), sequences[0])
