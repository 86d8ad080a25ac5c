"""The generation loop. Requests join a running batch as there is room, and leave it when they are done."""

import math
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.draft import MOST_GUESSING, Drafter, common_prefix
from catlass_ep._engine.lookup import FEW_GUESSES
from catlass_ep._engine.request import Request
from catlass_ep._engine.runners import CHUNK, PAGE_TOKENS, Runner, Span, pages_for
from catlass_ep._engine.sampling import Logits
from catlass_ep._engine.states.kind import BRANCH, GUESSES, PROMPT_END, Place

# Each new request is compared with all finished sequences that are kept.
_MOST_KEPT = 64
# While others decode, a prompt takes so many tokens in a step, which keeps their pauses short.
_SHARED_CHUNK = 128
# A shorter common start is not worth a snapshot, or a step of its own.
_SHORTEST_BRANCH = 32


class Event(NamedTuple):
    """A request has a new token, or with None, it has ended."""

    request: Request
    token: int | None


@dataclass(eq=False)
class _Sequence:
    request: Request
    place: Place
    tokens: list[int]  # the prompt and the answer so far
    is_long: bool  # as the runner saw it when the cache was computed
    guesses: list[int] = field(default_factory=list)  # for this step
    branch: int = 0  # a step ends here, for a snapshot that later requests can start from

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.place.length

    def cached_prefix(self, tokens: list[int], is_long: bool) -> int:
        """How many of another's first tokens its cache holds."""
        return min(common_prefix(self.tokens, tokens), self.place.length) if is_long == self.is_long else 0

    def span(self, most: int, gives_every_position: bool) -> Span:
        """Its next tokens. Only a span that reaches the end checks the guesses."""
        start, length = self.place.length, len(self.tokens)
        first_wanted = (self.request.first_unscored or length) - 1
        end = min(start + most, self.branch if start < self.branch else length)
        if not gives_every_position:
            end = min(end, max(start, first_wanted) + 1)
        tokens = self.tokens[start:end] + self.guesses * (end == length)
        end = start + len(tokens)
        return Span(tokens, end, self.place.pages, max(end - max(start, first_wanted), 0), max(end, length))


