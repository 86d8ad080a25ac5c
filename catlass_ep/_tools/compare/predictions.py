"""How the sides' predictions of a text differ."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._base.progress import track
from catlass_ep._engine.divergence import divergences, log_softmax
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import ModelFolder
from catlass_ep._tools.compare.results import Divergence, bounded
from catlass_ep._tools.compare.texts import Window

Predictor = Callable[[Window], Array]

_ROWS_AT_ONCE = 32


def predictor(folder: ModelFolder, session: ort.InferenceSession) -> Predictor:
    """It runs a model as ``LLM`` does."""
    return Engine(runner_for(folder, session)).forward


def _logs(logits: Array, first: int) -> Array:
    """An infinite logit makes its whole row NaN, so that no sum can hide it."""
    rows = logits[first : first + _ROWS_AT_ONCE]
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(rows).all(axis=1, keepdims=True), log_softmax(rows), np.nan)


def mean_divergence(found: Array, expected: Array) -> float:
    """The KL divergence between two sets of logits."""
    found, expected = (x.reshape(-1, x.shape[-1]) for x in (found, expected))
    starts = range(0, len(found), _ROWS_AT_ONCE)
    return bounded(sum(divergences(_logs(expected, i), _logs(found, i)).sum() for i in starts) / len(found))


def measure(
    sides: Sequence[Predictor], pairs: Sequence[tuple[int, int]], windows: Sequence[Window]
) -> tuple[list[Divergence], list[float]]:
    """For each pair of indices into ``sides``: the first's predictions against the second's.

    Also returns the first pair's summed KL divergence in each window.
    """
    kl, agreed, surprise = np.zeros((len(windows), len(pairs))), np.zeros(len(pairs)), np.zeros(len(sides))
    for index, window in enumerate(track(windows, "Comparing predictions")):
        logits = [side(window) for side in sides]
        for first in range(0, len(window), _ROWS_AT_ONCE):
            logs = [_logs(rows, first) for rows in logits]
            following = np.array(window[first + 1 : first + 1 + _ROWS_AT_ONCE], np.int64)
            surprise -= [rows[np.arange(len(following)), following].sum() for rows in logs]
            kl[index] += [divergences(logs[expected], logs[found]).sum() for found, expected in pairs]
            agreed += [(logs[expected].argmax(1) == logs[found].argmax(1)).sum() for found, expected in pairs]
    tokens = sum(map(len, windows))
    with np.errstate(over="ignore"):
        perplexity = [bounded(value) for value in np.exp(surprise / (tokens - len(windows)))]
    totals = [
        Divergence(
            tokens,
            bounded(kl[:, i].sum() / tokens),
            float(agreed[i] / tokens),
            perplexity[found],
            perplexity[expected],
        )
        for i, (found, expected) in enumerate(pairs)
    ]
    return totals, list(map(bounded, kl[:, 0]))
