"""Continuous batching: requests join and leave a running batch, on a pool of pages."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from catlass_ep._decoder import CHUNK, Decoder
from catlass_ep._pool import Pool, Span, pages_for
from catlass_ep._request import Request


@dataclass(eq=False)
class _Sequence:
    request: Request
    pages: list[int] = field(default_factory=list)
    cached: int = 0

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.request.tokens)

    def span(self, most: int) -> Span:
        prompt, end = self.request.prompt, min(self.length, self.cached + most)
        generated = self.request.tokens[max(self.cached - len(prompt), 0) : max(end - len(prompt), 0)]
        return Span(
            prompt[self.cached : end] + generated, end, self.pages, int(end == self.length), self.length
        )


class Scheduler:
    """Pages are taken as sequences grow. When they run out, the youngest gives its own back and waits.

    It is computed again later, to the same bits. Each request must fit in the pool by itself, so the oldest
    always moves on.
    """

    def __init__(self, decoder: Decoder, pages: int, batch_size: int) -> None:
        self._decoder, self._batch_size = decoder, batch_size
        self._pool = Pool(decoder, pages)
        # The page freed last is used first, so untouched ones never take memory.
        self._free = list(range(pages))[::-1]
        self._running: list[_Sequence] = []
        self._waiting: deque[_Sequence] = deque()

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request when it is done. Later ones are drawn only as there is room."""
        coming = iter(requests)
        while True:
            self._grow()
            self._admit(coming)
            if not self._running:
                return
            self._step()
            for sequence in [sequence for sequence in self._running if sequence.request.done]:
                self._release(sequence)
                yield sequence.request

    def _release(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        self._free += reversed(sequence.pages)
        sequence.pages, sequence.cached = [], 0

    def _grow(self) -> None:
        for sequence in list(self._running):
            while sequence in self._running and len(sequence.pages) < pages_for(sequence.length):
                if self._free:
                    sequence.pages.append(self._free.pop())
                else:
                    self._waiting.appendleft(self._running[-1])
                    self._release(self._running[-1])

    def _admit(self, coming: Iterator[Request]) -> None:
        while len(self._running) < self._batch_size:
            if not self._waiting:
                if (request := next(coming, None)) is None:
                    return
                self._waiting.append(_Sequence(request))
            needed = pages_for(self._waiting[0].length)
            # A spare page for each that may still grow keeps a newcomer from being sent back at once.
            spare = sum(len(other.pages) < pages_for(other.request.room) for other in self._running)
            if self._running and needed + spare > len(self._free):
                return
            self._running.append(self._waiting.popleft())
            self._running[-1].pages = [self._free.pop() for _ in range(needed)]

    def _step(self) -> None:
        """Every sequence that is generating gets its token. Prompts share what is left of a chunk."""
        active = [sequence for sequence in self._running if not sequence.request.done]
        room, spans = CHUNK, {}
        for sequence in sorted(active, key=lambda sequence: sequence.length - sequence.cached > 1):
            if room > 0 or sequence.length - sequence.cached == 1:
                spans[sequence] = sequence.span(max(room, 1))
                room -= len(spans[sequence].tokens)
        if not spans:
            return
        logits = iter(self._pool.run(list(spans.values())))
        for sequence, span in spans.items():
            sequence.cached = span.end
            if span.wanted:
                sequence.request.advance(next(logits))
                if self._decoder.is_long(sequence.length) != self._decoder.is_long(span.end):
                    sequence.cached = 0