class Scheduler:
    """When the cache is full, the youngest sequence gives up its place and waits.

    It is computed again later, to the same bits. Each request must fit in the cache by itself, so the oldest
    always moves on. A newcomer shares what it can of another sequence that starts with the same tokens.
    Finished sequences are kept for that while they fit in ``kept_bytes``; without pages, only the last is.
    So it is with infinite ``kept_bytes``, which suits one conversation.
    """

    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        batch_size: int,
        kept_bytes: float = 0,
        drafter: Drafter | None = None,
    ) -> None:
        self._drafter = drafter
        self._runner, self._cache, self._batch_size, self._kept_bytes = runner, cache, batch_size, kept_bytes
        self._running: list[_Sequence] = []
        self._waiting: deque[Request] = deque()
        self._kept: list[_Sequence] = []  # the one that was used last is last

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Later requests are drawn only as there is room for them."""
        coming = iter(requests)
        try:
            while (yield from self.advance(coming)):
                pass
        finally:
            self._waiting.clear()
            while self._running:
                self._finish(self._running[-1])

    def advance(self, coming: Iterator[Request], is_live: bool = False) -> Generator[Event, None, bool]:
        """One step. Returns False if there was nothing to do. ``is_live`` favours those that decode."""
        yield from self._finish_done()
        self._make_room()
        self._admit(coming)
        if not self._running:
            assert not self._waiting, "a request does not fit in the cache even alone"
            return False
        yield from self._step(is_live)
        yield from self._finish_done()
        return True

    def _finish_done(self) -> Iterator[Event]:
        for sequence in [sequence for sequence in self._running if sequence.request.done]:
            self._finish(sequence)
            yield Event(sequence.request, None)

    def _finish(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        if (
            sequence.request.error
            or not sequence.place.length
            or self._bytes_of(sequence) >= self._kept_bytes
        ):
            return self._cache.free(sequence.place)
        self._cache.park(sequence.place)
        self._kept.append(sequence)
        while len(self._kept) > _MOST_KEPT or sum(map(self._bytes_of, self._kept)) > self._kept_bytes:
            self._evict()

    def _bytes_of(self, sequence: _Sequence) -> int:
        """Shared pages count for each of their users. A recurrent state has up to two snapshots."""
        tokens = pages_for(sequence.place.length) * PAGE_TOKENS
        return tokens * self._runner.bytes_for_token + 3 * self._runner.bytes_for_sequence

    def _evict(self) -> bool:
        if has_any := bool(self._kept):
            self._cache.free(self._kept.pop(0).place)
        return has_any

    def _make_room(self) -> None:
        for sequence in list(self._running):
            length, is_long = len(sequence.tokens), self._runner.is_long(len(sequence.tokens))
            if is_long != sequence.is_long:
                self._cache.roll_back(sequence.place, 0)
                sequence.is_long = is_long
            # Ctrl-C in another caller's turn may have come between a run and the use of its logits.
            self._cache.roll_back(sequence.place, (sequence.request.first_unscored or length) - 1)
            # A sequence that has gone back to a snapshot catches up first, or it might never move on.
            guesses = self._guesses(sequence) if sequence.uncached == 1 else []
            # Guesses must not change the rotary frequencies of the tokens before them.
            sequence.guesses = guesses if self._runner.is_long(length + len(guesses)) == is_long else []
            needed = length + len(sequence.guesses)
            while sequence in self._running and not self._cache.grow(sequence.place, needed):
                if not self._evict():
                    self._waiting.appendleft(self._running[-1].request)
                    self._cache.free(self._running.pop().place)

    def _guesses(self, sequence: _Sequence) -> list[int]:
        request, is_crowded = sequence.request, len(self._running) > MOST_GUESSING
        found = request.guesses() if request.params.speculate or not is_crowded else []
        # A long repeat is surer than a draft, and costs nothing.
        if self._drafter is None or is_crowded or len(found) > FEW_GUESSES:
            return found
        try:
            return self._drafter.guess(request, sequence.tokens, request.most_guesses) or found
        except InputError as error:
            request.error = error
            return []

    def _admit(self, coming: Iterator[Request]) -> None:
        while len(self._running) < self._batch_size:
            request = self._waiting.popleft() if self._waiting else next(coming, None)
            if request is None:
                return
            if (sequence := self._start(request)) is None:
                return self._waiting.appendleft(request)
            self._running.append(sequence)

    def _start(self, request: Request) -> _Sequence | None:
        tokens = request.prompt + request.tokens
        is_long = self._runner.is_long(len(tokens))
        # The others are needed for their logits.
        reusable = tokens[: (request.first_unscored or len(tokens)) - 1]
        common = {other: other.cached_prefix(reusable, is_long) for other in self._running + self._kept}
        place: Place | None
        if self._kept and (not self._runner.is_paged or self._kept_bytes == math.inf):
            place = self._take_over(self._kept[-1], common[self._kept[-1]], len(tokens))
        else:
            place = self._share(request, len(tokens), common)
        if place is None:
            return None
        request.reused = min(place.length, len(request.prompt))
        branch = len(reusable) if request.first_unscored else max(common.values(), default=0)
        is_worthwhile = (
            self._kept_bytes and self._runner.bytes_for_sequence and branch - place.length >= _SHORTEST_BRANCH
        )
        return _Sequence(request, place, tokens, is_long, branch=branch if is_worthwhile else 0)

    def _share(self, request: Request, length: int, common: dict[_Sequence, int]) -> Place | None:
        """A new place, with as much as possible of another's start."""

        def gain(other: _Sequence) -> int:
            return self._cache.shareable(other.place, common[other])

        if (source := max(common, key=gain, default=None)) in self._kept and source and gain(source):
            self._kept.append(self._kept.pop(self._kept.index(source)))
        stays = self._kept_bytes and not self._runner.is_paged
        while not (
            place := self._cache.allocate(self._runner.folder.context if stays else request.room, length)
        ):
            if source and self._kept == [source] and not self._running:
                return self._take_over(source, common[source], length)
            if not self._evict():
                return None
        if source and source in self._running + self._kept:
            self._cache.share(source.place, place, common[source])
        return place

    def _take_over(self, kept: _Sequence, common: int, length: int) -> Place:
        """For a cache that holds nothing else, so that there is room."""
        self._kept.remove(kept)
        self._cache.roll_back(kept.place, common)
        self._cache.grow(kept.place, length)
        return kept.place

    def _step(self, is_live: bool) -> Iterator[Event]:
        """One run of the graph. Each sequence that decodes takes part; prompts share the rest of a chunk."""
        active = [sequence for sequence in self._running if not sequence.request.done]
        decoding = sum(bool(sequence.request.tokens) and sequence.uncached == 1 for sequence in active)
        room, spans = decoding + _SHARED_CHUNK if is_live and decoding else CHUNK, {}
        for sequence in sorted(active, key=lambda sequence: sequence.uncached > 1):
            if room > 0 or sequence.uncached == 1:
                most = self._runner.chunk(sequence.place.length, max(room, 1))
                spans[sequence] = sequence.span(most, self._runner.gives_every_position)
                room -= len(spans[sequence].tokens)
                self._snapshot(sequence)
        if not spans:
            return
        start, before = time.perf_counter(), sum(len(sequence.tokens) for sequence in spans)
        rows = self._cache.run({sequence.place: span for sequence, span in spans.items()})
        seconds, logits = time.perf_counter() - start, iter(rows)
        for sequence, span in spans.items():
            yield from self._accept(
                sequence, sequence.request.score([next(logits) for _ in range(span.wanted)])
            )
        if self._drafter and decoding == len(spans) <= MOST_GUESSING:
            new = sum(len(sequence.tokens) for sequence in spans) - before
            self._drafter.odds.time_step(len(rows), new, seconds)

    def _snapshot(self, sequence: _Sequence) -> None:
        """Guesses may be wrong, and the next prompt of a conversation may change the answer."""
        if sequence.guesses:
            self._cache.snapshot(sequence.place, GUESSES)
        if self._kept_bytes and len(sequence.request.tokens) == 1:
            self._cache.snapshot(sequence.place, PROMPT_END)
        if sequence.branch and sequence.branch == sequence.place.length:
            self._cache.snapshot(sequence.place, BRANCH)

    def _accept(self, sequence: _Sequence, rows: list[Logits]) -> Iterator[Event]:
        """The logits after a guess count only if the guess is the token that was picked."""
        valid = certain = sequence.place.length - max(len(rows) - 1, 0)
        try:
            for logits, guess in zip(rows, [*sequence.guesses, None], strict=False):
                if (token := sequence.request.advance(logits)) is None:
                    return
                sequence.tokens.append(token)
                yield Event(sequence.request, token)
                if token != guess or sequence.request.done:
                    return
                valid += 1
        finally:
            self._cache.roll_back(sequence.place, valid)
            if self._drafter and len(rows) > 1 and not sequence.request.done:
                self._drafter.learn(sequence.request, valid - certain)
