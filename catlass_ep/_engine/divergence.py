"""Distances between next-token distributions, measured and estimated."""

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._engine.sampling import draw


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def divergences(expected: Array, found: Array) -> Array:
    """The KL divergence at each position, from two results of ``log_softmax``."""
    with np.errstate(invalid="ignore"):
        terms = np.where(expected == -np.inf, 0, expected - found)
    return np.asarray(np.vecdot(np.exp(expected), terms))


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
