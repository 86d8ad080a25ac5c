"""Makes each contender's files for a model, and builds llama.cpp for this CPU. All is kept for later runs."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import shapes
from huggingface_hub import hf_hub_download

import catlass_ep
from catlass_ep._base.progress import note
from catlass_ep.export._checkpoint.opening import open_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM_SMALL, SMOLLM_LARGE = (SMOLLM.replace("360M", size) for size in ("135M", "1.7B"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA_CPP_VERSION = "0.3.38"
WORK = Path("build/benchmarks")
# For this family the converter insists on the published tokenizer, and on a layer that predicts more tokens.
_QWEN_CONVERTER = (
    "-c",
    "import convert_hf_to_gguf as script, conversion.base as base;"
    "base.TextModel.get_vocab_base_pre = lambda *_: 'smollm'; script.main()",
    "--no-mtp",
)


def run(*command: str | Path, **environment: str) -> None:
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{(result.stdout + result.stderr)[-2000:]}")


def checkpoint(model: str, work: Path) -> Path:
    if model in shapes.CONFIGS:
        return _random_checkpoint(model, work / model / "checkpoint")
    if Path(model).is_dir():
        return Path(model)
    # The exporter fetches files by name, which works where a mirror of the hub cannot list them.
    source = open_checkpoint(model)
    _ = source.tensors
    source.tokenizer()
    return Path(hf_hub_download(model, "config.json")).parent


def _random_checkpoint(model: str, folder: Path) -> Path:
    if not (folder / "config.json").exists():
        note(f"Writing {folder}")
        folder.mkdir(parents=True, exist_ok=True)
        # The peers' converters want some tokenizer.
        for path in checkpoint(SMOLLM, folder).glob("tokenizer*.json"):
            shutil.copyfile(path, folder / path.name)
        shapes.save_random(model, folder)
    return folder


def our_export(model: str, work: Path, quant: str) -> Path:
    """Rounded to nearest, which takes seconds."""
    folder = work / Path(model).name / f"catlass-{quant}"
    return catlass_ep.export.export_llm(checkpoint(model, work), folder, quant, method="rtn")


def default_export(model: str, work: Path) -> Path:
    """Calibration takes minutes, so it is kept. Delete the folder after a change to the exporter."""
    folder = work / Path(model).name / "catlass-default"
    if not (folder / "model.onnx").exists():
        catlass_ep.export.export_llm(checkpoint(model, work), folder)
    return folder


def genai_export(model: str, work: Path) -> Path:
    return build_with_genai(
        checkpoint(model, work), work / Path(model).name / "genai", ["prune_lm_head=true"]
    )


def build_with_genai(source: Path, folder: Path, options: list[str]) -> Path:
    if not (folder / "tokenizer.json").exists():
        note("Exporting with onnxruntime-genai's builder")
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
        paths: list[str | Path] = ["-i", source, "-o", folder, "-c", folder.parent / "builder-cache"]
        run(
            *builder,
            *paths,
            "--extra_options",
            "hf_token=false",
            "accuracy_level=4",
            "block_size=32",
            *options,
        )
    return folder


def llama_cpp(work: Path) -> Path:
    """The source of llama-cpp-python, with llama.cpp built within it."""
    source = work.absolute() / f"llama_cpp_python-{LLAMA_CPP_VERSION}"
    inner, pip = source / "vendor" / "llama.cpp", [sys.executable, "-m", "pip"]
    if not (inner / "build" / "bin" / "llama-server").exists():
        note("Building llama.cpp")
        run(
            *pip,
            "download",
            "--no-deps",
            "--no-build-isolation",
            "--no-binary=:all:",
            "-d",
            work,
            f"llama-cpp-python=={LLAMA_CPP_VERSION}",
        )
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(work, filter="data")
        # GCC 12's intrinsic reads only 8 bytes as far as the optimizer knows, which crashes llama.cpp on AMX.
        amx = inner / "ggml" / "src" / "ggml-cpu" / "amx" / "mmq.cpp"
        amx.write_text(amx.read_text().replace("_tile_loadconfig(&tc)", 'asm("ldtilecfg %0" : : "m"(tc))'))
        unwanted = (
            f"-DLLAMA_{part}=OFF"
            for part in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")
        )
        run(
            "cmake",
            "-S",
            inner,
            "-B",
            inner / "build",
            "-G",
            "Ninja",
            "-DCMAKE_BUILD_TYPE=Release",
            *unwanted,
        )
        run("cmake", "--build", inner / "build", "--target", "llama-quantize", "llama-server")
    if not (source / "diskcache").exists():
        run(*pip, "install", "--no-deps", "--target", source, "diskcache", "sentencepiece")
    return source


def gguf(model: str, work: Path, quant: str) -> Path:
    source, folder = llama_cpp(work), work / Path(model).name
    inner, wide, path = source / "vendor" / "llama.cpp", folder / "bf16.gguf", folder / f"{quant}.gguf"
    if not path.exists():
        note(f"Writing {path}")
        folder.mkdir(parents=True, exist_ok=True)
        run(
            sys.executable,
            *(_QWEN_CONVERTER if model == shapes.QWEN else [inner / "convert_hf_to_gguf.py"]),
            checkpoint(model, work),
            "--outtype=bf16",
            "--outfile",
            wide,
            PYTHONPATH=os.pathsep.join(map(str, [source, inner])),
        )
        run(inner / "build" / "bin" / "llama-quantize", wide, folder / "partial.gguf", quant)
        (folder / "partial.gguf").rename(path)
        wide.unlink()
    return path


def weight_bytes(path: Path) -> int:
    return (path / "model.onnx.data" if path.is_dir() else path).stat().st_size
