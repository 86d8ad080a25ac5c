"""Times prefill and decode from a stream of tokens."""

import statistics
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np


class TimedTokens:
    """Passes tokens through. The wait for the first is the prefill, and the waits for the rest the decode."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens = tokens
        self.ids: list[int] = []
        self._waits: list[float] = []

    def __iter__(self) -> Iterator[int]:
        start = time.perf_counter()
        for token in self._tokens:
            self._waits.append(time.perf_counter() - start)
            self.ids.append(token)
            yield token
            start = time.perf_counter()

    def drained(self) -> "TimedTokens":
        for _ in self:
            pass
        return self

    def prefill_rate(self, prompt_tokens: int) -> float | None:
        return prompt_tokens / self._waits[0] if self._waits else None

    def decode_rate(self) -> float | None:
        return (len(self._waits) - 1) / sum(self._waits[1:]) if len(self._waits) > 1 else None


def random_prompt(length: int, vocabulary: int) -> list[int]:
    """Seeded. The lowest ids are left out, since they are often stop or padding tokens."""
    return list(np.random.default_rng(0).integers(vocabulary // 16, vocabulary, length).tolist())


def summarize(rates: Sequence[float | None]) -> dict[str, float]:
    known = [rate for rate in rates if rate is not None]
    return {"median": statistics.median(known), "min": min(known), "max": max(known)}
