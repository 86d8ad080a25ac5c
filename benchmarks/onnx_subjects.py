"""The graphs that existing_models.py measures, their inputs, and the ways to run each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx_feeds
import onnx_files
import onnxruntime as ort
from onnx_feeds import Feeds
from turns import stock_session

import catlass_ep
from catlass_ep._provider.session import quiet_session_options

_DECODED_TOKENS = 8


@dataclass(frozen=True)
class Way:
    file: str  # "float", "dynamic" or "QDQ"
    weights: str | None = None  # our option; without it, the CPU provider runs alone

    def open(self, path: Path, threads: int) -> ort.InferenceSession:
        if self.weights is None:
            return stock_session(str(path), threads)
        options = {"threads": str(threads), "weights": self.weights}
        return catlass_ep.create_session(path, options, quiet_session_options())


STOCK_FLOAT = Way("float")
STOCK_DYNAMIC = Way("dynamic")
STOCK_QDQ = Way("QDQ")
FLOAT = Way("float", "stored")
INT8 = Way("float", "int8")
BF16 = Way("float", "bf16")
INT4 = Way("float", "int4")
DYNAMIC = Way("dynamic", "stored")
QDQ = Way("QDQ", "stored")
Sessions = dict[Way, ort.InferenceSession]


@dataclass(frozen=True)
class Inputs:
    timed: dict[str, Feeds]  # by their names in the tables; the first is the most usual
    checked: list[Feeds]


def _text_inputs(session: ort.InferenceSession, folder: Path) -> Inputs:
    passages = partial(onnx_feeds.passages, session, folder)
    timed = {
        "128 tokens": passages(1, 128),
        "16 tokens": passages(1, 16),
        "512 tokens": passages(1, 512),
        "8 x 128 tokens": passages(8, 128),
    }
    return Inputs(timed, [*onnx_feeds.sentences(session, folder), passages(2, 256)])


def _image_inputs(session: ort.InferenceSession, folder: Path) -> Inputs:
    photos = onnx_feeds.samples(session, folder)
    return Inputs({"1 image": photos[0], f"{len(photos)} images": onnx_feeds.stacked(photos)}, photos)


def _sound_inputs(session: ort.InferenceSession, folder: Path) -> Inputs:
    sounds = onnx_feeds.samples(session, folder)
    return Inputs({"30 seconds": sounds[0]}, sounds[:2])


def _step_inputs(decoder: ort.InferenceSession, folder: Path) -> Inputs:
    encoder = stock_session(str(folder / "encoder_model.onnx"), 2)
    (encoded,) = encoder.run(None, onnx_feeds.stacked(onnx_feeds.samples(encoder, folder)))

    def steps(sounds: int) -> list[Feeds]:
        decoding = onnx_feeds.WhisperDecoding(decoder, folder, encoded[:sounds])
        feeds = [dict(decoding.feeds)]
        for _ in range(_DECODED_TOKENS):
            decoding.step()
            feeds.append(dict(decoding.feeds))
        return feeds

    single = steps(1)
    return Inputs({"1 sequence": single[-1], f"{len(encoded)} sequences": steps(len(encoded))[-1]}, single)


def _phoneme_inputs(_: ort.InferenceSession, folder: Path) -> Inputs:
    """Nothing is checked, since the graph draws random noise."""
    return Inputs({"1 sentence": onnx_feeds.phonemes(folder)}, [])


@dataclass(frozen=True)
class Subject:
    name: str
    model: str  # a value of --model
    inputs: Callable[[ort.InferenceSession, Path], Inputs]
    int8_target: float | None = 3  # None for a model that only must lose nothing
    stem: str = "model"

    @property
    def is_raced_with_openvino(self) -> bool:
        """OpenVINO cannot compile the If of a merged decoder."""
        return bool(self.int8_target) and "merged" not in self.stem

    @property
    def is_text(self) -> bool:
        return self.inputs is _text_inputs

    def files(self, work: Path) -> dict[str, Path]:
        """By the names that a Way has for them. Makes any that are not there yet."""
        is_published = self.model == "kokoro"
        folder = onnx_files.kokoro_folder(work) if is_published else onnx_files.float_folder(self.model, work)
        path = folder / f"{self.stem}.onnx"
        files = {"float": path, "dynamic": onnx_files.dynamic_file(path)}
        if self.model in onnx_files.CALIBRATED:
            files["QDQ"] = onnx_files.qdq_file(path)
        return files

    def open(self, files: dict[str, Path], threads: int) -> Sessions:
        ways = [STOCK_FLOAT, FLOAT, INT8, STOCK_DYNAMIC, DYNAMIC, STOCK_QDQ, QDQ]
        if self.int8_target:
            ways += [BF16, INT4]
        return {way: way.open(files[way.file], threads) for way in ways if way.file in files}


SUBJECTS = [
    Subject("all-MiniLM-L6-v2", "minilm", _text_inputs),
    Subject("BERT-base", "bert", _text_inputs),
    Subject("ModernBERT-base", "modernbert", _text_inputs),
    Subject("ViT-base", "vit", _image_inputs),
    Subject("Whisper-base, encoder", "whisper", _sound_inputs, 2.6, "encoder_model"),
    Subject("Whisper-base, decode step", "whisper", _step_inputs, 2.6, "decoder_model_merged"),
    Subject("ResNet-50", "resnet", _image_inputs, None),
    Subject("Kokoro", "kokoro", _phoneme_inputs, None),
]
