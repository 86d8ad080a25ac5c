"""The tokens to calibrate on: a user's text, or the model's own."""

import os
from collections.abc import Sequence
from contextlib import closing
from importlib import resources
from pathlib import Path

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_text
from catlass_ep._base.progress import Meter
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._quantize.calibrated.methods import Method

_LENGTH = 256
_FEWEST_TOKENS = 2048
# Of this many sequences, one is in another language, and at most two are answers.
_SEQUENCES_PER_ROUND = 6


def text_shape(config: DecoderConfig, method: Method) -> tuple[int, int]:
    """The number of sequences and their length. 16 tokens for each column of a Hessian are enough."""
    length = min(_LENGTH, config.context)
    width = config.layers[0].mlp.width
    if experts := config.experts:
        width = max(width, max(config.hidden, experts.width) * experts.count // experts.routing["top_k"])
    return min(method.sequences, -(-16 * width // length)), length


def read_tokens(
    path: str | os.PathLike[str], tokenizer_folder: Path, config: DecoderConfig, method: Method
) -> Array:
    """Windows spread evenly over the file."""
    ids = np.array(Tokenizer(tokenizer_folder).encode(read_text(Path(path)), False, None), np.int64)
    most, length = text_shape(config, method)
    needed = min(_FEWEST_TOKENS, most * length)
    if len(ids) < needed:
        raise InputError(f"{path} has {len(ids)} tokens, but calibration needs at least {needed}")
    if ids.max() >= config.vocabulary:
        raise InputError(f"{path} holds token {ids.max()}, but the model has only {config.vocabulary}")
    starts = np.linspace(0, len(ids) - length, min(most, len(ids) // length)).astype(np.int64)
    return np.asarray(ids[starts[:, None] + np.arange(length)])


def answered_tokens(shape: tuple[int, int]) -> int:
    """How many tokens ``sample_tokens`` takes from its answers, at most."""
    count, length = shape
    return 2 * (count // _SEQUENCES_PER_ROUND) * length


def sample_tokens(
    engine: Engine,
    shape: tuple[int, int],
    start_token: int | None,
    answers: Sequence[int],
    meter: Meter,
) -> Array:
    """Sequences of three kinds take turns, so that any few of them are a fair sample.

    They are free text, text in other languages, and windows of ``answers``: requests with their answers.
    """
    count, length = shape
    starts = range(0, min(len(answers), answered_tokens(shape)) - length + 1, length)
    answered = [list(answers[start : start + length]) for start in starts]
    passages = _passages(engine, length)[: count // _SEQUENCES_PER_ROUND]
    # Random first tokens spread the free text over many subjects.
    vocabulary = engine.folder.vocabulary
    firsts = np.random.default_rng(0).integers(vocabulary, size=count - len(answered) - len(passages))
    if start_token is not None and start_token < vocabulary:
        firsts[::4] = start_token
    written = _continued(engine, [*passages, *firsts[:, None].tolist()], length, meter)
    foreign, free = written[: len(passages)], written[len(passages) :]
    places = [(index + 1) / len(kind) for kind in (free, answered, foreign) for index in range(len(kind))]
    return np.array([*free, *answered, *foreign], np.int64)[np.argsort(places, kind="stable")]


def _passages(engine: Engine, length: int) -> list[list[int]]:
    """The starts of sequences in other languages. Left to itself, a model writes little but English."""
    texts = resources.files(__package__).joinpath("languages.txt").read_text("utf-8").splitlines()
    try:
        return [
            engine.checked_tokens(engine.tokenizer.encode(text, False, None)[: length - 1]) for text in texts
        ]
    except InputError:
        # A model can run on token ids alone.
        return []


def _continued(engine: Engine, prompts: list[list[int]], length: int, meter: Meter) -> list[list[int]]:
    requests = []
    for seed, prompt in enumerate(prompts):
        params = SamplingParams(length - len(prompt), True, temperature=1, seed=seed, speculate=False)
        requests.append(engine.request(prompt, params, owner=None))
    total = sum(request.limit for request in requests)
    with closing(engine.follow(requests)) as pieces:
        for _ in pieces:
            meter.advance(1 / total)
    return [request.prompt + request.tokens for request in requests]
