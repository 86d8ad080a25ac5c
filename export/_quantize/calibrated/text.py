"""The tokens to calibrate on: a user's text, or the model's own."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_text
from catlass_ep._base.progress import Meter
from catlass_ep._engine.divergence import draw
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Request
from catlass_ep._engine.runners import PAGE_TOKENS, open_runner, pages_for
from catlass_ep._engine.sampling import Logits, Sampler
from catlass_ep._model.folder import open_folder
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._quantize.calibrated.methods import Method

_LENGTH = 256
_FEWEST_TOKENS = 2048
_LARGEST_BATCH = 32
_MOST_CACHE_BYTES = 1 << 30


def _shape(config: DecoderConfig, method: Method) -> tuple[int, int]:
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
    most, length = _shape(config, method)
    needed = min(_FEWEST_TOKENS, most * length)
    if len(ids) < needed:
        raise InputError(f"{path} has {len(ids)} tokens, but calibration needs at least {needed}")
    if ids.max() >= config.vocabulary:
        raise InputError(f"{path} holds token {ids.max()}, but the model has only {config.vocabulary}")
    starts = np.linspace(0, len(ids) - length, min(most, len(ids) // length)).astype(np.int64)
    return np.asarray(ids[starts[:, None] + np.arange(length)])


class _PresetSampler(Sampler):
    """Draws each token with two random numbers that were chosen beforehand."""

    def __init__(self, params: SamplingParams, uniforms: Array) -> None:
        super().__init__(params)
        self._uniforms = iter(uniforms)

    def pick(self, logits: Logits) -> int:
        return int(draw(logits, next(self._uniforms))[0])


def sample_tokens(
    draft: Path, config: DecoderConfig, method: Method, start_token: int | None, meter: Meter
) -> Array:
    """Samples at temperature 1, with a fixed seed. Random first tokens spread the text over many subjects."""
    random = np.random.default_rng(0)
    tokens = np.zeros(_shape(config, method), np.int64)
    tokens[:, 0] = random.integers(config.vocabulary, size=len(tokens))
    if start_token is not None and start_token < config.vocabulary:
        tokens[::4, 0] = start_token
    length = tokens.shape[1]
    runner = open_runner(open_folder(draft), {})
    fitting = max(_MOST_CACHE_BYTES // max(runner.bytes_per_token * length, 1), 1)
    batch = min(fitting, _LARGEST_BATCH)
    engine = Engine(runner, batch, batch * pages_for(length) * PAGE_TOKENS)
    params = SamplingParams(length - 1, ignore_eos=True, speculate=False)
    requests = []
    for first in range(0, len(tokens), batch):
        starts = tokens[first : first + batch, 0].tolist()
        uniforms = random.random((length - 1, len(starts), 2))
        for row, start in enumerate(starts):
            requests.append(Request([start], params, length - 1, _PresetSampler(params, uniforms[:, row])))
    with closing(engine.follow(requests)) as pieces:
        for _ in pieces:
            meter.advance(1 / tokens.size)
    tokens[:, 1:] = [request.tokens for request in requests]
    return tokens
