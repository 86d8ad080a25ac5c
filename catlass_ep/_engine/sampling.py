"""Picks the next token."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import numpy.typing as npt

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams

Logits = npt.NDArray[np.float32]

_BLOCK = 256


class Logprob(NamedTuple):
    """A token's log-probability as the model gives it, before penalties, temperature and any grammar."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, in falling order


def logprob_of(token: int, logits: Logits, alternatives: int) -> Logprob:
    shifted = logits - largest_logits(logits)
    # The floor keeps out subnormal numbers, which are slow.
    shifted -= math.log(np.exp(np.maximum(shifted, -60)).sum(dtype=np.float64))
    count = min(alternatives, len(logits))
    best = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    top = {id_: float(shifted[id_]) for id_ in sorted(best, key=lambda id_: (-shifted[id_], id_))}
    return Logprob(token, float(shifted[token]), top)


def probability_of(token: int, logits: Logits) -> float:
    largest = logits.max()
    # Logits far below the largest add next to nothing to the sum, and leaving them out saves time.
    near = logits[logits > largest - 10]
    return float(np.exp(logits[token] - largest) / np.exp(near - largest).sum())


class TokenFilter(Protocol):
    """Holds an answer to a grammar. Both methods are called on the engine's thread."""

    def allowed(self) -> Array:
        """Whether each token may come next."""

    def add(self, token: int) -> None: ...


class Sampler:
    def __init__(
        self, params: SamplingParams, prompt: Sequence[int] = (), constraint: TokenFilter | None = None
    ) -> None:
        self._params = params
        self._constraint = constraint
        self.top_k = params.top_k
        self.top_p = params.top_p
        self._biased_tokens = np.array(list(params.logit_bias or {}), np.int64)
        self._biases = np.array(list((params.logit_bias or {}).values()), np.float64)
        is_filtered = self.top_k is not None or self.top_p is not None or params.min_p > 0
        default_temperature = 1.0 if is_filtered else 0.0
        self.temperature = default_temperature if params.temperature is None else params.temperature
        self._random = np.random.default_rng(params.seed)
        self.key = int(np.random.SeedSequence(params.seed).generate_state(1, np.uint64)[0])
        self.position = 0  # in the answer, of the next token to pick
        self._seen = set(prompt) if params.repetition_penalty != 1 else None
        self._counts: Counter[int] | None = (
            Counter() if params.presence_penalty or params.frequency_penalty else None
        )
        # The random numbers of the coming tokens, as far as they are drawn.
        self._random_numbers: deque[float] = deque()

    def peek(self, logits: Logits, ahead: int) -> int:
        """Samples a proposer's logits for the token ``ahead`` places after the next, without any penalty.

        ``pick`` will use the same random number there, so it mostly agrees if the logits are alike.
        """
        return self._draw(logits, ahead)

    def pick(self, logits: Logits) -> int:
        """Samples the next token, and records it for the penalties and the grammar."""
        token = self._draw(self._adjusted(logits), 0)
        self.position += 1
        if self._random_numbers:
            self._random_numbers.popleft()
        if self._seen is not None:
            self._seen.add(token)
        if self._counts is not None:
            self._counts[token] += 1
        if self._constraint:
            self._constraint.add(token)
        return token

    def _adjusted(self, logits: Logits) -> Logits:
        params = self._params
        if self._seen or self._counts or params.logit_bias:
            logits = logits.copy()
        if self._seen:
            ids = list(self._seen)
            seen = logits[ids]
            logits[ids] = np.where(
                seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty
            )
        if self._counts:
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= params.presence_penalty + params.frequency_penalty * counts
        if params.logit_bias:
            logits[self._biased_tokens] += self._biases
        return np.where(self._constraint.allowed(), logits, -np.inf) if self._constraint else logits

    def _draw(self, logits: Logits, ahead: int) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            _refuse(logits[best])
        if self.temperature == 0:
            return best
        ids = np.arange(len(logits))
        if self.top_k is not None and self.top_k < len(logits):
            ids = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p is not None:
            descending = np.sort(weights)[::-1]
            totals = descending.cumsum()
            weights[weights < descending[np.searchsorted(totals, self.top_p * totals[-1])]] = 0
        if self._params.min_p:
            weights[weights < self._params.min_p] = 0
        totals = weights.cumsum()
        while len(self._random_numbers) <= ahead:
            self._random_numbers.append(self._random.random())
        return int(ids[np.searchsorted(totals, self._random_numbers[ahead] * totals[-1], side="right")])


def largest_logits(logits: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Each row's largest logit, as a column. Raises an error if one is not finite."""
    largest: npt.NDArray[Any] = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(largest).all():
        _refuse(largest[~np.isfinite(largest)][0])
    return largest


def draw(logits: npt.NDArray[Any], uniform: npt.NDArray[Any]) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    """One token for each row at temperature 1, and the probabilities. A row takes two ``uniform`` numbers."""
    weights = logits - largest_logits(logits)
    # The floor keeps out subnormal numbers, which are slow.
    np.exp(np.maximum(weights, -40, out=weights), out=weights)
    # Running sums are slow, so first draw a block of the vocabulary, and then a token within it.
    rows = weights.reshape(-1, weights.shape[-1])
    tokens = []
    totals = np.add.reduceat(rows, np.arange(0, rows.shape[1], _BLOCK), axis=1).cumsum(axis=1)
    for row, ends, (block_draw, token_draw) in zip(
        rows, totals, uniform.reshape(-1, 2).astype(np.float32), strict=True
    ):
        first = _BLOCK * ends.searchsorted(block_draw * ends[-1])
        within = row[first : first + _BLOCK].cumsum()
        tokens.append(first + within.searchsorted(token_draw * within[-1]))
    rows /= totals[:, -1:]
    return np.reshape(tokens, logits.shape[:-1]), rows.reshape(logits.shape)


def _refuse(logit: float) -> NoReturn:
    raise InputError(
        f"the model gave a logit of {logit}; either a weight is not finite, or a key or value is too large "
        "for an fp16 cache, which exporting with --kv-cache fp32 mends"
    )
