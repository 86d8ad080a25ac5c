"""What a graph by onnxruntime-genai's builder says and its genai_config.json does not."""

from pathlib import Path

import onnx

from catlass_ep._base.graph_files import load_graph

# The input that takes the table of cosines.
_COSINES = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}


def rotary_switch(model: Path) -> int | None:
    """The N of `If(Greater(mask's length, N))`, by which the graph chooses between two rotary tables."""
    graph = load_graph(str(model)).graph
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
