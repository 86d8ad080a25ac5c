"""Something to run a model on, for profiling and tuning."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from catlass_ep._decoder import Context, Decoder
from catlass_ep._errors import InputError, plain_ort_errors
from catlass_ep._model_folder import open_folder
from catlass_ep._session import Options, create_session, quiet_session_options
from catlass_ep._timing import random_prompt

Feeds = dict[str, npt.NDArray[Any]]
# Each phase runs the model once. A phase that comes later may build on the one before it.
Phases = dict[str, Callable[[], object]]

_DEFAULT_SIZE = 128
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def model_file(model: Path) -> Path:
    return open_folder(model).model if model.is_dir() else model


@dataclass(frozen=True)
class Workload:
    """A decoder gets a prefill and one decode step. Any other model gets the given or generated inputs."""

    model: Path
    prefill: int = _DEFAULT_SIZE
    inputs: str | None = None
    sizes: dict[str, int] | None = None

    def open(self, options: Options) -> tuple[ort.InferenceSession, Phases]:
        folder = self.model if self.model.is_dir() else self.model.parent
        is_decoder = (folder / "genai_config.json").exists() and model_file(folder) == model_file(self.model)
        if is_decoder and self.inputs is None and not self.sizes:
            return self._open_decoder(Decoder(open_folder(folder), options))
        session = create_session(model_file(self.model), options, quiet_session_options())
        feeds = _generate(session, self.sizes or {}) if self.inputs is None else _load(self.inputs)

        def run() -> None:
            with plain_ort_errors(
                f"{self.model}, on {self.inputs or 'generated inputs (see --inputs and --dim)'}"
            ):
                try:
                    session.run(None, feeds)
                except ValueError as error:  # how onnxruntime reports missing inputs
                    raise RuntimeError(error) from None

        return session, {"run": run}

    def _open_decoder(self, decoder: Decoder) -> tuple[ort.InferenceSession, Phases]:
        if self.prefill >= decoder.folder.context:
            raise InputError(
                f"--prefill is {self.prefill}, but the model's context holds {decoder.folder.context}"
            )
        prompt = random_prompt(self.prefill, decoder.folder.vocabulary)
        context = Context(decoder, self.prefill + 1)

        def prefill() -> None:
            context.clear()
            context.last_logits(prompt)

        return decoder.session, {
            f"prefill {self.prefill}": prefill,
            "decode": lambda: context.last_logits(prompt[:1]),
        }


def _load(path: str) -> Feeds:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as an .npz file of arrays: {error}") from None


def _generate(session: ort.InferenceSession, sizes: dict[str, int]) -> Feeds:
    """Floats are normal, masks are ones, and other integers 0 or 1, which any table of two rows accepts."""
    known = {size for value in session.get_inputs() for size in value.shape if isinstance(size, str)}
    if unknown := set(sizes) - known:
        raise InputError(
            f"the model has no dynamic size '{min(unknown)}'; it has {', '.join(sorted(known)) or 'none'}"
        )
    random, feeds = np.random.default_rng(0), {}
    for value in session.get_inputs():
        shape = [
            size
            if isinstance(size, int)
            else sizes.get(size, 1 if axis == 0 < len(value.shape) - 1 else _DEFAULT_SIZE)
            for axis, size in enumerate(value.shape)
        ]
        name = value.type.removeprefix("tensor(").removesuffix(")")
        if name in ("float", "double", "float16"):
            feeds[value.name] = random.standard_normal(shape).astype(_NUMPY_NAMES.get(name, name))
        elif name == "bool" or (name.removeprefix("u") in ("int8", "int16", "int32", "int64")):
            feeds[value.name] = random.integers(int("mask" in value.name), 2, shape).astype(name)
        else:
            raise InputError(f"cannot generate input '{value.name}', a {value.type}; give --inputs")
    return feeds
