"""What the model wrote, and what it had in mind at each token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np

from catlass_ep._base.arrays import Array

# The model's likeliest tokens that are recorded at each place.
ALTERNATIVES = 8
TEMPERATURE = 0.7


@dataclass(frozen=True)
class Answer:
    """The arrays have a row for each token, from which that token was picked."""

    prompt: list[int]
    tokens: list[int]
    noise_key: int  # of the sampler, which drew at TEMPERATURE
    hidden_states: list[Array]  # in bf16; empty if the graph has no such output
    best_tokens: Array  # [tokens, ALTERNATIVES]
    best_logits: Array  # the same, less the largest

    def divided(self, factors: Array | float) -> "Answer":
        """As a graph would have given it whose hidden states are divided by the factors."""
        rows = (self.hidden_rows() / factors).astype(ml_dtypes.bfloat16)
        return replace(self, hidden_states=list(rows))

    def hidden_rows(self) -> Array:
        return np.array(self.hidden_states).astype(np.float32).reshape(len(self.tokens), -1)


class Transcript:
    """Answers end to end. A *place* is the index of one of their tokens."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self.answers = answers
        self.tokens = np.concatenate([answer.tokens for answer in answers])
        self.best_tokens = np.concatenate([answer.best_tokens for answer in answers])
        self._best_logits = np.concatenate([answer.best_logits for answer in answers])

    def __len__(self) -> int:
        return len(self.tokens)

    def probabilities(self, temperature: float) -> Array:
        """Of ``best_tokens``. A temperature below 1 stands for a mix of greedy and sampled answers."""
        weights = np.exp(np.maximum(self._best_logits / np.float32(temperature), -30))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def commonest_tokens(self, count: int, vocabulary: int) -> Array:
        """Of the tokens that never came near being picked, those with lower ids are commoner."""
        weights = np.sqrt(self.probabilities(1))
        totals = np.bincount(self.best_tokens.ravel(), weights.ravel(), vocabulary)
        return np.sort(np.argsort(-totals, kind="stable")[:count]).astype(np.int32)

    def places_followed_by(self, count: int) -> Array:
        """The places with at least this many more tokens in their answer."""
        left = np.concatenate([np.arange(len(answer.tokens))[::-1] for answer in self.answers])
        return np.flatnonzero(left >= count)

    def hidden_states(self, places: Array) -> Array:
        return np.array([self._hidden_states[place] for place in places.tolist()]).astype(np.float32)

    @cached_property
    def _hidden_states(self) -> list[Array]:
        return [row for answer in self.answers for row in answer.hidden_states]
