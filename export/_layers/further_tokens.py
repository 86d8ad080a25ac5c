"""Builds the graph of a checkpoint's own layer for further tokens (multi-token prediction).

For each token, the layer takes the hidden state from which that token was picked. It gives the logits of the
token after it, and a hidden state with which it can go on by itself.
"""

import json
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep._model import graph_names as names
from catlass_ep.custom_ops import rms_norm
from catlass_ep.custom_ops._definition import IR_VERSION, Array
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import (
    AttentionSettings,
    DecoderConfig,
    FurtherTokens,
    LatentSettings,
)
from catlass_ep.export._graph.builder import TOKEN_AXIS, GraphBuilder, dims_of
from catlass_ep.export._graph.embeddings import embedding_nodes
from catlass_ep.export._graph.weights import floats_of
from catlass_ep.export._layers.balance import balance
from catlass_ep.export._layers.decoder import add_layer
from catlass_ep.export._layers.interface import CACHE_TYPES, Interface
from catlass_ep.export._layers.parts import Parts
from catlass_ep.export._output.store import add_initializer


def further_tokens_model(
    builder: GraphBuilder, tensors: Tensors, config: DecoderConfig, kv_cache: str, decoder: ir.Graph
) -> ir.Model:
    """The embedding and the output layer are those of the ``decoder``, whose weights must be final."""
    modules = config.further_tokens
    assert modules is not None
    interface = Interface(builder, CACHE_TYPES[kv_cache])
    parts = Parts(builder, tensors, _config_of_layer(config, modules), interface)
    head = next(node for node in decoder if node.name == "lm_head")
    factors = _head_factors(parts, head)

    given = builder.input(names.GIVEN_EMBEDDINGS, ir.DataType.FLOAT, TOKEN_AXIS, config.hidden)
    hidden = builder.stock("Mul", "unscaled_hidden_states", given, 1 / factors)
    embedded = interface.ids
    for node in embedding_nodes(decoder):
        embedded = _share(builder.graph, node, embedded)
    halves = [parts.norm(modules.embedding_norm, embedded), parts.norm(modules.hidden_norm, hidden)]
    both = builder.stock("Concat", "both", *halves, dims=[TOKEN_AXIS, 2 * config.hidden], axis=-1)
    stream = add_layer(parts, 0, parts.linear(modules.projection, both, config.hidden))
    # The output layer is added later, since its weights must not change.
    balance(builder.graph)
    logits = _share(builder.graph, head, parts.norm(modules.final_norm, stream, factors))
    logits.name = names.LOGITS
    builder.graph.outputs.insert(0, logits)
    builder.graph.inputs.extend(interface.optional_inputs)
    metadata = {names.STATES: json.dumps(interface.states)}
    return ir.Model(builder.graph, ir_version=IR_VERSION, metadata_props=metadata)


def _config_of_layer(config: DecoderConfig, modules: FurtherTokens) -> DecoderConfig:
    """A decoder of just the one layer, which is like the model's last, but always has attention."""
    mixers = [layer.mixer for layer in config.layers]
    attention = [mixer for mixer in mixers if isinstance(mixer, AttentionSettings | LatentSettings)]
    if not attention or config.long_after:
        raise InputError("it needs a model with attention, and without longrope")
    return replace(config, layers=(replace(config.layers[-1], mixer=attention[-1], name=modules.layer),))


def _head_factors(parts: Parts, head: ir.Node) -> Array:
    """Calibration may have moved factors from the output layer into the last norm's gains. Returns those."""
    norm = head.inputs[0].producer() if head.inputs[0] else None
    if norm is None or norm.op_type != rms_norm.name:
        raise InputError("the output layer was quantized in activation order")
    original = parts.gains(parts.tensors.root + parts.config.names.final_norm, parts.config.hidden)
    final = floats_of(rms_norm.site(norm).inputs["weight"])
    return np.divide(final, original, out=np.ones_like(final), where=original != 0)


def _share(graph: ir.Graph, node: ir.Node, x: ir.Value) -> ir.Value:
    """Adds a copy of another graph's node with a new first input. Its constants are stored only once."""

    def shared(old: ir.Value | None) -> ir.Value | None:
        if old is None:
            return None
        assert old.name is not None and old.const_value is not None
        return graph.initializers.get(old.name) or add_initializer(graph, old.const_value)

    (old_result,) = node.outputs
    dims = [dims_of(x)[0], dims_of(old_result)[-1]]
    result = ir.Value(name=f"{node.name}.y", type=old_result.type, shape=ir.Shape(dims))
    inputs = [x, *map(shared, node.inputs[1:])]
    graph.append(
        ir.node(node.op_type, inputs, node.attributes, domain=node.domain, outputs=[result], name=node.name)
    )
    return result
