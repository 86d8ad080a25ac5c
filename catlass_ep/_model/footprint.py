"""The size of a model's weights, which its files tell before it is opened."""

from pathlib import Path

from google.protobuf.message import DecodeError

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import model_file
from catlass_ep._model.graph_names import BLOCK_TABLE


def weight_bytes(path: Path) -> int:
    # This loads onnx, which running a model does not need.
    from catlass_ep._base.graph_files import data_files

    graph = model_file(path)
    try:
        return graph.stat().st_size + sum(data_files(graph).values())
    except DecodeError:
        raise InputError(f"{graph} is damaged, or is no ONNX file") from None


def is_paged(path: Path) -> bool:
    from catlass_ep._base.graph_files import load_graph

    return any(value.name == BLOCK_TABLE for value in load_graph(str(model_file(path))).graph.input)
