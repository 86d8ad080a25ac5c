"""Turns a model's answers into a guesser's tensors."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._engine.guesser import Guesser
from catlass_ep._engine.runners import Runner
from catlass_ep._model.graph_names import HIDDEN_STATES
from catlass_ep._provider.options import Options
from catlass_ep.custom_ops._formats.rotated import ROTATION, Rotated
from catlass_ep.export._guesser.head import HeadShape, HeadTrainer
from catlass_ep.export._guesser.mixer import mixer_tensors
from catlass_ep.export._guesser.ngrams import ngram_tensors
from catlass_ep.export._guesser.output_layer import OutputLayer
from catlass_ep.export._guesser.transcript import Answer, Transcript
from catlass_ep.export._quantize.rotating import round_rotated

# One answer in this many is kept for the mixer, up to this many answers.
_ANSWERS_PER_MIXERS = 8
_MAX_MIXER_ANSWERS = 64
# The head's matrices, with their bits.
_BITS = {"embeddings": 4, "first": 5, "later": 5, "down": 5, "output": 4}
# The tokens that a head knows, and its HeadShape as shares of the model's width.
_SMALL_HEAD = 5120, (0.27, 0.4, 0.4)
_LARGE_HEAD = 10240, (0.4, 0.45, 1.0)
_TOKENS_PER_WIDTH_FOR_LARGE = 100
_HEADS_SHARE_OF_BYTES = 0.8
_FILE_OVERHEAD_BYTES = 8192


def fit_guesser(
    model: Runner,
    output_layer: OutputLayer | None,
    options: Options,
    answers: Sequence[Answer],
    max_bytes: int,
    training: Callable[[int], Iterable[float]],
) -> dict[str, Array]:
    """``training`` gives the steps for HeadTrainer.train, from the number of tokens that there are."""
    held_out = min(-(-len(answers) // _ANSWERS_PER_MIXERS), _MAX_MIXER_ANSWERS)
    text = Transcript(answers[held_out:])
    tensors: dict[str, Array] = {}
    if output_layer:
        known, shape = _head_size(model, len(text), _HEADS_SHARE_OF_BYTES * max_bytes)
        tokens = text.commonest_tokens(known, model.folder.vocabulary)
        trainer = HeadTrainer(text, tokens, output_layer.rows(tokens), shape)
        trainer.train(training(len(text)))
        tensors = _stored_head({**trainer.weights(), "tokens": tokens, "sizes": np.array(shape, np.int32)})
    bytes_left = max_bytes - _FILE_OVERHEAD_BYTES - sum(tensor.nbytes for tensor in tensors.values())
    tensors |= ngram_tensors(text, model.folder.vocabulary, bytes_left)
    return tensors | mixer_tensors(Guesser(tensors, model, options), Transcript(answers[:held_out]))


def _head_size(model: Runner, tokens: int, max_bytes: float) -> tuple[int, HeadShape]:
    """The number of tokens that the head knows, and its shape. More text can train a larger head."""
    hidden = model.output_widths[HIDDEN_STATES]
    known, shares = _LARGE_HEAD if tokens > _TOKENS_PER_WIDTH_FOR_LARGE * hidden else _SMALL_HEAD
    known = min(known, model.folder.vocabulary)
    size = hidden
    while True:
        shape = HeadShape(*(min(_whole_groups(share * size), hidden) for share in shares))
        if size < ROTATION or _head_bytes(hidden, known, shape) <= max_bytes:
            return known, shape
        size = size * 9 // 10


def _whole_groups(size: float) -> int:
    return max(round(size / ROTATION), 1) * ROTATION


def _head_bytes(hidden: int, known: int, shape: HeadShape) -> int:
    state, embedding, width = shape
    sizes = {
        "embeddings": (known + 1, embedding),
        "first": (state + width, hidden + embedding),
        "later": (state + width, state + embedding),
        "down": (state, width),
        "output": (known, state),
    }
    matrices = sum(sum(Rotated(bits).stored_bytes(*sizes[name])) for name, bits in _BITS.items())
    return matrices + 4 * (2 * known + 2 * hidden + state + width)


def _stored_head(weights: dict[str, Array]) -> dict[str, Array]:
    for name, bits in _BITS.items():
        weights[name], weights[f"{name}.scales"] = round_rotated(name, weights[name], Rotated(bits)).tables()
    return {f"head.{name}": np.ascontiguousarray(values) for name, values in weights.items()}
