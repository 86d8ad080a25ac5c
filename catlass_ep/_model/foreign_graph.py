"""What a graph by another tool says, and its config does not."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from catlass_ep._base.graph_files import load_graph

# The input that takes the table of cosines.
_COSINES = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}


class GraphFacts(NamedTuple):
    rotary_switch: int | None
    # The caches that one GroupQueryAttention alone reads and writes, which may be updated in place. Each
    # has its window here, or 0.
    windows: dict[str, int]


def read_facts(model: Path) -> GraphFacts:
    try:
        graph = load_graph(str(model)).graph
    except DecodeError:  # onnxruntime also has a format of its own
        return GraphFacts(None, {})
    readers = Counter(name for node in graph.node for name in node.input)
    outputs, windows = {value.name for value in graph.output}, {}
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        window = max([0, *(own.i for own in node.attribute if own.name == "local_window_size")])
        for past, present in zip(node.input[3:5], node.output[1:3], strict=False):
            if readers[past] == 1 and present in outputs:
                # Another layer that shares the cache may look further back.
                windows[past] = 0 if readers[present] else window
    return GraphFacts(_rotary_switch(graph, model), windows)


def _rotary_switch(graph: onnx.GraphProto, model: Path) -> int | None:
    """The N of `If(Greater(mask's length, N))`, by which the graph chooses between two rotary tables."""
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        has_table = node.op_type in _COSINES and len(node.input) > _COSINES[node.op_type]
        choice = producers.get(node.input[_COSINES[node.op_type]]) if has_table else None
        test = producers.get(choice.input[0]) if choice and choice.op_type == "If" else None
        if test and test.op_type == "Greater" and test.input[1] in constants:
            return int(onnx.numpy_helper.to_array(constants[test.input[1]], str(model.parent)).item())
    return None
