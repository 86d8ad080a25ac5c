"""Shares the batch and the pool of pages fairly among calls."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.call import Call
from catlass_ep._engine.prefixes import PrefixCache
from catlass_ep._engine.runners import CHUNK, pages_for
from catlass_ep._engine.sequence import TokenSequence

# Even with a batch of one, so many calls take turns.
_FEWEST_PLACES = 4
# A sequence that waits for pages lets so many smaller ones go first. After that it keeps its turn.
_MOST_OVERTAKES = 32


@dataclass(eq=False)
class _Share:
    """One call's sequences, oldest first. Those that run have a place in the cache."""

    call: Call
    last_step: float  # in which one of them took part
    waiting: deque[TokenSequence] = field(default_factory=deque)
    running: list[TokenSequence] = field(default_factory=list)

    @property
    def pages(self) -> int:
        return sum(len(sequence.place.pages) for sequence in self.running)


class Batch:
    """A step takes up to ``size`` sequences, one from each call in turn.

    Twice as many may have a place, so a newcomer need not wait for others to end. When places or pages run
    out, the call that holds the most suspends its youngest sequence. That goes on later, and computes what it
    has lost again, to the same bits.
    """

    def __init__(self, cache: Cache, prefixes: PrefixCache, size: int) -> None:
        self._cache = cache
        self._prefixes = prefixes
        self._size = size
        self._most_places = max(2 * size, _FEWEST_PLACES)
        self._shares: dict[Call, _Share] = {}  # in the order of their arrival
        self._steps = 0
        self._start_numbers = itertools.count(1)

    @property
    def calls(self) -> list[Call]:
        return list(self._shares)

    @property
    def running(self) -> list[TokenSequence]:
        return [sequence for share in self._shares.values() for sequence in share.running]

    def sequences_of(self, call: Call) -> list[TokenSequence]:
        share = self._shares.get(call)
        return [*share.running, *share.waiting] if share else []

    def is_running(self, sequence: TokenSequence) -> bool:
        return sequence in self._shares[sequence.call].running

    def add(self, sequence: TokenSequence) -> None:
        if sequence.call not in self._shares:
            # A new call's turn comes before those that have just had theirs, but after those that wait.
            self._shares[sequence.call] = _Share(sequence.call, self._steps - 0.5)
        self._shares[sequence.call].waiting.append(sequence)

    def remove(self, sequence: TokenSequence) -> None:
        """The sequence has ended."""
        share = self._shares[sequence.call]
        (share.running if sequence in share.running else share.waiting).remove(sequence)
        if not share.running and not share.waiting:
            del self._shares[sequence.call]
        sequence.has_ended = True
        self._prefixes.keep(sequence)

    def next_step(self) -> list[TokenSequence]:
        """The sequences whose turn it is."""
        shares = [share for share in self._shares.values() if share.running and not share.call.is_paused]
        shares.sort(key=lambda share: share.last_step)
        del shares[self._size :]
        self._steps += bool(shares)
        for share in shares:
            share.last_step = self._steps
        in_turn = itertools.chain(*itertools.zip_longest(*(share.running for share in shares)))
        return list(itertools.islice(filter(None, in_turn), self._size))

    def grow(self, sequence: TokenSequence, length: int) -> None:
        """Finds pages for a running sequence, unless it is itself the one that must be suspended."""
        while not self._reserve(sequence, length):
            richest = max(self._holders(), key=self._excess)
            if self._suspend(richest) is sequence:
                return

    def admit(self) -> Iterator[TokenSequence]:
        """Starts waiting sequences, first of the calls that run fewest. Yields those that failed to start."""
        shares = [share for share in self._shares.values() if not share.call.is_paused]
        turns = [(len(share.running), order, share) for order, share in enumerate(shares) if share.waiting]
        heapq.heapify(turns)
        blocked: list[TokenSequence] = []  # for lack of pages, each shorter than the one before
        while turns:
            _, order, share = heapq.heappop(turns)
            sequence = share.waiting[0]
            is_behind = blocked and (share.running or len(sequence.tokens) >= len(blocked[-1].tokens))
            if is_behind or not self._deserves_more(share, shares):
                continue
            if not self._free_a_place(share):
                return
            try:
                has_started = self._start(share)
            except InputError as error:
                sequence.request.error = error
                yield sequence
            else:
                if not has_started:
                    if sequence.times_overtaken >= _MOST_OVERTAKES:
                        return
                    blocked.append(sequence)
                    continue
                for overtaken in blocked:
                    overtaken.times_overtaken += 1
            if share.waiting:
                heapq.heappush(turns, (len(share.running), order, share))

    def _deserves_more(self, share: _Share, shares: list[_Share]) -> bool:
        # A prompt that starts later can reuse more of those before it.
        if sum(sequence.uncached - 1 for sequence in share.running) >= CHUNK:
            return False
        has_free_rows = sum(len(other.running) for other in shares) < self._size
        return has_free_rows or len(share.running) < math.ceil(self._size / len(shares))

    def _free_a_place(self, share: _Share) -> bool:
        if len(self.running) < self._most_places:
            return True
        largest = max(self._holders(), key=lambda other: (other.call.is_paused, len(other.running)))
        if can_give := largest.call.is_paused or len(largest.running) > len(share.running) + 1:
            self._suspend(largest)
        return can_give

    def _start(self, share: _Share) -> bool:
        """Starts the call's next sequence, if there is memory for it. Raises if there never will be."""
        sequence = share.waiting[0]
        if not self._find_place(sequence):
            return False
        # A spare page for each sequence that may still grow keeps this one from being suspended at once.
        growing = [other for other in self.running if len(other.place.pages) < pages_for(other.request.room)]
        is_newcomer = not sequence.start_number and not share.running
        spare = 0 if is_newcomer else sum(not other.call.is_paused for other in growing)
        while not self._reserve(sequence, len(sequence.tokens), spare):
            if not self.running:
                raise InputError(f"the pool has no room for {len(sequence.tokens)} tokens; raise pool_tokens")
            richest = max(self._holders(), key=self._excess)
            if not self._must_give_way(richest, share):
                self._prefixes.keep(sequence)
                return False
            self._suspend(richest)
        if not sequence.start_number:
            sequence.start_number = next(self._start_numbers)
            sequence.request.reused = sequence.place.length
        share.running.append(share.waiting.popleft())
        return True

    def _find_place(self, sequence: TokenSequence) -> bool:
        """A cache without pages is mapped here, which a limit on memory may refuse."""
        while True:
            try:
                self._prefixes.place(sequence, self.running)
                return True
            except InputError:
                if self._prefixes.shrink():
                    continue
                if paused := [share for share in self._holders() if share.call.is_paused]:
                    self._suspend(paused[0])
                elif self.running:
                    return False
                else:
                    raise

    def _must_give_way(self, holder: _Share, asker: _Share) -> bool:
        """A sequence pushes others out only for its first start, so no two can push each other for ever."""
        sequence = asker.waiting[0]
        if holder.call.is_paused:
            return True
        if sequence.start_number or holder.running[-1].times_overtaken >= _MOST_OVERTAKES:
            return False
        return holder.pages >= 2 * (asker.pages + pages_for(len(sequence.tokens)))

    def _reserve(self, sequence: TokenSequence, length: int, spare: int = 0) -> bool:
        while not self._cache.grow(sequence.place, length, spare):
            if not self._prefixes.shrink():
                return False
        return True

    def _holders(self) -> list[_Share]:
        return [share for share in self._shares.values() if share.running]

    @staticmethod
    def _excess(share: _Share) -> tuple[bool, bool, int, int]:
        """The call for which this is largest gives pages up first."""
        youngest = share.running[-1]
        may_wait = youngest.times_overtaken < _MOST_OVERTAKES
        return share.call.is_paused, may_wait, share.pages, youngest.start_number

    def _suspend(self, share: _Share) -> TokenSequence:
        sequence = share.running.pop()
        share.waiting.appendleft(sequence)
        self._prefixes.keep(sequence)
        return sequence
