"""How far each way to run a graph is from the CPU provider on the float file, on real inputs."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_feeds
from onnx_subjects import (
    BF16,
    DYNAMIC,
    FLOAT,
    INT4,
    INT8,
    QDQ,
    STOCK_DYNAMIC,
    STOCK_FLOAT,
    STOCK_QDQ,
    Inputs,
    Sessions,
    Subject,
    Way,
)
from report import Targets, print_markdown

MOST_FLOAT_ERROR = 1e-4
MOST_SHARE_OF_DYNAMIC_ERROR = 0.25
LOWEST_COSINE = 0.999
# Quantizing turns a last-bit difference into a flipped code, even between two settings of the CPU provider.
# So on a quantized file each provider is judged by its distance from the float file's output.
MOST_ERROR_RATIO = 1.2

_COLUMNS = {
    FLOAT: "Float",
    BF16: "`bf16`",
    INT8: "`int8`",
    INT4: "`int4`",
    STOCK_DYNAMIC: "Dynamic int8, CPU EP",
    DYNAMIC: "Dynamic int8, ours",
    STOCK_QDQ: "QDQ, CPU EP",
    QDQ: "QDQ, ours",
}
_COSINE_WAYS = (BF16, INT8, INT4, STOCK_DYNAMIC)


def _relative_error(found: list[Any], expected: list[Any]) -> float:
    squared_error = sum(
        np.square(a - b, dtype=np.float64).sum() for a, b in zip(found, expected, strict=True)
    )
    return float(np.sqrt(squared_error / sum(np.square(b, dtype=np.float64).sum() for b in expected)))


def _lowest_cosine(found: list[Any], expected: list[Any]) -> float:
    """Between sentence vectors, which are the means over the tokens."""

    def unit_vectors(outputs: list[Any]) -> Any:
        vectors = np.concatenate([output.mean(1, dtype=np.float64) for output in outputs])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return float((unit_vectors(found) * unit_vectors(expected)).sum(1).min())


class AccuracyReport:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._errors: list[list[str]] = []
        self._cosines: list[list[str]] = []
        self._transcripts: list[list[str]] = []

    def measure(self, subject: Subject, sessions: Sessions, inputs: Inputs) -> None:
        if not inputs.checked:
            return
        outputs = {
            way: [session.run(None, feeds)[0] for feeds in inputs.checked]
            for way, session in sessions.items()
        }
        errors = {way: _relative_error(found, outputs[STOCK_FLOAT]) for way, found in outputs.items()}
        self._errors.append(
            [subject.name, *(f"{errors[way]:.2g}" if way in errors else "" for way in _COLUMNS)]
        )
        self._judge_errors(subject, errors)
        if subject.is_text:
            cosines = {way: _lowest_cosine(outputs[way], outputs[STOCK_FLOAT]) for way in _COSINE_WAYS}
            self._cosines.append([subject.name, *(f"{cosine:.5f}" for cosine in cosines.values())])
            case = f"{subject.name}: cosine with `weights=int8`"
            self._targets.add(
                case, f"{cosines[INT8]:.5f}", f"at least {LOWEST_COSINE}", cosines[INT8] >= LOWEST_COSINE
            )

    def _judge_errors(self, subject: Subject, errors: dict[Way, float]) -> None:
        case = f"{subject.name}: error"
        is_exact = errors[FLOAT] <= MOST_FLOAT_ERROR
        self._targets.add(f"{case} in float", f"{errors[FLOAT]:.1g}", f"at most {MOST_FLOAT_ERROR}", is_exact)
        if subject.int8_target:
            share = errors[INT8] / errors[STOCK_DYNAMIC]
            self._targets.at_most(f"{case} of `int8` over dynamic int8's", share, MOST_SHARE_OF_DYNAMIC_ERROR)
        for way in (DYNAMIC, QDQ):
            if way in errors:
                ratio = errors[way] / errors[Way(way.file)]
                self._targets.at_most(
                    f"{case} on the {way.file} file over the CPU EP's", ratio, MOST_ERROR_RATIO
                )

    def transcribe(self, folder: Path, threads: int) -> None:
        """With both of Whisper's graphs on the CPU provider, and then with `weights=int8`."""
        texts = []
        for way in (STOCK_FLOAT, INT8):
            encoder = way.open(folder / "encoder_model.onnx", threads)
            decoder = way.open(folder / "decoder_model_merged.onnx", threads)
            encoded = [encoder.run(None, sound)[0] for sound in onnx_feeds.samples(encoder, folder)]
            texts.append([onnx_feeds.WhisperDecoding(decoder, folder, one).transcript() for one in encoded])
        self._transcripts = [list(pair) for pair in zip(*texts, strict=True)]
        changed = sum(theirs != ours for theirs, ours in self._transcripts)
        self._targets.add("Whisper-base: transcripts that `int8` changes", str(changed), "0", changed == 0)

    def print(self) -> None:
        print("\nThe relative error of the first output, against the CPU provider on the float file.")
        print_markdown(["Model", *_COLUMNS.values()], self._errors)
        if self._cosines:
            print("\nThe lowest cosine of a sentence's vector with the float file's.")
            print_markdown(["Model", *(_COLUMNS[way] for way in _COSINE_WAYS)], self._cosines)
        if self._transcripts:
            print_markdown(["Whisper-base in float", "With `weights=int8`"], self._transcripts)
