"""Tells an encoder's folder from a language model's, and finds its graph."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import inside, read_json_if_present
from catlass_ep._model.folder import GENAI_CONFIG, folder_of, is_our_export

# sentence-transformers lists a model's pooling and its other steps in this file.
MODULES = "modules.json"
# Of several graphs, the first is taken. Floats come first: they lose nothing, and `weights` can round them.
GRAPH_NAMES = tuple(
    f"{place}model{precision}.onnx"
    for precision in ("", "_optimized", "_fp16", "_quantized", "_int8")
    for place in ("", "onnx/")
)


class EncoderFiles(NamedTuple):
    folder: Path  # of the tokenizer and the configs
    graph: Path


def class_of(config: Mapping[str, Any]) -> str:
    """The name of the class of transformers that saved the model, or an empty string."""
    classes = config.get("architectures")
    return str(classes[0]) if classes and isinstance(classes, list) else ""


def has_generating_class(config: Mapping[str, Any]) -> bool:
    return class_of(config).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))


def holds_encoder(path: Path) -> bool:
    """For a folder, or a graph in one."""
    folder = _folder_of(path) if path.is_file() else path
    if (folder / GENAI_CONFIG).is_file():
        return False
    if is_our_export(folder / "model.onnx") or (folder / MODULES).is_file():
        return True
    config = read_json_if_present(folder / "config.json")
    return bool(class_of(config)) and not has_generating_class(config)


def encoder_files(path: Path, file: str | None = None) -> EncoderFiles:
    """``path`` is a graph or a folder, and ``file`` may name a graph within that folder."""
    if path.is_file():
        if file is not None:
            raise InputError(f"file is {file!r}, but {path} is a file already")
        return EncoderFiles(_folder_of(path), path)
    if file is not None and inside(path, file).is_file():
        return EncoderFiles(path, inside(path, file))
    graphs = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
    if not graphs:
        raise InputError(f"{path} is no exported model; export it first: catlass-ep export {path} OUT")
    names = ", ".join(graph.relative_to(path).as_posix() for graph in graphs)
    if file is not None:
        raise InputError(f"{path} has no {file}, only {names}")
    usual = [path / name for name in GRAPH_NAMES if path / name in graphs]
    if not usual and len(graphs) > 1:
        raise InputError(f"{path} has the graphs {names}; give the path of one")
    graph = (usual or graphs)[0]
    return EncoderFiles(_folder_of(graph), graph)


def _folder_of(graph: Path) -> Path:
    """Some models repeat their config in onnx/, but keep sentence-transformers' files only above it."""
    above = graph.parent.parent
    return above if graph.parent.name == "onnx" and (above / MODULES).is_file() else folder_of(graph)
