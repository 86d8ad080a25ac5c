"""Picks the next token."""

import math
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from catlass_ep._errors import InputError, check_count

_NUMBER = (int, float, np.number)


class Sampler:
    """Greedy, unless a temperature, top_k or top_p is given."""

    def __init__(
        self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None
    ) -> None:
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        if not isinstance(temperature, _NUMBER) or not 0 <= temperature < math.inf:
            raise InputError(f"temperature is {temperature!r}, but must be 0 (greedy) or a positive number")
        if top_p is not None and not (isinstance(top_p, _NUMBER) and 0 < top_p <= 1):
            raise InputError(f"top_p is {top_p!r}, but must be above 0 and at most 1")
        self._temperature = temperature
        self._top_k = None if top_k is None else check_count("top_k", top_k)
        self._top_p = top_p
        self._random = np.random.default_rng(None if seed is None else check_count("seed", seed, 0))

    def pick(self, logits: npt.NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            _refuse(logits[best])
        if self._temperature == 0:
            return best
        ids = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            ids = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[ids].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p is not None:
            descending = np.sort(weights)[::-1]
            totals = descending.cumsum()
            weights[weights < descending[np.searchsorted(totals, self._top_p * totals[-1])]] = 0
        totals = weights.cumsum()
        return int(ids[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])


def largest_logits(logits: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Of each row, as a column. It fails if one is not finite."""
    largest: npt.NDArray[Any] = logits.max(axis=-1, keepdims=True)
    if not np.isfinite(largest).all():
        _refuse(largest[~np.isfinite(largest)][0])
    return largest


def draw(logits: npt.NDArray[Any], random: np.random.Generator) -> tuple[npt.NDArray[Any], npt.NDArray[Any]]:
    """One token for each row at temperature 1, and the probabilities."""
    weights = logits - largest_logits(logits)
    # The floor keeps out subnormal numbers, which are slow.
    np.exp(np.maximum(weights, -40, out=weights), out=weights)
    totals = weights.reshape(-1, weights.shape[-1]).cumsum(axis=-1)
    tokens = [row.searchsorted(np.float32(random.random()) * row[-1]) for row in totals]
    weights /= weights.sum(axis=-1, keepdims=True)
    return np.reshape(tokens, logits.shape[:-1]), weights


def _refuse(logit: float) -> NoReturn:
    raise InputError(
        f"the model gave a logit of {logit}; either a weight is not finite, or a key or value is too large "
        "for an fp16 cache, which exporting with --kv-cache fp32 mends"
    )
