"""The generation loop. Requests join a running batch as there is room, and leave it when they are done."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from catlass_ep._engine.cache import Cache
from catlass_ep._engine.request import Request
from catlass_ep._engine.runners import CHUNK, Runner, Span
from catlass_ep._engine.sampling import Logits
from catlass_ep._engine.states.kind import Place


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

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.place.length

    def cached_prefix(self, tokens: list[int], is_long: bool) -> int:
        """How many of another's first tokens its cache holds. Not the last, whose logits are needed."""
        most = min(self.place.length, len(tokens) - 1) if is_long == self.is_long else 0
        return next((i for i in range(most) if self.tokens[i] != tokens[i]), most)

    def span(self, most: int) -> Span:
        """Its next tokens. Only a span that reaches the end gets logits, and checks the guesses."""
        start, length = self.place.length, len(self.tokens)
        if start + most < length:
            return Span(self.tokens[start : start + most], start + most, self.place.pages, 0, length)
        end = length + len(self.guesses)
        return Span(self.tokens[start:] + self.guesses, end, self.place.pages, 1 + len(self.guesses), end)


class Scheduler:
    """When the cache is full, the youngest sequence gives up its place and waits.

    It is computed again later, to the same bits. Each request must fit in the cache by itself, so the oldest
    always moves on. A newcomer shares what it can of a running sequence that starts with the same tokens.

    With ``keeps_last``, a finished sequence stays, and the next request reuses their common prefix. That
    suits one conversation, with a ``batch_size`` of 1.
    """

    def __init__(self, runner: Runner, cache: Cache, batch_size: int, keeps_last: bool = False) -> None:
        self._runner, self._cache, self._batch_size, self._keeps_last = runner, cache, batch_size, keeps_last
        self._running: list[_Sequence] = []
        self._waiting: deque[Request] = deque()
        self._last: _Sequence | None = None

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Later requests are drawn only as there is room for them."""
        coming = iter(requests)
        try:
            while True:
                self._make_room()
                self._admit(coming)
                if not self._running:
                    assert not self._waiting, "a request does not fit in the cache even alone"
                    return
                yield from self._step()
                for sequence in [sequence for sequence in self._running if sequence.request.done]:
                    self._release(sequence)
                    yield Event(sequence.request, None)
        finally:
            self._waiting.clear()
            while self._running:
                self._release(self._running[-1])

    def _release(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        if self._keeps_last:
            self._last = sequence
        else:
            self._cache.free(sequence.place)

    def _make_room(self) -> None:
        for sequence in list(self._running):
            length, is_long = len(sequence.tokens), self._runner.is_long(len(sequence.tokens))
            if is_long != sequence.is_long:
                self._cache.roll_back(sequence.place, 0)
                sequence.is_long = is_long
            # A sequence that has gone back to a snapshot catches up first, or it might never move on.
            guesses = sequence.request.guesses() if sequence.uncached == 1 else []
            # Guesses must not change the rotary frequencies of the tokens before them.
            sequence.guesses = guesses if self._runner.is_long(length + len(guesses)) == is_long else []
            needed = length + len(sequence.guesses)
            while sequence in self._running and not self._cache.grow(sequence.place, needed):
                self._waiting.appendleft(self._running[-1].request)
                self._release(self._running[-1])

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
        if last := self._last:
            place = last.place
            self._cache.roll_back(place, last.cached_prefix(tokens, is_long))
            self._cache.grow(place, len(tokens))
        else:
            room = self._runner.folder.context if self._keeps_last else request.room
            if (allocated := self._cache.allocate(room, len(tokens))) is None:
                return None
            place = allocated
            if prefixes := {other.place: other.cached_prefix(tokens, is_long) for other in self._running}:
                source = max(prefixes, key=prefixes.__getitem__)
                self._cache.share(source, place, prefixes[source])
        request.reused = min(place.length, len(request.prompt))
        return _Sequence(request, place, tokens, is_long)

    def _step(self) -> Iterator[Event]:
        """One run of the graph. Each sequence that decodes takes part; prompts share the rest of a chunk."""
        active = [sequence for sequence in self._running if not sequence.request.done]
        room, spans = CHUNK, {}
        for sequence in sorted(active, key=lambda sequence: sequence.uncached > 1):
            if room > 0 or sequence.uncached == 1:
                spans[sequence] = sequence.span(self._runner.chunk(sequence.place.length, max(room, 1)))
                room -= len(spans[sequence].tokens)
                # Guesses may be wrong, and the next prompt of a conversation may change the answer.
                if sequence.guesses:
                    self._cache.snapshot(sequence.place, ends_prompt=False)
                if self._keeps_last and len(sequence.request.tokens) == 1:
                    self._cache.snapshot(sequence.place, ends_prompt=True)
        if not spans:
            return
        logits = iter(self._cache.run({sequence.place: span for sequence, span in spans.items()}))
        for sequence, span in spans.items():
            yield from self._accept(sequence, [next(logits) for _ in range(span.wanted)])

    def _accept(self, sequence: _Sequence, rows: list[Logits]) -> Iterator[Event]:
        """The logits after a guess count only if the guess is the token that was picked."""
        valid = sequence.place.length - max(len(rows) - 1, 0)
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
