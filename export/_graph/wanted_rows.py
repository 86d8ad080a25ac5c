"""Spares a prompt the layers that only read an earlier layer's cache, as Gemma 4's later ones do.

No state depends on those layers, so they need to run only for the tokens that get logits.
"""

import onnx_ir as ir

from catlass_ep._model.graph_names import LOGITS_ROWS
from catlass_ep.custom_ops import shared_attention
from catlass_ep.export._graph.builder import LOGITS_AXIS, TOKEN_AXIS, GraphBuilder, dims_of, plain_dims


def choose_rows_early(builder: GraphBuilder) -> None:
    """Moves the choice of rows in a paged graph up to the last nodes that a state depends on."""
    graph = builder.graph
    if not any(node.op_type == shared_attention.name for node in graph):
        return
    rows = next(value for value in graph.inputs if value.name == LOGITS_ROWS)
    for node, _ in list(rows.uses()):
        (chosen,) = node.outputs
        assert node.inputs[0] is not None
        chosen.replace_all_uses_with(node.inputs[0])
        graph.remove(node, safe=True)

    for_states = _ancestors(list(graph.outputs)[1:])
    gathered: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node not in for_states]:
        for index, value in enumerate(node.inputs):
            if value and _has_all_tokens(value):
                if value not in gathered:
                    dims = [LOGITS_AXIS, *dims_of(value)[1:]]
                    gathered[value] = builder.stock("Gather", f"{value.name}.wanted", value, rows, dims=dims)
                node.replace_input_with(index, gathered[value])
        for value in filter(_has_all_tokens, node.outputs):
            value.shape = ir.Shape([LOGITS_AXIS, *dims_of(value)[1:]])
        if node.op_type == shared_attention.name:
            port = [port.name for port in shared_attention.inputs].index("rows")
            node.resize_inputs(port + 1)
            node.replace_input_with(port, rows)
    graph.sort()


def _has_all_tokens(value: ir.Value) -> bool:
    return plain_dims(value)[:1] == [TOKEN_AXIS]


def _ancestors(values: list[ir.Value]) -> set[ir.Node]:
    nodes: set[ir.Node] = set()
    while values:
        node = values.pop().producer()
        if node is not None and node not in nodes:
            nodes.add(node)
            values += filter(None, node.inputs)
    return nodes
