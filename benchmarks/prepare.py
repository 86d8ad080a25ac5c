"""Makes each contender's files for a model, and installs the peers. All is kept for later runs."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import family_shapes
import shapes
from huggingface_hub import hf_hub_download
from runtimes import import_llama_cpp

import catlass_ep
from catlass_ep._base.progress import note
from catlass_ep.export._checkpoint.opening import open_checkpoint

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM_SMALL, SMOLLM_LARGE = (SMOLLM.replace("360M", size) for size in ("135M", "1.7B"))
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LLAMA_CPP_VERSION = "0.3.38"
WORK = Path("build/benchmarks")
OPENVINO_PACKAGES = ("torch==2.13.0", "optimum-intel==2.4.0", "openvino-genai==2026.4.1.0", "nncf==3.4.0")
LEARNING_MINUTES = 20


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
        # genai's builder wants some tokenizer, and the families' vocabularies are too small for this one.
        if model not in family_shapes.CONFIGS:
            for path in checkpoint(SMOLLM, folder).glob("tokenizer*.json"):
                shutil.copyfile(path, folder / path.name)
        shapes.save_random(model, folder)
    return folder


def delete_sources(model: str, work: Path) -> None:
    """Frees the disk of a seeded model's weights in bf16, which are quick to write again."""
    shutil.rmtree(work / model / "checkpoint", ignore_errors=True)
    (work / model / "bf16.gguf").unlink(missing_ok=True)


def our_export(model: str, work: Path, quant: str) -> Path:
    """Rounded to nearest, which takes seconds."""
    folder = work / Path(model).name / f"catlass-{quant}"
    return catlass_ep.export.export_llm(checkpoint(model, work), folder, quant, method="rtn")


def default_export(model: str, work: Path) -> Path:
    """Calibration takes minutes, so it is kept. Delete the folder after a change to the exporter."""
    folder = work / Path(model).name / "catlass-default"
    if not (folder / "model.onnx").exists():
        # Seeded weights have nothing to calibrate.
        method = "rtn" if model in shapes.CONFIGS else "quick"
        source = checkpoint(model, work) if model in shapes.CONFIGS else model
        catlass_ep.export.export_llm(source, folder, method=method)
    return folder


def portable_export(model: str, work: Path, size: float) -> Path:
    folder = work / Path(model).name / f"catlass-portable-{size:g}"
    if not (folder / "model.onnx").exists():
        catlass_ep.export.export_llm(checkpoint(model, work), folder, portable=True, size=size)
    return folder


def learned_export(model: str, work: Path) -> Path:
    """A copy of the default export after `catlass-ep learn`."""
    folder = work / Path(model).name / "catlass-learned"
    if not folder.exists():
        unfinished = folder.with_name("catlass-learning")
        shutil.rmtree(unfinished, ignore_errors=True)
        shutil.copytree(default_export(model, work), unfinished)
        note(f"Learning for {LEARNING_MINUTES} minutes")
        run(sys.executable, "-m", "catlass_ep", "learn", unfinished, f"--minutes={LEARNING_MINUTES}")
        unfinished.rename(folder)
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


def openvino_python(work: Path) -> Path:
    """OpenVINO's exporter needs an older transformers than ours, so it has a venv of its own."""
    programs = work.absolute() / "openvino" / "bin"
    if not (programs / "optimum-cli").exists():
        note("Installing OpenVINO")
        run(sys.executable, "-m", "venv", programs.parent)
        run(programs / "pip", "install", *OPENVINO_PACKAGES)
        run(programs / "pip", "uninstall", "--yes", "torchvision")
        # This turns its telemetry off.
        run(programs / "opt_in_out", "--opt_out")
    return programs / "python"


def openvino_export(model: str, work: Path) -> Path:
    folder = work / Path(model).name / "openvino"
    if not folder.exists():
        note(f"Writing {folder}")
        source = checkpoint(model, work)
        hidden_size = json.loads((source / "config.json").read_text())["hidden_size"]
        group_size = 64 if hidden_size % 128 else 128
        exporter = openvino_python(work).with_name("optimum-cli")
        settings = f"--task text-generation-with-past --weight-format int4 --sym --group-size {group_size}"
        unfinished = folder.with_name("openvino-partial")
        run(exporter, "export", "openvino", "-m", source, *settings.split(), "--ratio=1.0", unfinished)
        unfinished.rename(folder)
    return folder


def llama_cpp(work: Path) -> Path:
    """The source of llama-cpp-python, with llama.cpp's library built within it."""
    source = work.absolute() / f"llama_cpp_python-{LLAMA_CPP_VERSION}"
    pip = [sys.executable, "-m", "pip"]
    if not source.exists():
        archive_path = Path(f"{source}.tar.gz")
        if not archive_path.exists():
            only_source = ["--no-deps", "--no-build-isolation", "--no-binary=:all:"]
            run(*pip, "download", *only_source, "-d", work, f"llama-cpp-python=={LLAMA_CPP_VERSION}")
        with tarfile.open(archive_path) as archive:
            archive.extractall(work, filter="data")
        # GCC 12's intrinsic reads only 8 bytes as far as the optimizer knows, which crashes llama.cpp on AMX.
        amx = source / "vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp"
        amx.write_text(amx.read_text().replace("_tile_loadconfig(&tc)", 'asm("ldtilecfg %0" : : "m"(tc))'))
    if not (source / "diskcache").exists():
        run(*pip, "install", "--no-deps", "--target", source, "diskcache", "sentencepiece")
    _build_llama_cpp(source, "llama", "libllama.so")
    return source


def llama_program(work: Path, name: str) -> Path:
    return _build_llama_cpp(llama_cpp(work), name, name)


def _build_llama_cpp(source: Path, target: str, file_name: str) -> Path:
    build = source / "vendor" / "llama.cpp" / "build"
    if not (build / "bin" / file_name).exists():
        note(f"Building {file_name}")
        unwanted = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")
        settings = ["-GNinja", "-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{part}=OFF" for part in unwanted)]
        run("cmake", "-S", build.parent, "-B", build, *settings)
        run("cmake", "--build", build, "--target", target)
    return build / "bin" / file_name


def gguf(model: str, work: Path, quant: str) -> Path:
    path = work / Path(model).name / f"{quant}.gguf"
    if not path.exists():
        note(f"Writing {path}")
        wide = bf16_gguf(model, work)
        unfinished = path.with_suffix(".partial")
        llama = import_llama_cpp(llama_cpp(work))
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
        if llama.llama_model_quantize(bytes(wide), bytes(unfinished), ctypes.byref(settings)):
            sys.exit(f"llama.cpp could not quantize {wide} to {quant}")
        unfinished.rename(path)
    return path


def bf16_gguf(model: str, work: Path) -> Path:
    """All of a model's formats come from this file."""
    path = work / Path(model).name / "bf16.gguf"
    if not path.exists():
        convert_to_gguf(model, work, path, *(["--seeded"] if model in shapes.CONFIGS else []))
    return path


def convert_to_gguf(model: str, work: Path, path: Path, *flags: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    source = llama_cpp(work)
    inner = source / "vendor" / "llama.cpp"
    imports = os.pathsep.join(map(str, [inner / "gguf-py", inner, source]))
    converter = Path(__file__).with_name("to_gguf.py")
    run(sys.executable, converter, checkpoint(model, work), unfinished, *flags, PYTHONPATH=imports)
    unfinished.rename(path)


def weight_bytes(path: Path) -> int:
    if path.is_dir():
        path = next(file for file in (path / "model.onnx.data", path / "openvino_model.bin") if file.exists())
    return path.stat().st_size
