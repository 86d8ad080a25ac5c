"""Gives a paged graph the optional inputs and the further outputs of a step (see _engine/step.py)."""

import numpy as np
import onnx_ir as ir

from catlass_ep._model import graph_names as names
from catlass_ep.custom_ops import latent_append, paged_attention, quant_embedding, shared_attention
from catlass_ep.export._graph.builder import LOGITS_AXIS, GraphBuilder, dims_of
from catlass_ep.export._output.store import ModelStore

_ATTENTION_OPS = {op.name: op for op in (paged_attention, shared_attention, latent_append)}


def add_step_io(model: ir.Model, store: ModelStore) -> None:
    """While the new inputs are empty, as they are by default, the graph computes what it did before."""
    graph = model.graph
    builder = GraphBuilder(store, "fp32")
    builder.graph = graph
    inputs = {value.name: value for value in graph.inputs}

    def optional(name: str, dtype: type[np.generic], *sizes: int) -> ir.Value:
        # An initializer that is also an input is an optional input with a default.
        value = builder.constant(name, np.zeros((0, *sizes), dtype))
        value.shape = ir.Shape([f"given_{name}", *sizes])
        graph.inputs.append(value)
        return value

    attention = [node for node in graph if node.op_type in _ATTENTION_OPS]
    # A graph with learned positions has that input already, and no rotary embedding.
    ports = {} if names.POSITIONS in inputs else {"positions": optional(names.POSITIONS, np.int64)}
    # Only plain attention can follow a tree. Any other mixer has a state of another shape or kind.
    presents = {state.producer() for state in graph.outputs[1:]}
    if all(node and node.op_type == paged_attention.name for node in presents):
        ports["parents"] = optional(names.PARENTS, np.int64)
    for node in attention:
        port_names = [port.name for port in _ATTENTION_OPS[node.op_type].inputs]
        for port, value in ports.items():
            node.resize_inputs(max(len(node.inputs), port_names.index(port) + 1))
            node.replace_input_with(port_names.index(port), value)

    look_up = next(node for node in graph if node.op_type == quant_embedding.name)
    from_table = look_up.outputs[0]
    users = list(from_table.uses())
    hidden = dims_of(from_table)[-1]
    rows = optional(names.EMBEDDING_ROWS, np.int64, 1)
    given = optional(names.GIVEN_EMBEDDINGS, np.float32, hidden)
    embedded = builder.stock("ScatterND", "given_embeddings", from_table, rows, given)
    for user, index in users:
        user.replace_input_with(index, embedded)

    head = next(node for node in graph if node.name == "lm_head")
    chosen = builder.stock(
        "Gather", "token_embeddings", embedded, inputs[names.LOGITS_ROWS], dims=[LOGITS_AXIS, hidden]
    )
    for name, output in {names.HIDDEN_STATES: head.inputs[0], names.TOKEN_EMBEDDINGS: chosen}.items():
        assert output is not None
        output.name = name
        graph.outputs.append(output)
    graph.sort()
