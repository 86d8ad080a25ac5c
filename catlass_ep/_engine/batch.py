"""Shares the batch and the pool of pages fairly among calls."""

import heapq
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.call import Call
from catlass_ep._engine.prefixes import PrefixCache
from catlass_ep._engine.runners import CHUNK, pages_for
from catlass_ep._engine.sequence import TokenSequence

# Even with a batch of one, this many calls take turns.
_MIN_RUNNING = 4
# A sequence that waits for pages lets this many smaller ones go first. After that, all wait for it.
_MAX_OVERTAKES = 32
_LAST_STEP = operator.attrgetter("last_step")


@dataclass(eq=False)
class _CallQueue:
    """One call's sequences, oldest first. A running sequence has a cache, and gets turns in steps."""

    call: Call
    last_step: float  # the last in which one of the sequences took part
    waiting: deque[TokenSequence] = field(default_factory=deque)
    running: list[TokenSequence] = field(default_factory=list)

    @property
    def pages(self) -> int:
        return sum(len(sequence.cache.pages) for sequence in self.running)

    def ready(self) -> list[TokenSequence]:
        return [sequence for sequence in self.running if not sequence.request.awaited_images]


class Batch:
    """Chooses the sequences of each step: up to ``size``, one from each call in turn.

    Twice as many may be running, so a newcomer need not wait for others to end. At that limit, or when pages
    run out, the call that holds the most has its youngest sequence preempted. That sequence goes on later,
    and computes what it has lost again, to the same bits.
    """

    def __init__(self, manager: CacheManager, prefixes: PrefixCache, size: int) -> None:
        self._manager = manager
        self._prefixes = prefixes
        self._size = size
        self._max_running = max(2 * size, _MIN_RUNNING)
        self._queues: dict[Call, _CallQueue] = {}  # in the order of their arrival
        self._steps = 0
        self._start_numbers = itertools.count(1)

    @property
    def calls(self) -> list[Call]:
        return list(self._queues)

    @property
    def running(self) -> list[TokenSequence]:
        return [sequence for queue in self._queues.values() for sequence in queue.running]

    def count_paused(self) -> int:
        count = 0
        for call in self._queues:
            if call.is_paused:
                count += 1
        return count

    def sequences_of(self, call: Call) -> list[TokenSequence]:
        queue = self._queues.get(call)
        return [*queue.running, *queue.waiting] if queue else []

    def is_running(self, sequence: TokenSequence) -> bool:
        return sequence in self._queues[sequence.call].running

    def add(self, sequence: TokenSequence) -> None:
        if sequence.call not in self._queues:
            # A new call's turn comes before those that have just had theirs, but after those that wait.
            self._queues[sequence.call] = _CallQueue(sequence.call, self._steps - 0.5)
        self._queues[sequence.call].waiting.append(sequence)

    def remove(self, sequence: TokenSequence) -> None:
        """Takes an ended sequence out, and hands its cache to the prefix cache."""
        queue = self._queues[sequence.call]
        (queue.running if sequence in queue.running else queue.waiting).remove(sequence)
        if not queue.running and not queue.waiting:
            del self._queues[sequence.call]
        sequence.has_ended = True
        self._prefixes.keep(sequence)

    def next_step(self) -> list[TokenSequence]:
        """The sequences whose turn it is."""
        ready = {queue: queue.ready() for queue in self._queues.values() if not queue.call.is_paused}
        queues = sorted(filter(ready.get, ready), key=_LAST_STEP)[: self._size]
        if queues:
            self._steps += 1
        for queue in queues:
            queue.last_step = self._steps
        if len(queues) == 1:
            return ready[queues[0]][: self._size]
        in_turn = itertools.chain(*itertools.zip_longest(*(ready[queue] for queue in queues)))
        return list(itertools.islice(filter(None, in_turn), self._size))

    def grow(self, sequence: TokenSequence, length: int) -> None:
        """Finds pages for a running sequence, unless it is itself the one that must be preempted."""
        while not self._reserve(sequence, length):
            victim = max(self._running_queues(), key=self._preemption_order)
            if self._preempt(victim) is sequence:
                return

    def admit(self) -> Iterator[TokenSequence]:
        """Starts waiting sequences, first of the calls that run fewest. Yields those that failed to start."""
        queues = [queue for queue in self._queues.values() if not queue.call.is_paused]
        turns = [(len(queue.running), order, queue) for order, queue in enumerate(queues) if queue.waiting]
        heapq.heapify(turns)
        blocked: list[TokenSequence] = []  # for lack of pages, each shorter than the one before
        while turns:
            _, order, queue = heapq.heappop(turns)
            sequence = queue.waiting[0]
            is_behind = blocked and (queue.running or len(sequence.tokens) >= len(blocked[-1].tokens))
            if is_behind or not self._may_start_more(queue, queues):
                continue
            if not self._make_room_to_run(queue):
                return
            try:
                has_started = self._start(queue)
            except InputError as error:
                sequence.request.error = error
                yield sequence
            else:
                if not has_started:
                    if sequence.times_overtaken >= _MAX_OVERTAKES:
                        return
                    blocked.append(sequence)
                    continue
                for overtaken in blocked:
                    overtaken.times_overtaken += 1
            if queue.waiting:
                heapq.heappush(turns, (len(queue.running), order, queue))

    def _may_start_more(self, queue: _CallQueue, queues: list[_CallQueue]) -> bool:
        # With a chunk of prompts under way, the next one may as well wait, and can then reuse more.
        if sum(sequence.uncached - 1 for sequence in queue.running) >= CHUNK:
            return False
        has_free_rows = sum(len(other.running) for other in queues) < self._size
        return has_free_rows or len(queue.running) < math.ceil(self._size / len(queues))

    def _make_room_to_run(self, queue: _CallQueue) -> bool:
        if len(self.running) < self._max_running:
            return True
        largest = max(self._running_queues(), key=lambda other: (other.call.is_paused, len(other.running)))
        can_give = largest.call.is_paused or len(largest.running) > len(queue.running) + 1
        if can_give:
            self._preempt(largest)
        return can_give

    def _start(self, queue: _CallQueue) -> bool:
        """Starts the call's next sequence, if there is memory for it. Raises if there never will be."""
        sequence = queue.waiting[0]
        if not self._assign_cache(sequence):
            return False
        # A spare page for each sequence that may still grow keeps this one from being preempted at once.
        growing = [
            other for other in self.running if len(other.cache.pages) < pages_for(other.request.cache_length)
        ]
        is_newcomer = not sequence.start_number and not queue.running
        spare = 0 if is_newcomer else sum(not other.call.is_paused for other in growing)
        while not self._reserve(sequence, len(sequence.tokens), spare):
            if not self.running:
                raise InputError(f"the pool has no room for {len(sequence.tokens)} tokens; raise pool_tokens")
            victim = max(self._running_queues(), key=self._preemption_order)
            if not self._must_give_way(victim, queue):
                self._prefixes.keep(sequence)
                return False
            self._preempt(victim)
        if not sequence.start_number:
            sequence.start_number = next(self._start_numbers)
            sequence.request.reused = sequence.cache.length
        sequence.times_started += 1
        queue.running.append(queue.waiting.popleft())
        return True

    def _assign_cache(self, sequence: TokenSequence) -> bool:
        """Without pages, a cache takes all its memory now. If the system refuses, others give theirs up."""
        while True:
            try:
                self._prefixes.assign_cache(sequence, self.running)
                return True
            except InputError:
                if self._prefixes.shrink():
                    continue
                if paused := [queue for queue in self._running_queues() if queue.call.is_paused]:
                    self._preempt(paused[0])
                elif self.running:
                    return False
                else:
                    raise

    def _must_give_way(self, holder: _CallQueue, asker: _CallQueue) -> bool:
        """A sequence preempts others only for its first start, so two cannot preempt each other for ever."""
        sequence = asker.waiting[0]
        if holder.call.is_paused:
            return True
        if sequence.start_number or holder.running[-1].times_overtaken >= _MAX_OVERTAKES:
            return False
        return holder.pages >= 2 * (asker.pages + pages_for(len(sequence.tokens)))

    def _reserve(self, sequence: TokenSequence, length: int, spare: int = 0) -> bool:
        while not self._manager.grow(sequence.cache, length, spare):
            if not self._prefixes.shrink():
                return False
        return True

    def _running_queues(self) -> list[_CallQueue]:
        return [queue for queue in self._queues.values() if queue.running]

    @staticmethod
    def _preemption_order(queue: _CallQueue) -> tuple[bool, bool, int, int]:
        """A sort key: the call with the largest gives its pages up first."""
        youngest = queue.running[-1]
        may_wait = youngest.times_overtaken < _MAX_OVERTAKES
        return queue.call.is_paused, may_wait, queue.pages, youngest.start_number

    def _preempt(self, queue: _CallQueue) -> TokenSequence:
        sequence = queue.running.pop()
        queue.waiting.appendleft(sequence)
        self._prefixes.keep(sequence)
        return sequence
