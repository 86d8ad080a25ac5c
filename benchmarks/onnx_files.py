"""Makes the ONNX files that people commonly run, with optimum and onnxruntime's quantizers.

All is kept for later runs. Whisper's inputs are spoken by the program espeak-ng.
"""

import argparse
import logging
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx_feeds
import prepare
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from turns import stock_session

from catlass_ep._base.progress import note

OPTIMUM_PACKAGES = ("torch==2.13.0", "optimum-onnx[onnxruntime]==0.1.*", "scikit-image")
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"


@dataclass(frozen=True)
class Source:
    hub_id: str
    task: str  # as optimum names it
    files: tuple[str, ...]  # besides the config and the weights


_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_PROCESSOR = ("preprocessor_config.json",)
SOURCES = {
    "minilm": Source("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction", _TOKENIZER),
    "bert": Source("google-bert/bert-base-uncased", "feature-extraction", _TOKENIZER),
    "whisper": Source(
        "openai/whisper-base",
        "automatic-speech-recognition-with-past",
        (*_TOKENIZER, *_PROCESSOR, "generation_config.json"),
    ),
    "vit": Source("google/vit-base-patch16-224", "image-classification", _PROCESSOR),
    "modernbert": Source("answerdotai/ModernBERT-base", "feature-extraction", _TOKENIZER),
    "resnet": Source("microsoft/resnet-50", "image-classification", _PROCESSOR),
}
# These also get a static QDQ file.
CALIBRATED = ("minilm", "vit", "resnet")


def optimum_python(work: Path) -> Path:
    """optimum needs an older transformers than ours, so it has a venv of its own."""
    programs = work.absolute() / "optimum" / "bin"
    if not (programs / "optimum-cli").exists():
        note("Installing optimum")
        prepare.run(sys.executable, "-m", "venv", programs.parent)
        prepare.run(programs / "pip", "install", *OPTIMUM_PACKAGES)
    return programs / "python"


def float_folder(model: str, work: Path) -> Path:
    folder = work / "onnx" / model
    if not folder.exists():
        note(f"Writing {folder}")
        source = SOURCES[model]
        # Files are fetched by name, which works where a mirror of the hub cannot list them.
        paths = [
            hf_hub_download(source.hub_id, name)
            for name in ("config.json", "model.safetensors", *source.files)
        ]
        checkpoint = Path(paths[0]).parent
        unfinished = folder.with_name(f"{model}-partial")
        script = Path(__file__).with_name("optimum_export.py")
        prepare.run(optimum_python(work), script, checkpoint, source.task, unfinished)
        for name in source.files:
            shutil.copyfile(checkpoint / name, unfinished / name)
        for half_of_merged in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
            (unfinished / half_of_merged).unlink(missing_ok=True)
        unfinished.rename(folder)
    return folder


def dynamic_file(float_file: Path) -> Path:
    path = float_file.with_stem(f"{float_file.stem}_quantized")
    if not path.exists():
        note(f"Writing {path}")
        unfinished = path.with_suffix(".partial")
        quantization.quantize_dynamic(float_file, unfinished, extra_options={"EnableSubgraph": True})
        unfinished.rename(path)
    return path


class _Calibration(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, float_file: Path) -> None:
        session = stock_session(str(float_file), 1)
        if (float_file.parent / "samples.npy").exists():
            self._feeds = iter(onnx_feeds.samples(session, float_file.parent))
        else:
            passage = onnx_feeds.passages(session, float_file.parent, 1, 128)
            self._feeds = iter([passage, *onnx_feeds.sentences(session, float_file.parent)])

    def get_next(self) -> onnx_feeds.Feeds | None:
        return next(self._feeds, None)


def qdq_file(float_file: Path) -> Path:
    """A transformer gets only its products quantized, since its norms and masks do not survive 8 bits."""
    path = float_file.with_stem(f"{float_file.stem}_qdq")
    if not path.exists():
        note(f"Writing {path}")
        unfinished = path.with_suffix(".partial")
        ops = None if float_file.parent.name == "resnet" else ["MatMul", "Gemm", "Conv"]
        calibration = _Calibration(float_file)
        quantization.quantize_static(
            float_file, unfinished, calibration, op_types_to_quantize=ops, per_channel=True
        )
        unfinished.rename(path)
    return path


def kokoro_folder(work: Path) -> Path:
    """The published float and dynamic int8 files."""
    folder = work / "onnx" / "kokoro"
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("onnx/model.onnx", "onnx/model_quantized.onnx", "tokenizer.json"):
        link = folder / Path(name).name
        if not link.exists():
            link.symlink_to(hf_hub_download(KOKORO, name))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=prepare.WORK, help="where the files are kept")
    work = parser.parse_args().work
    logging.disable(logging.WARNING)
    kokoro_folder(work)
    for model in SOURCES:
        for name in ["encoder_model", "decoder_model_merged"] if model == "whisper" else ["model"]:
            dynamic_file(float_folder(model, work) / f"{name}.onnx")
    for model in CALIBRATED:
        qdq_file(float_folder(model, work) / "model.onnx")


if __name__ == "__main__":
    main()
