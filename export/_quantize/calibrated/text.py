"""The tokens to calibrate on: a user's text, or the model's own."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_text
from catlass_ep._base.progress import Meter
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Request
from catlass_ep._engine.runners import PAGE_TOKENS, open_runner, pages_for
from catlass_ep._engine.sampling import Logits, Sampler, draw
from catlass_ep._model.folder import open_folder
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._quantize.calibrated.methods import Method

_LENGTH = 256
_FEWEST_TOKENS = 2048
_SAMPLED_TOGETHER, _MOST_CACHE_BYTES = 32, 1 << 30


def calibration_shape(config: DecoderConfig, method: Method) -> tuple[int, int]:
    """Sequences and their length. A narrow model needs fewer tokens to show its inputs' moments."""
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
    most, length = calibration_shape(config, method)
    if len(ids) < (needed := min(_FEWEST_TOKENS, most * length)):
        raise InputError(f"{path} has {len(ids)} tokens, but calibration needs at least {needed}")
    if ids.max() >= config.vocabulary:
        raise InputError(f"{path} holds token {ids.max()}, but the model has only {config.vocabulary}")
    starts = np.linspace(0, len(ids) - length, min(most, len(ids) // length)).astype(np.int64)
    return np.asarray(ids[starts[:, None] + np.arange(length)])


class _DiceSampler(Sampler):
    """Draws each token with two random numbers that were chosen beforehand."""

    def __init__(self, params: SamplingParams, dice: Array) -> None:
        super().__init__(params)
        self._coming_dice = iter(dice)

    def pick(self, logits: Logits) -> int:
        return int(draw(logits, next(self._coming_dice))[0])


def sample_tokens(
    draft: Path, config: DecoderConfig, method: Method, start_token: int | None, meter: Meter
) -> Array:
    """Samples at temperature 1, with a fixed seed. Random first tokens spread the text over many subjects."""
    random = np.random.default_rng(0)
    tokens = np.zeros(calibration_shape(config, method), np.int64)
    tokens[:, 0] = random.integers(config.vocabulary, size=len(tokens))
    if start_token is not None and start_token < config.vocabulary:
        tokens[::4, 0] = start_token
    length = tokens.shape[1]
    runner = open_runner(open_folder(draft), {})
    fitting = max(_MOST_CACHE_BYTES // max(runner.bytes_for_token * length, 1), 1)
    together = min(fitting, _SAMPLED_TOGETHER) if runner.is_paged else 1
    engine = Engine(runner, together, together * pages_for(length) * PAGE_TOKENS)
    params = SamplingParams(length - 1, ignore_eos=True, speculate=False)
    requests = []
    for first in range(0, len(tokens), together):
        starts = tokens[first : first + together, 0].tolist()
        # The random numbers go to a batch's rows position by position.
        dice = random.random((length - 1, len(starts), 2))
        for row, start in enumerate(starts):
            requests.append(Request([start], params, length - 1, _DiceSampler(params, dice[:, row])))
    with closing(engine.follow(requests)) as pieces:
        for _ in pieces:
            meter.advance(1 / tokens.size)
    tokens[:, 1:] = [request.tokens for request in requests]
    return tokens
