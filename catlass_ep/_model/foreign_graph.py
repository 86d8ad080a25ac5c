"""For models that other tools exported: inspects the graph for facts that the config does not give."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from catlass_ep._base.graph_files import load_graph

# For each op that applies rotary embeddings, the index of its input cos_cache.
_COS_INPUT = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}


class GraphFacts(NamedTuple):
    rotary_switch: int | None  # longer sequences than this use a second table of rotary frequencies
    # The sliding window (0 for none) of each KV cache input that can be updated in place, because a single
    # GroupQueryAttention node reads it.
    windows: dict[str, int]


def read_facts(model: Path) -> GraphFacts:
    try:
        graph = load_graph(str(model)).graph
    except DecodeError:  # not ONNX, but perhaps onnxruntime's .ort format
        return GraphFacts(None, {})
    readers = Counter(name for node in graph.node for name in node.input)
    outputs = {value.name for value in graph.output}
    windows = {}
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        window = max([0, *(setting.i for setting in node.attribute if setting.name == "local_window_size")])
        for past, present in zip(node.input[3:5], node.output[1:3], strict=False):
            if readers[past] == 1 and present in outputs:
                # If another layer reads the updated cache, it may need tokens outside this node's window.
                windows[past] = 0 if readers[present] else window
    return GraphFacts(_rotary_switch(graph, model), windows)


def _rotary_switch(graph: onnx.GraphProto, model: Path) -> int | None:
    """Finds N in `If(Greater(sequence length, N))`, which chooses between two rotary tables."""
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        has_table = node.op_type in _COS_INPUT and len(node.input) > _COS_INPUT[node.op_type]
        if_node = producers.get(node.input[_COS_INPUT[node.op_type]]) if has_table else None
        condition = producers.get(if_node.input[0]) if if_node and if_node.op_type == "If" else None
        if condition and condition.op_type == "Greater" and condition.input[1] in constants:
            return int(onnx.numpy_helper.to_array(constants[condition.input[1]], str(model.parent)).item())
    return None
