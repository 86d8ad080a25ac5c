"""Times prefill and decode from a stream of tokens."""

import statistics
import time
from collections.abc import Iterable, Sequence

import numpy as np

from catlass_ep._engine.engine import Engine, tokens_of
from catlass_ep._engine.params import SamplingParams


class TimedTokens:
    """Reads a stream to its end. The time until the first token is the prefill, and the rest the decode."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self.ids: list[int] = []
        self._arrivals: list[float] = []
        self._start = time.perf_counter()
        for token in tokens:
            self._arrivals.append(time.perf_counter())
            self.ids.append(token)

    def prefill_rate(self, prompt_tokens: int) -> float | None:
        return prompt_tokens / (self._arrivals[0] - self._start) if self._arrivals else None

    def decode_rate(self) -> float | None:
        arrivals = self._arrivals
        return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]) if len(arrivals) > 1 else None


def timed_answer(engine: Engine, prompt: Sequence[int], params: SamplingParams) -> TimedTokens:
    """No cache is reused, so the whole prompt is timed."""
    return TimedTokens(tokens_of(engine.follow([engine.request(prompt, params, owner=None)])))


def random_prompt(length: int, vocabulary: int, seed: int = 0) -> list[int]:
    """The lowest ids are left out, since they are often stop or padding tokens."""
    return list(np.random.default_rng(seed).integers(vocabulary // 16, vocabulary, length).tolist())


def summarize(rates: Sequence[float | None]) -> dict[str, float]:
    known = [rate for rate in rates if rate is not None]
    return {"median": statistics.median(known), "min": min(known), "max": max(known)}
