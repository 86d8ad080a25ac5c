"""A decoder's text, and how the sides' predictions on it differ."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from catlass_ep._arrays import Array, run_session
from catlass_ep._compare.results import Divergence, bounded
from catlass_ep._context import Context, single_cache_size, single_feeds
from catlass_ep._decoder import Decoder
from catlass_ep._divergence import divergences, log_softmax
from catlass_ep._errors import InputError
from catlass_ep._feeds import Feeds
from catlass_ep._files import read_text
from catlass_ep._llm import LLM
from catlass_ep._model_folder import ModelFolder
from catlass_ep._progress import track
from catlass_ep._tokenizer import Tokenizer

Window = list[int]
Predictor = Callable[[Window], Array]

_WINDOW = 512
# Nodes are compared on a prefill of this many tokens, and then on one more as a decode step.
_NODE_TOKENS = 64
_ROWS_AT_ONCE = 32


def text_windows(folder: ModelFolder, text: str | os.PathLike[str], limit: int) -> list[Window]:
    label, content = ("the text", text) if isinstance(text, str) else (text, read_text(Path(text)))
    ids = Tokenizer(folder.path).encode(content, False, None)[:limit]
    if len(ids) < 2:
        raise InputError(f"{label} gives {len(ids)} token(s), but a prediction needs at least 2")
    size = min(_WINDOW, folder.context)
    return [ids[first : first + size] for first in range(0, len(ids) - 1, size)]


def sampled_windows(folder: ModelFolder, limit: int) -> list[Window]:
    """The model's own text. It comes from the default kernels, which the options under test cannot spoil."""
    llm, size = LLM(folder.path), min(_WINDOW, folder.context)
    starts = np.random.default_rng(0).integers(folder.vocabulary, size=-(-(limit - 1) // size)).tolist()
    return [
        [start, *llm.stream([start], min(size, limit - index * size) - 1, True, temperature=1, seed=index)]
        for index, start in enumerate(starts)
    ]


def node_cases(decoder: Decoder, window: Window) -> list[Feeds]:
    """A prefill and a decode step, since different kernels serve them."""
    folder, tokens = decoder.folder, window[: _NODE_TOKENS + 1]
    shapes = decoder.cache_shapes(*single_cache_size(decoder, len(tokens) * decoder.is_paged))
    empty = {
        past: np.zeros(shape, decoder.cache_type)
        for (past, _), shape in zip(folder.cache_names, shapes, strict=True)
    }
    prefill = single_feeds(decoder, tokens[:-1], len(tokens) - 1, len(tokens) - 1) | empty
    results = run_session(decoder.session, prefill)
    # A fault that reaches the cache must not be blamed on the nodes that read it.
    past = {past: np.nan_to_num(results[present], posinf=0, neginf=0) for past, present in folder.cache_names}
    return [prefill, single_feeds(decoder, tokens[-1:], len(tokens), 1) | past]


def predictor(decoder: Decoder) -> Predictor:
    return lambda window: Context(decoder, len(window)).all_logits(window)


def measure(
    sides: Sequence[Predictor], pairs: Sequence[tuple[int, int]], windows: Sequence[Window]
) -> list[Divergence]:
    """For each pair of indices into ``sides``: the first's predictions against the second's."""
    kl, agreed, surprise = np.zeros(len(pairs)), np.zeros(len(pairs)), np.zeros(len(sides))
    for window in track(windows, "Comparing predictions"):
        logits = [side(window) for side in sides]
        for first in range(0, len(window), _ROWS_AT_ONCE):
            with np.errstate(invalid="ignore"):
                logs = [log_softmax(rows[first : first + _ROWS_AT_ONCE]) for rows in logits]
            following = np.array(window[first + 1 : first + 1 + _ROWS_AT_ONCE], np.int64)
            surprise -= [rows[np.arange(len(following)), following].sum() for rows in logs]
            kl += [divergences(logs[expected], logs[found]).sum() for found, expected in pairs]
            agreed += [(logs[expected].argmax(1) == logs[found].argmax(1)).sum() for found, expected in pairs]
    tokens = sum(map(len, windows))
    with np.errstate(over="ignore"):
        perplexity = [bounded(value) for value in np.exp(surprise / (tokens - len(windows)))]
    return [
        Divergence(
            tokens,
            bounded(kl[i] / tokens),
            float(agreed[i] / tokens),
            perplexity[found],
            perplexity[expected],
        )
        for i, (found, expected) in enumerate(pairs)
    ]
