"""Picks the next token."""

import math
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams

Logits = npt.NDArray[np.float32]

_RUN = 256


class Sampler:
    def __init__(self, params: SamplingParams) -> None:
        self._top_k, self._top_p = params.top_k, params.top_p
        is_filtered = self._top_k is not None or self._top_p is not None
        self._temperature = float(is_filtered) if params.temperature is None else params.temperature
        self._random = np.random.default_rng(params.seed)

    def pick(self, logits: Logits) -> int:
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
    # Running sums are slow, so a token is found in two steps: first its run, and then its place in that.
    rows, tokens = weights.reshape(-1, weights.shape[-1]), []
    totals = np.add.reduceat(rows, np.arange(0, rows.shape[1], _RUN), axis=1).cumsum(axis=1)
    for row, ends in zip(rows, totals, strict=True):
        first = _RUN * ends.searchsorted(np.float32(random.random()) * ends[-1])
        within = row[first : first + _RUN].cumsum()
        tokens.append(first + within.searchsorted(np.float32(random.random()) * within[-1]))
    rows /= totals[:, -1:]
    return np.reshape(tokens, logits.shape[:-1]), rows.reshape(logits.shape)


def _refuse(logit: float) -> NoReturn:
    raise InputError(
        f"the model gave a logit of {logit}; either a weight is not finite, or a key or value is too large "
        "for an fp16 cache, which exporting with --kv-cache fp32 mends"
    )
