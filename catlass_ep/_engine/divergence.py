"""Distances between next-token distributions, measured and estimated."""

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._engine.sampling import largest_logits

_BLOCK = 256


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def divergences(expected: Array, found: Array) -> Array:
    """The KL divergence at each position, from two results of ``log_softmax``."""
    with np.errstate(invalid="ignore"):
        terms = np.where(expected == -np.inf, 0, expected - found)
    return np.asarray(np.vecdot(np.exp(expected), terms))


def draw(logits: Array, uniform: Array) -> tuple[Array, Array]:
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


def label_gradient(logits: Array, random: np.random.Generator) -> Array:
    """The gradient at the logits of the cross-entropy with labels that are drawn from those same logits."""
    labels, gradient = draw(logits, random.random((*logits.shape[:-1], 2)))
    gradient.reshape(labels.size, -1)[np.arange(labels.size), labels.ravel()] -= 1
    return gradient


def divergence_of_change(gradient: Array, change: Array) -> Array:
    """The summed KL divergence that a small change of a product causes, for each column of that product.

    Both are [sequences, tokens, columns], and the gradient descends from ``label_gradient``. The estimate is
    E[(g . d)^2] / 2. Rows of a weight are rounded independently, so the terms between columns average out,
    and leaving them out makes the estimate far steadier. The terms between tokens do not, and are kept.
    """
    by_sequence = np.einsum("stc,stc->sc", gradient, change).astype(np.float64)
    return np.asarray(np.square(by_sequence).sum(axis=0) / 2)
