"""The size of a model's weights, which its files tell before it is opened."""

from pathlib import Path

from google.protobuf.message import DecodeError

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import model_file


def weight_bytes(path: Path) -> int:
    # This loads onnx, which running a model does not need.
    from catlass_ep._base.graph_files import data_files

    graph = model_file(path)
    try:
        return graph.stat().st_size + sum(data_files(graph).values())
    except DecodeError:
        raise InputError(f"{graph} is damaged, or is no ONNX file") from None
