"""The tokens on which a decoder is compared, in windows."""

import os
from importlib import resources
from pathlib import Path

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_text
from catlass_ep._engine.runners import CHUNK, Runner
from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._tools.compare.batches import Batch

Window = list[int]


def sample_text() -> str:
    return resources.files(__package__).joinpath("sample.txt").read_text("utf-8")


def window_size(folder: ModelFolder) -> int:
    """The most tokens that one run of a graph gets."""
    return min(CHUNK, folder.context)


def _windows(folder: ModelFolder, ids: list[int]) -> list[Window]:
    size = window_size(folder)
    return [ids[first : first + size] for first in range(0, len(ids) - 1, size)]


def text_windows(folder: ModelFolder, text: str | os.PathLike[str], limit: int) -> list[Window]:
    label, content = ("the text", text) if isinstance(text, str) else (text, read_text(Path(text)))
    ids = Tokenizer(folder.path).encode(content, False, None)[:limit]
    if len(ids) < 2:
        raise InputError(f"{label} gives {len(ids)} token(s), but a prediction needs at least 2")
    if max(ids) >= folder.vocabulary:
        raise InputError(f"{label} holds token {max(ids)}, but the model has only {folder.vocabulary}")
    return _windows(folder, ids)


def default_windows(runner: Runner, limit: int) -> tuple[list[Window], str]:
    """Our sample text as far as it goes, and then the model's own. Also says which it was."""
    folder = runner.folder
    ids = []
    kinds = []
    if (folder.path / "tokenizer.json").is_file():
        ids = [token for window in text_windows(folder, sample_text(), limit) for token in window]
        kinds.append("the sample text")
    if len(ids) < limit - 1 or not ids:
        kinds.append("the model's own text")
        random = np.random.default_rng(0)
        size = window_size(folder)
        while len(ids) < limit:
            ids += _written(runner, min(size - len(ids) % size, limit - len(ids)), random)
    return _windows(folder, ids), " and ".join(kinds)


def _written(runner: Runner, count: int, random: np.random.Generator) -> Window:
    folder = runner.folder
    tokens = [int(random.integers(folder.vocabulary))]
    batch = Batch(runner, 1, count)
    while len(tokens) < count:
        if not runner.states:
            batch = Batch(runner, 1, count)
        logits = batch.append([tokens[-1:] if runner.states else tokens])[1].reshape(-1, folder.vocabulary)
        # This samples at temperature 1, and goes on past a NaN, whose node the comparison then names.
        tokens.append(int(np.argmax(logits[-1] + random.gumbel(size=folder.vocabulary))))
    return tokens
