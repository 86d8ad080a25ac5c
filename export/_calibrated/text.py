"""The tokens to calibrate on: a user's text, or the model's own."""

import os
from pathlib import Path

import numpy as np

from catlass_ep._arrays import dtype_of
from catlass_ep._errors import InputError, plain_ort_errors
from catlass_ep._files import read_text
from catlass_ep._progress import Meter
from catlass_ep._sampling import draw
from catlass_ep._session import create_session, quiet_session_options
from catlass_ep._tokenizer import Tokenizer
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._llama import DecoderConfig

_SEQUENCES, _LENGTH = 48, 256
_FEWEST_TOKENS = 2048
_SAMPLED_TOGETHER, _MOST_CACHE_BYTES = 32, 1 << 30


def calibration_shape(config: DecoderConfig) -> tuple[int, int]:
    """Sequences and their length. A narrow model needs fewer tokens to show its inputs' moments."""
    length = min(_LENGTH, config.context)
    return min(_SEQUENCES, -(-16 * config.intermediate // length)), length


def read_tokens(path: str | os.PathLike[str], tokenizer_folder: Path, config: DecoderConfig) -> Array:
    """Windows spread evenly over the file."""
    ids = np.array(Tokenizer(tokenizer_folder).encode(read_text(Path(path)), False, None), np.int64)
    most, length = calibration_shape(config)
    if len(ids) < (needed := min(_FEWEST_TOKENS, most * length)):
        raise InputError(f"{path} has {len(ids)} tokens, but calibration needs at least {needed}")
    if ids.max() >= config.vocabulary:
        raise InputError(f"{path} holds token {ids.max()}, but the model has only {config.vocabulary}")
    starts = np.linspace(0, len(ids) - length, min(most, len(ids) // length)).astype(np.int64)
    return np.asarray(ids[starts[:, None] + np.arange(length)])


def sample_tokens(model: Path, config: DecoderConfig, start_token: int | None, meter: Meter) -> Array:
    """Samples at temperature 1, with a fixed seed. Random first tokens spread the text over many subjects."""
    random = np.random.default_rng(0)
    tokens = np.zeros(calibration_shape(config), np.int64)
    tokens[:, 0] = random.integers(config.vocabulary, size=len(tokens))
    if start_token is not None and start_token < config.vocabulary:
        tokens[::4, 0] = start_token
    sess_options = quiet_session_options()
    sess_options.enable_mem_pattern = False
    session = create_session(model, None, sess_options)
    cache_type = dtype_of(session.get_inputs()[2].type)
    assert cache_type is not None
    cache_bytes = (
        2 * config.layers * config.kv_heads * tokens.shape[1] * config.head_size * cache_type.itemsize
    )
    together = min(max(_MOST_CACHE_BYTES // cache_bytes, 1), _SAMPLED_TOGETHER)
    for first in range(0, len(tokens), together):
        batch, binding = tokens[first : first + together], session.io_binding()
        binding.bind_output("logits")
        shape = (len(batch), config.kv_heads, tokens.shape[1], config.head_size)
        caches = [np.zeros(shape, cache_type) for _ in range(2 * config.layers)]
        for past, present, cache in zip(
            session.get_inputs()[2:], session.get_outputs()[1:], caches, strict=True
        ):
            place = ("cpu", 0, cache_type, shape, cache.ctypes.data)
            binding.bind_input(past.name, *place)
            binding.bind_output(present.name, *place)
        for known in range(1, tokens.shape[1]):
            ids, mask = batch[:, known - 1 : known].copy(), np.ones((len(batch), known), np.int64)
            binding.bind_cpu_input("input_ids", ids)
            binding.bind_cpu_input("attention_mask", mask)
            with plain_ort_errors("sampling calibration text"):
                session.run_with_iobinding(binding)
            batch[:, known] = draw(binding.get_outputs()[0].numpy()[:, 0], random)[0]
            meter.advance(len(batch) / tokens.size)
    return tokens
