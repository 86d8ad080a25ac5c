"""What a model's files tell before it is opened: its kind, and the size of its weights."""

from pathlib import Path

from google.protobuf.message import DecodeError

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import GENAI_CONFIG, is_our_export, model_file


def is_language_model(path: Path) -> bool:
    return (path / GENAI_CONFIG).is_file() or not is_our_export(path / "model.onnx")


def weight_bytes(path: Path) -> int:
    # This loads onnx, which running a model does not need.
    from catlass_ep._base.graph_files import data_files

    graph = model_file(path)
    try:
        return graph.stat().st_size + sum(data_files(graph).values())
    except DecodeError:
        raise InputError(f"{graph} is damaged, or is no ONNX file") from None
