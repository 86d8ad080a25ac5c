"""The size of a model's weights, which its files tell before it is opened."""

from pathlib import Path

from google.protobuf.message import DecodeError

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import VISION_GRAPH, is_our_export, model_file
from catlass_ep._model.graph_names import BLOCK_TABLE


def weight_bytes(path: Path) -> int:
    # This loads onnx, which running a model does not need.
    from catlass_ep._base.graph_files import data_files

    graph = model_file(path)
    # A vision graph may be loaded at any time.
    graphs = filter(Path.is_file, [graph, graph.with_name(VISION_GRAPH)]) if is_our_export(graph) else [graph]
    try:
        return sum(each.stat().st_size + sum(data_files(each).values()) for each in graphs)
    except DecodeError:
        raise InputError(f"{graph} is damaged, or is no ONNX file") from None


def is_paged(path: Path) -> bool:
    from catlass_ep._base.graph_files import load_graph

    return any(value.name == BLOCK_TABLE for value in load_graph(str(model_file(path))).graph.input)
