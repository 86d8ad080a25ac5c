"""Counts what the model expected after each context of one to three tokens (see csrc/guessing/ngrams.h)."""

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep.export._guesser.transcript import Transcript

_LONGEST_CONTEXT = 3
_TOKEN_BITS = 21
_TEMPERATURE = 0.7
# A context keeps at most this many tokens, and none that is less likely than this.
_MOST_TOKENS = 6
_LEAST_PROBABILITY = 0.02
_CONTEXT_BYTES = 13
_ENTRY_BYTES = 5


def ngram_tensors(text: Transcript, vocabulary: int, max_bytes: int) -> dict[str, Array]:
    """Keeps the commonest contexts that fit."""
    keys, contexts, counts = np.unique(_context_keys(text), return_inverse=True, return_counts=True)
    contexts, tokens, totals = _summed_probabilities(text, contexts.reshape(_LONGEST_CONTEXT, -1), vocabulary)
    means = totals / counts[contexts]
    order = np.lexsort((-means, contexts))
    ranks = np.arange(len(order)) - np.searchsorted(contexts, contexts)
    entries = order[(ranks < _MOST_TOKENS) & (means[order] >= _LEAST_PROBABILITY)]
    lengths = np.bincount(contexts[entries], minlength=len(keys))

    by_count = np.argsort(-counts, kind="stable")
    is_kept = np.zeros(len(keys), bool)
    is_kept[by_count] = np.cumsum(_CONTEXT_BYTES + _ENTRY_BYTES * lengths[by_count]) <= max_bytes
    entries = entries[is_kept[contexts[entries]]]
    return {
        "ngrams.keys": keys[is_kept],
        "ngrams.counts": np.minimum(counts[is_kept], 255).astype(np.uint8),
        "ngrams.starts": np.append(0, lengths[is_kept].cumsum()).astype(np.int32),
        "ngrams.tokens": tokens[entries].astype(np.int32),
        "ngrams.roots": np.rint(255 * np.sqrt(means[entries])).astype(np.uint8),
    }


def _context_keys(text: Transcript) -> Array:
    """[length of context, place]: the tokens before each place, as context_key in history.h joins them."""
    columns = []
    for answer in text.answers:
        tokens = [*[-1] * _LONGEST_CONTEXT, *answer.prompt][-_LONGEST_CONTEXT:] + answer.tokens[:-1]
        columns.append(np.lib.stride_tricks.sliding_window_view(np.array(tokens, np.int64), _LONGEST_CONTEXT))
    latest_first = np.concatenate(columns).T[::-1] + 1
    return np.cumsum(latest_first << _TOKEN_BITS * np.arange(_LONGEST_CONTEXT)[:, None], axis=0)


def _summed_probabilities(text: Transcript, contexts: Array, vocabulary: int) -> tuple[Array, Array, Array]:
    """Each context and token that occur together, sorted by context, and the sum of their probabilities."""
    probabilities = text.probabilities(_TEMPERATURE)
    places, ranks = np.nonzero(probabilities >= _LEAST_PROBABILITY)
    pairs, indices = np.unique(
        contexts[:, places] * vocabulary + text.best_tokens[places, ranks], return_inverse=True
    )
    totals = np.bincount(indices.ravel(), np.tile(probabilities[places, ranks], len(contexts)))
    return pairs // vocabulary, pairs % vocabulary, totals
