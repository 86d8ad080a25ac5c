"""The steps of a calibrated export: text from an 8-bit copy of the model, the quantizer, and the guesser."""

import gc
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep._base.progress import Meter
from catlass_ep._engine.engine import BATCH_SIZE, Engine
from catlass_ep._engine.runners import PAGE_TOKENS, open_runner, pages_for
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.version import __version__
from catlass_ep.custom_ops._formats.rotated import Rotated
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._graph.step_io import add_step_io
from catlass_ep.export._guesser import learning
from catlass_ep.export._guesser.transcript import Answer
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.calibrated.budget import Budget
from catlass_ep.export._quantize.calibrated.cores import all_cores
from catlass_ep.export._quantize.calibrated.journal import fingerprint, open_journal
from catlass_ep.export._quantize.calibrated.methods import Method
from catlass_ep.export._quantize.calibrated.quantizer import CalibratedQuantizer
from catlass_ep.export._quantize.calibrated.text import (
    answered_tokens,
    read_tokens,
    sample_tokens,
    text_shape,
)
from catlass_ep.export._quantize.passes import quantize_weights
from catlass_ep.export._quantize.schemes import Scheme

_MOST_CACHE_BYTES = 1 << 30
_FEWEST_SEQUENCES = 4
# Of an answer's prompt, calibration takes only the end, since the rest is the same in all.
_PROMPT_TOKENS = 32


class Folders(NamedTuple):
    work: Path  # has the export's files, but for its graphs
    scratch: Path
    tokenizer: Path  # for a user's text


@dataclass(frozen=True)
class Plan:
    scheme: Scheme
    method: Method
    size: float | None
    text_file: str | os.PathLike[str] | None
    start_token: int | None
    may_guess: bool
    sees: bool


@dataclass(frozen=True)
class Calibrated:
    quantizer: CalibratedQuantizer
    tokens: Array
    answers: list[Answer]  # for the guesser, as the smoothed graph would have given them
    gets_guesser: bool


@contextmanager
def calibrated(
    model: ir.Model, config: DecoderConfig, plan: Plan, folders: Folders, meter: Meter
) -> Iterator[Calibrated]:
    """Until this context ends, an interrupted export can be resumed."""
    budget = Budget(model.graph, plan.scheme, plan.size, plan.sees)
    # A model that is too small for a guesser has little to say.
    wants_guesser = learning.wants_guesser(budget.bytes)
    given = (
        None
        if plan.text_file is None
        else read_tokens(plan.text_file, folders.tokenizer, config, plan.method)
    )
    files = [path.read_bytes() for path in _small_files(folders.work)]
    meter.begin("Reading weights", 0.012)
    with all_cores():
        key = fingerprint(model.graph, [__version__, plan, files, given is None or given.tolist()], meter)
    with open_journal(key, folders.scratch) as journal:
        answers: list[Answer] = []
        if given is None:
            writer = _CopyWriter(model, text_shape(config, plan.method), folders, meter)
            if wants_guesser:
                answers = journal.remember("answers", writer.answers)
            tokens = journal.remember("tokens", partial(writer.tokens, plan.start_token, answers))
            # The writer holds the copy, and so do ended requests that lie in cycles of references.
            del writer
            gc.collect()
        else:
            tokens = given
        gets_guesser = wants_guesser and plan.may_guess
        quantizer = CalibratedQuantizer(plan.scheme, plan.method, budget, journal)
        quantizer.calibrate(model.graph, tokens, folders.scratch, meter, 0.58 if gets_guesser else 0.9)
        head = next(node for node in model.graph if node.name == "lm_head")
        factors = quantizer.factors_of(head.inputs[0])
        answers = [answer.divided(factors) for answer in answers]
        yield Calibrated(quantizer, tokens, answers, gets_guesser)


def _small_files(work: Path) -> list[Path]:
    """The tokenizer and the settings."""
    return sorted(path for path in work.iterdir() if path.is_file() and ".onnx" not in path.name)


class _CopyWriter:
    """Writes text with an 8-bit copy of the float model. At 4 bits the text would turn to nonsense."""

    def __init__(self, model: ir.Model, shape: tuple[int, int], folders: Folders, meter: Meter) -> None:
        self._model = model
        self._shape = shape
        self._folders = folders
        self._meter = meter

    def answers(self) -> list[Answer]:
        engine = self._engine
        self._meter.begin("Sampling answers", 0.045)
        return learning.write_answers(engine, answered_tokens(self._shape), 1, self._meter.advance)

    def tokens(self, start_token: int | None, answers: list[Answer]) -> Array:
        engine = self._engine
        self._meter.begin("Sampling text", 0.07)
        answered = [token for answer in answers for token in answer.prompt[-_PROMPT_TOKENS:] + answer.tokens]
        return sample_tokens(engine, self._shape, start_token, answered, self._meter)

    @cached_property
    def _engine(self) -> Engine:
        self._meter.begin("Making a copy to sample from", 0.03)
        folder = self._folders.scratch / "copy"
        folder.mkdir()
        for path in _small_files(self._folders.work):
            shutil.copyfile(path, folder / path.name)
        copy = self._model.clone()
        with ModelStore(folder / "model.onnx") as store:
            quantize_weights(copy, store, Scheme(Rotated(8), table=Rotated(8)), meter=self._meter)
            add_step_io(copy, store)
            store.save(copy)
        runner = open_runner(open_folder(folder), {})
        sequence_tokens = pages_for(self._shape[1]) * PAGE_TOKENS
        fitting = max(
            _MOST_CACHE_BYTES // max(runner.bytes_per_token * sequence_tokens, 1), _FEWEST_SEQUENCES
        )
        # A template with a long opening makes an answer's sequence longer than those of calibration.
        pool_tokens = min(fitting, 2 * BATCH_SIZE) * sequence_tokens
        return Engine(runner, min(fitting, BATCH_SIZE), pool_tokens, prefix_mb=1)
