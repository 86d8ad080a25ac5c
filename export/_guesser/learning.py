"""The two ways to learn a guesser: quickly within an export, or for some minutes afterwards."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import Meter
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.guesser import Guesser, open_guesser
from catlass_ep._engine.runners import open_runner
from catlass_ep._model.folder import GUESSER_FILE, has_our_ops, open_folder
from catlass_ep._model.graph_names import HIDDEN_STATES, PARENTS
from catlass_ep._model.guesser_file import MAX_GUESSER_BYTES, write_guesser
from catlass_ep._provider.machine import memory_bytes
from catlass_ep._provider.options import Options, checked_options
from catlass_ep.export._guesser.fitting import fit_guesser
from catlass_ep.export._guesser.head import BATCH
from catlass_ep.export._guesser.output_layer import output_layer_of
from catlass_ep.export._guesser.transcript import Answer
from catlass_ep.export._guesser.trial import tokens_per_step
from catlass_ep.export._guesser.writing import Writer
from catlass_ep.export._output.staging import staged

_SHARE_OF_WEIGHTS = 0.05
# A model that allows its guesser less than this is too quick for guessing to pay, and an export learns none.
_LEAST_BYTES = 1 << 20
# An export's text grows with the model's width, as the head does and as calibration's time does.
_EXPORT_ANSWER_TOKENS = 128
_WIDTH_PER_ANSWER = 6
_EXPORT_EPOCHS = 1
_ANSWER_TOKENS = 256
_FIRST_ANSWERS = 32
_ANSWERS_AT_ONCE = 128
_TRIAL_ANSWERS = 24
_FEWEST_ANSWERS = 8
# However few the minutes are, the model writes enough tokens for the fewest answers.
_FEWEST_TOKENS = (_FEWEST_ANSWERS + 4) * _ANSWER_TOKENS
# The shares of the minutes by which writing and training end. The mixer and the trial take the rest.
_WRITING_ENDS = 0.72
_TRAINING_ENDS = 0.98
# More passes than this over the same text teach the head that text, and not the model.
_MOST_EPOCHS = 4
_MOST_MINUTES = 24 * 60


class LearnReport(NamedTuple):
    path: Path
    written: bool  # False if the new guesser was no better, and the folder is as it was
    tokens: int  # that the model wrote
    has_head: bool
    # Tokens for each step, on answers that neither guesser has learnt from.
    before: float
    after: float


def wants_guesser(weights_bytes: int) -> bool:
    return _SHARE_OF_WEIGHTS * weights_bytes > _LEAST_BYTES


def write_answers(
    engine: Engine, tokens: int, seed: int, on_progress: Callable[[float], None]
) -> list[Answer]:
    """Enough of an export's answers for up to this many tokens."""

    def count_token() -> bool:
        on_progress(1 / tokens)
        return True

    return Writer(engine, _EXPORT_ANSWER_TOKENS, seed).write(-(-tokens // _EXPORT_ANSWER_TOKENS), count_token)


def add_guesser(folder: Path, known: list[Answer], meter: Meter) -> None:
    """For a folder that an export is still writing. The same export always gets the same guesser.

    It learns from the ``known`` answers, and from as many more as it needs.
    """
    engine = _open_engine(folder, {})
    count = max(engine.runner.output_widths[HIDDEN_STATES] // _WIDTH_PER_ANSWER, _FEWEST_ANSWERS)
    missing_tokens = max(count - len(known), 0) * _EXPORT_ANSWER_TOKENS

    def training(tokens: int) -> Iterator[float]:
        steps = math.ceil(_EXPORT_EPOCHS * tokens / BATCH)
        for step in range(steps):
            yield step / steps
            meter.advance(0.25 / steps)

    answers = write_answers(engine, missing_tokens, 0, lambda share: meter.advance(0.75 * share)) + known
    # A model that ends its answers at once has nothing to guess.
    if len(answers) >= _FEWEST_ANSWERS:
        model = engine.runner
        tensors = fit_guesser(model, output_layer_of(model), {}, answers, _max_bytes(folder), training)
        write_guesser(folder / GUESSER_FILE, tensors, model.folder.vocabulary)


def learn_guesser(
    folder: str | os.PathLike[str], minutes: float = 5, *, threads: int | None = None
) -> LearnReport:
    """Gives an exported model a guesser, which makes its answers come sooner and leaves them the same.

    The model writes text for part of the ``minutes``, and the guesser learns from that. It replaces the
    folder's own only if it guesses better. If this is interrupted, the folder stays as it was.
    """
    if isinstance(minutes, bool) or not isinstance(minutes, int | float) or not 0 < minutes <= _MOST_MINUTES:
        raise InputError(f"minutes is {minutes!r}, but must be above 0 and at most {_MOST_MINUTES}")
    options = checked_options({} if threads is None else {"threads": threads})
    path = Path(folder)
    if not path.is_dir() or not has_our_ops(open_folder(path).model):
        raise InputError(
            f"{path} is no folder that catlass-ep has exported without --portable, "
            "and only those can have a guesser"
        )
    with staged(path, GUESSER_FILE) as work, Meter() as meter:
        clock = _Clock(60 * minutes, meter)
        engine = _open_engine(path, options)
        model = engine.runner
        # Read first, so that a file which cannot be read is refused at once.
        output_layer = output_layer_of(model)
        answers = _write_until(engine, clock, _WRITING_ENDS if output_layer else _TRAINING_ENDS)
        trial_count = min(len(answers) // _FEWEST_ANSWERS, _TRIAL_ANSWERS)
        trial = answers[:trial_count]
        tensors = fit_guesser(
            model, output_layer, options, answers[trial_count:], _max_bytes(path), clock.training
        )
        guesser = Guesser(tensors, model, options)
        present = _usable_guesser(engine, options)
        before = tokens_per_step(present or Guesser({}, model, options), trial, model.takes(PARENTS))
        after = tokens_per_step(guesser, trial, model.takes(PARENTS))
        is_spoiled = present is None and (path / GUESSER_FILE).exists()
        written = after > before or is_spoiled
        if written:
            write_guesser(work / GUESSER_FILE, tensors, model.folder.vocabulary)
    tokens = sum(len(answer.tokens) for answer in answers)
    return LearnReport(path / GUESSER_FILE, written, tokens, guesser.has_head, before, after)


class _Clock:
    def __init__(self, seconds: float, meter: Meter) -> None:
        self._start = time.monotonic()
        self._seconds = seconds
        self._meter = meter
        self._shown = 0.0
        meter.begin("Learning to guess", 1)

    def share_used(self) -> float:
        share = (time.monotonic() - self._start) / self._seconds
        if min(share, 1) > self._shown + 0.001:
            self._meter.advance(min(share, 1) - self._shown)
            self._shown = min(share, 1)
        return share

    def training(self, tokens: int) -> Iterator[float]:
        most_steps = math.ceil(_MOST_EPOCHS * tokens / BATCH)
        start = self.share_used()
        for step in range(most_steps):
            progress = max(step / most_steps, (self.share_used() - start) / max(_TRAINING_ENDS - start, 0.1))
            if progress >= 1:
                return
            yield progress


def _open_engine(folder: Path, options: Options) -> Engine:
    return Engine(open_runner(open_folder(folder), options), prefix_mb=1)


def _max_bytes(folder: Path) -> int:
    weights_bytes = (folder / "model.onnx.data").stat().st_size
    return min(max(int(_SHARE_OF_WEIGHTS * weights_bytes), _LEAST_BYTES), MAX_GUESSER_BYTES)


def _write_until(engine: Engine, clock: _Clock, share: float) -> list[Answer]:
    """Also stops when the hidden states fill a quarter of the memory."""
    writer = Writer(engine, _ANSWER_TOKENS, seed=None)
    bytes_per_token = 400 + 2 * engine.runner.output_widths.get(HIDDEN_STATES, 0)
    most_answers = memory_bytes() // 4 // bytes_per_token // _ANSWER_TOKENS
    tokens = itertools.count()

    def wants_more() -> bool:
        return next(tokens) < _FEWEST_TOKENS or clock.share_used() < share

    answers = writer.write(_FIRST_ANSWERS, wants_more)
    if len(answers) < _FEWEST_ANSWERS:
        raise InputError(
            f"{engine.folder.path} gave only {len(answers)} answers of a few tokens to {_FIRST_ANSWERS} "
            f"requests, but learning needs {_FEWEST_ANSWERS}"
        )
    while clock.share_used() < share and len(answers) < most_answers:
        answers += writer.write(_ANSWERS_AT_ONCE, wants_more)
    return answers


def _usable_guesser(engine: Engine, options: Options) -> Guesser | None:
    try:
        return open_guesser(engine.runner, options)
    except InputError:
        return None
