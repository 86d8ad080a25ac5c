"""Times prefill and decode from a stream of tokens."""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from catlass_ep._engine.engine import Engine, tokens_of
from catlass_ep._engine.params import SamplingParams


class TimedTokens:
    """Passes tokens through. The time until the first is the prefill, and the rest the decode."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = tokens
        self.ids: list[int] = []
        self._start = 0.0
        self._arrivals: list[float] = []

    def __iter__(self) -> Iterator[int]:
        self._start = time.perf_counter()
        for token in self._tokens:
            self._arrivals.append(time.perf_counter())
            self.ids.append(token)
            yield token

    def drained(self) -> "TimedTokens":
        for _ in self:
            pass
        return self

    def prefill_rate(self, prompt_tokens: int) -> float | None:
        return prompt_tokens / (self._arrivals[0] - self._start) if self._arrivals else None

    def decode_rate(self) -> float | None:
        arrivals = self._arrivals
        return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]) if len(arrivals) > 1 else None


def timed_answer(engine: Engine, prompt: Sequence[int], params: SamplingParams) -> TimedTokens:
    """It reuses no cache, so the whole prompt is timed."""
    return TimedTokens(tokens_of(engine.follow([engine.request(prompt, params, owner=None)]))).drained()


def random_prompt(length: int, vocabulary: int) -> list[int]:
    """Seeded. The lowest ids are left out, since they are often stop or padding tokens."""
    return list(np.random.default_rng(0).integers(vocabulary // 16, vocabulary, length).tolist())


def summarize(rates: Sequence[float | None]) -> dict[str, float]:
    known = [rate for rate in rates if rate is not None]
    return {"median": statistics.median(known), "min": min(known), "max": max(known)}
