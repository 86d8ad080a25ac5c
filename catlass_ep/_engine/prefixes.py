"""Prefix caching: keeps the caches of sequences that do not run, and starts new ones from the best match."""

from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.runners import PAGE_TOKENS, Runner, pages_for
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import BRANCH, HISTORY, IMAGE_END, PROMPT_END, SequenceCache

# Each new request is compared with all that are kept.
_MAX_KEPT = 64
# A shorter common prefix is not worth a snapshot, or a step of its own.
_SHORTEST_BRANCH = 32
# A recurrent state is usually kept with up to three snapshots.
_COPIES_OF_A_STATE = 4


class PrefixCache:
    """Keeps the caches of ended sequences for reuse, and those of preempted ones until they resume.

    The ended ones take up to ``max_bytes``. The last of them stays whatever its size, so that a long
    conversation can go on. Without pages, only one sequence is kept.
    """

    def __init__(self, runner: Runner, manager: CacheManager, max_bytes: float, max_length: int) -> None:
        self._runner = runner
        self._manager = manager
        self._max_bytes = max_bytes
        self._max_length = max_length
        self._kept: list[TokenSequence] = []  # the least recently used comes first

    def keep(self, sequence: TokenSequence) -> None:
        request = sequence.request
        is_reusable = request.owner is not None and request.error is None and self._max_bytes
        if not sequence.cache.length or (sequence.has_ended and not is_reusable):
            return self.drop(sequence)
        if sequence not in self._kept:
            self._manager.park(sequence.cache)
            self._kept.append(sequence)
        if len(self._kept) > (_MAX_KEPT if self._runner.is_paged else 1):
            self.drop(self._least_useful(self._kept[:-1]))
        ended = [kept for kept in self._kept if kept.has_ended]
        total = sum(map(self._bytes_of, ended))
        while len(ended) > 1 and total > self._max_bytes:
            total -= self._bytes_of(ended[0])
            self.drop(ended.pop(0))

    def drop(self, sequence: TokenSequence) -> None:
        """Frees a sequence's cache, whether the sequence is kept or not."""
        if sequence in self._kept:
            self._kept.remove(sequence)
        self._manager.free(sequence.cache)
        sequence.cache = SequenceCache(0)

    def shrink(self) -> bool:
        """Gives up the last page of one kept sequence. Returns False if none is kept."""
        if not self._kept:
            return False
        sequence = self._least_useful(self._kept)
        self._manager.roll_back(sequence.cache, max(len(sequence.cache.pages) - 1, 0) * PAGE_TOKENS)
        if not sequence.cache.length:
            self.drop(sequence)
        return True

    def assign_cache(self, sequence: TokenSequence, running: list[TokenSequence]) -> None:
        """Gives a sequence a cache that holds as many of its tokens as can be had without computing them."""
        if sequence in self._kept:
            return self._kept.remove(sequence)
        sequence.has_long_rope = self._runner.has_long_rope(len(sequence.tokens))
        lengths = {
            other: min(other.reusable_by(sequence), other.cache.length, sequence.first_output_row)
            for other in running + self._kept
        }
        matches = {other: length for other, length in lengths.items() if length}
        sequence.cache = self._best_cache(sequence, matches)
        if self._manager.needs_snapshots and sequence.request.owner is not None:
            self._plan_snapshots(sequence, max(matches.values(), default=0))

    def _best_cache(self, sequence: TokenSequence, matches: dict[TokenSequence, int]) -> SequenceCache:
        """Shares another's pages, or takes an ended sequence's cache over if that gives more tokens."""
        manager = self._manager
        shared = {other: manager.shareable(other.cache, length) for other, length in matches.items()}
        taken = {
            other: manager.reachable(other.cache, length)
            for other, length in matches.items()
            if other.has_ended and other.cache.capacity >= sequence.request.cache_length
        }
        most_shared = max(shared.values(), default=0)
        if max(taken.values(), default=0) > most_shared:
            source = max(taken, key=taken.__getitem__)
            self._kept.remove(source)
            manager.roll_back(source.cache, taken[source])
            return source.cache
        cache = manager.allocate(self._capacity_for(sequence))
        if most_shared:
            source = max(shared, key=shared.__getitem__)
            manager.share(source.cache, cache, most_shared)
            if source in self._kept:
                self._kept.remove(source)
                self._kept.append(source)
        return cache

    def _capacity_for(self, sequence: TokenSequence) -> int:
        """A cache without pages cannot grow later, and some kernels take longer the more room it has."""
        request = sequence.request
        if self._runner.is_paged or request.history_length:
            return self._max_length
        return (
            request.cache_length if request.owner is None else min(2 * request.cache_length, self._max_length)
        )

    def _plan_snapshots(self, sequence: TokenSequence, common: int) -> None:
        """Plans snapshots where later prompts may diverge from this one. An earlier one did at ``common``."""
        request = sequence.request
        sequence.snapshots = {PROMPT_END: len(request.prompt)}
        if request.history_length:
            sequence.snapshots[HISTORY] = request.history_length
        if request.inputs.images:
            sequence.snapshots[IMAGE_END] = request.inputs.images[-1].end
        if self._runner.bytes_per_sequence and common - sequence.cache.length >= _SHORTEST_BRANCH:
            sequence.snapshots[BRANCH] = common

    def _bytes_of(self, sequence: TokenSequence) -> int:
        """The memory of a sequence's cache. A shared page counts for each of its users."""
        tokens = pages_for(sequence.cache.length) * PAGE_TOKENS
        return tokens * self._runner.bytes_per_token + _COPIES_OF_A_STATE * self._runner.bytes_per_sequence

    @staticmethod
    def _least_useful(sequences: list[TokenSequence]) -> TokenSequence:
        return next((sequence for sequence in sequences if sequence.has_ended), sequences[0])
