"""Gives a paged graph the optional inputs and the further outputs of a step (see _engine/step.py)."""

from functools import partial

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep._model import graph_names as names
from catlass_ep.custom_ops import (
    OPS,
    causal_conv,
    latent_append,
    linear_attention,
    paged_attention,
    shared_attention,
)
from catlass_ep.export._graph.builder import LOGITS_AXIS, GraphBuilder, dims_of
from catlass_ep.export._graph.embeddings import embedding_nodes
from catlass_ep.export._graph.wanted_rows import choose_rows_early
from catlass_ep.export._output.store import ModelStore

_ATTENTION_OPS = (paged_attention.name, shared_attention.name, latent_append.name)
_RECURRENT_OPS = (causal_conv.name, linear_attention.name)
_SLOTS_AXIS = "guess_slots"


def add_step_io(model: ir.Model, store: ModelStore) -> None:
    """While the new inputs are empty, as they are by default, the graph computes what it did before."""
    graph = model.graph
    builder = _builder_on(graph, store)
    choose_rows_early(builder)
    inputs = {value.name: value for value in graph.inputs}
    optional = partial(_optional_input, builder)
    # A graph with learned positions has that input already, and no rotary embedding.
    ports = {} if names.POSITIONS in inputs else {"positions": optional(names.POSITIONS, np.int64)}
    mixers = [state.producer() for state in graph.outputs[1:]]
    recurrent = [node for node in mixers if node and node.op_type in _RECURRENT_OPS]
    can_branch = all(node and node.op_type in (paged_attention.name, *_RECURRENT_OPS) for node in mixers)
    if can_branch:
        ports["parents"] = optional(names.PARENTS, np.int64)
    for node in graph:
        if node.op_type in _ATTENTION_OPS:
            _connect(node, ports)
    if can_branch and recurrent:
        guess_ports = {
            "parents": ports["parents"],
            "guess_counts": optional(names.GUESS_COUNTS, np.int64),
            "accepted": optional(names.ACCEPTED, np.int64, _SLOTS_AXIS),
        }
        for node in recurrent:
            name = names.guesses_of(str(OPS[node.op_type].site(node).inputs["past"].name))
            saved = optional(name, np.float32, _SLOTS_AXIS, _saved_width(node))
            _connect(node, guess_ports | {"past_guesses": saved})
            graph.outputs.append(_add_guess_output(node, saved))

    embedded = embedding_nodes(graph)[-1].outputs[0]
    hidden = dims_of(embedded)[-1]
    # The layer for further tokens has that input already, for its hidden states.
    if names.GIVEN_EMBEDDINGS not in inputs:
        users = list(embedded.uses())
        rows = optional(names.EMBEDDING_ROWS, np.int64, 1)
        given = optional(names.GIVEN_EMBEDDINGS, np.float32, hidden)
        embedded = builder.stock("ScatterND", "given_embeddings", embedded, rows, given)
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


def add_image_inputs(model: ir.Model, store: ModelStore, sees_ahead: str, pair_axes: Array | None) -> None:
    """Further optional inputs, for a decoder that treats an image's tokens otherwise than a text's.

    They see each other in the layers that ``sees_ahead`` names: none, the windowed ones, or all.
    """
    builder = _builder_on(model.graph, store)
    attentions = [node for node in model.graph if node.op_type in _ATTENTION_OPS]
    if sees_ahead != "none":
        ahead = _optional_input(builder, names.AHEAD, np.int64)
        for node in attentions:
            if sees_ahead == "all" or node.attributes.get_int("window"):
                _connect(node, {"ahead": ahead})
    if pair_axes is not None:
        places = _optional_input(builder, names.PLACES, np.int64, 2)
        for node in attentions:
            _connect(node, {"places": places, "pair_axes": builder.constant("pair_axes", pair_axes)})


def _builder_on(graph: ir.Graph, store: ModelStore) -> GraphBuilder:
    builder = GraphBuilder(store, "fp32")
    builder.graph = graph
    return builder


def _optional_input(builder: GraphBuilder, name: str, dtype: type[np.generic], *sizes: int | str) -> ir.Value:
    """An initializer that is also an input is an optional input with a default."""
    shape = [0, *(0 if isinstance(size, str) else size for size in sizes)]
    value = builder.constant(name, np.zeros(shape, dtype))
    value.shape = ir.Shape([f"given_{name}", *sizes])
    builder.graph.inputs.append(value)
    return value


def _connect(node: ir.Node, values: dict[str, ir.Value]) -> None:
    """Gives one of our nodes further inputs, by the names of their ports."""
    ports = [port.name for port in OPS[node.op_type].inputs]
    for port, value in values.items():
        node.resize_inputs(max(len(node.inputs), ports.index(port) + 1))
        node.replace_input_with(ports.index(port), value)


def _saved_width(node: ir.Node) -> int:
    """How many floats a recurrent node saves for each guess."""
    site = OPS[node.op_type].site(node)
    if node.op_type == linear_attention.name:
        return int(site.dims("qkv")[-1] + site.dims("gates")[-1])
    return int(site.dims("weight")[1] * (3 if site.attributes["gated"] else 1))


def _add_guess_output(node: ir.Node, saved: ir.Value) -> ir.Value:
    node.resize_outputs(3)
    _, present, output = node.outputs
    output.name = names.guesses_of(str(present.name))
    output.type = saved.type
    output.shape = saved.shape
    return output
