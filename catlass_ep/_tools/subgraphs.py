"""Sessions that tell the nodes in one branch of an If, a Loop or a Scan from those in another."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort

from catlass_ep._base.cache import WEIGHTS_FOLDER_KEY
from catlass_ep._base.graph_files import load_graph, subgraphs_of, weights_folder
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import create_session, model_source, node_records, open_session

CONTROL_FLOW = ("If", "Loop", "Scan")


class DistinctModel:
    """A model whose sessions have one record for each node.

    The provider knows a node by its name and its output, and two branches of an If often share both.
    So the values of such a model are renamed. Nodes keep their names, since rules refer to those.
    """

    def __init__(self, model: Any, checks_rules: bool = True) -> None:
        self._open = create_session if checks_rules else open_session
        self.source = model_source(model)
        self._weights_folder: Path | None = None
        self._is_renamed = False
        self.original_names: dict[str, str] = {}  # of the renamed values

    def open(
        self, options: Options | None, new_session_options: Callable[[], ort.SessionOptions]
    ) -> ort.InferenceSession:
        sess_options = new_session_options()
        if self._weights_folder:
            sess_options.add_session_config_entry(WEIGHTS_FOLDER_KEY, str(self._weights_folder))
        session = self._open(self.source, options, sess_options)
        if self._is_renamed or not any(record.op_type in CONTROL_FLOW for record in node_records(session)):
            return session
        del session
        self._rename()
        return self.open(options, new_session_options)

    def _rename(self) -> None:
        model = load_graph(self.source)
        if isinstance(self.source, str):
            self._weights_folder = weights_folder(model, Path(self.source))
        self.original_names = rename_apart(model.graph, _defined_names)
        self.source = bytes(model.SerializeToString())
        self._is_renamed = True


def rename_apart(graph: onnx.GraphProto, chosen: Callable[[onnx.GraphProto], list[str]]) -> dict[str, str]:
    """Gives the ``chosen`` values of each graph names that no other graph's have. The outermost stay.

    Returns the old names by the new ones.
    """
    taken: dict[str, str] = {}

    def rename(inner: onnx.GraphProto, new_names: dict[str, str]) -> None:
        for name in dict.fromkeys(chosen(inner)):
            new_names[name] = f"{name}#{len(taken)}" if name in taken else name
            taken[new_names[name]] = name
        for value in [*inner.input, *inner.initializer, *inner.value_info, *inner.output]:
            value.name = new_names.get(value.name, value.name)
        for node in inner.node:
            node.input[:] = [new_names.get(name, name) for name in node.input]
            node.output[:] = [new_names.get(name, name) for name in node.output]
            for subgraph in subgraphs_of(node).values():
                rename(subgraph, dict(new_names))

    rename(graph, {})
    return taken


def _defined_names(graph: onnx.GraphProto) -> list[str]:
    names = [value.name for value in [*graph.input, *graph.initializer]]
    return names + [name for node in graph.node for name in node.output if name]
