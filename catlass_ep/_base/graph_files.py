"""An ONNX file: its graphs, and the files beside it that hold its weights."""

import os
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from catlass_ep._base.cache import is_linked_entry, weights_root
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import inside


def load_graph(source: str | bytes) -> onnx.ModelProto:
    """Reads a path or serialized bytes, and leaves external weights on disk."""
    if isinstance(source, bytes):
        return onnx.load_from_string(source)
    return onnx.load(source, load_external_data=False)


def load_with_weights(path: Path) -> ir.Model:
    """External weights are read only when their numbers are asked for."""
    model = ir.load(path)
    ir.external_data.set_base_dir(model.graph, weights_root(path))
    return model


def subgraphs_of(node: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    """By the name of the attribute that holds each."""
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def nested_nodes(*nodes: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The nodes, and all in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs_of(node).values():
            yield from nested_nodes(*graph.node)


def nested_graphs(*nodes: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for node in nested_nodes(*nodes) for graph in subgraphs_of(node).values()]


def _external_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from (tensor for tensor in graph.initializer if tensor.external_data)
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.t.external_data:
            yield attribute.t
        yield from _external_tensors(attribute.g)


def _data_ranges(model: Path) -> Iterator[tuple[Path, int, int]]:
    """The file, the offset and the length of each external tensor."""
    root = weights_root(model)
    for tensor in _external_tensors(load_graph(str(model)).graph):
        place = {entry.key: entry.value for entry in tensor.external_data}
        location = place.get("location", "")
        path = inside(root, location) if root == model.parent else root / location
        yield path, int(place.get("offset", 0)), int(place.get("length", 0))


def data_files(model: Path) -> dict[Path, int]:
    """Each file of external weights, with the size that it must have at least."""
    needed: dict[Path, int] = {}
    for path, offset, length in _data_ranges(model):
        needed[path] = max(needed.get(path, 0), offset + length)
    return needed


def first_offset(model: Path, data_file: Path) -> int | None:
    """Where the model's tensors start in that file. None if it has none there."""
    return min((offset for path, offset, _ in _data_ranges(model) if path == data_file), default=None)


def check_data_files(model: Path) -> None:
    """Refuses a missing or truncated weights file by name, which onnxruntime's own error does not give."""
    for path, size in data_files(model).items():
        if not path.is_file() or path.stat().st_size < size:
            found = f"has {path.stat().st_size} bytes" if path.is_file() else "is missing"
            raise InputError(f"{path} {found}, but {model.name} needs {size} bytes of it") from None


def weights_folder(model: onnx.ModelProto, path: Path) -> Path:
    """Where onnxruntime must look for weights when it gets ``model``, read from ``path``, as bytes.

    From a path, onnxruntime follows links that end in the model's folder or beside the real model file, as
    those of the hub's cache do. From bytes it knows one folder only, so such links are resolved here.
    """
    if is_linked_entry(path.parent):
        return weights_root(path)
    home = path.parent.resolve()
    real_home = path.resolve().parent
    entries = [e for t in _external_tensors(model.graph) for e in t.external_data if e.key == "location"]
    targets = {name: (home / name).resolve() for name in {entry.value for entry in entries}}
    if not all(
        target.is_relative_to(home) or target.is_relative_to(real_home) for target in targets.values()
    ):
        return home
    folder = Path(os.path.commonpath([home, *(target.parent for target in targets.values())]))
    for entry in entries:
        entry.value = str(targets[entry.value].relative_to(folder))
    return folder
