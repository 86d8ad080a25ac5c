"""Builds a decoder's graph from its description and its checkpoint."""

import json
from typing import Any

import onnx_ir as ir

from catlass_ep._model.graph_names import LONG_AFTER, STATES
from catlass_ep.custom_ops._definition import IR_VERSION
from catlass_ep.export._checkpoint.matrices import Matrix
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import (
    AttentionSettings,
    DecoderConfig,
    EncoderAttentionSettings,
    GatedDeltaSettings,
    LatentSettings,
    Mamba2Settings,
    ShortConvSettings,
)
from catlass_ep.export._graph.builder import ENDS_STAGE, NO_DERIVATIVE, GraphBuilder, dims_of
from catlass_ep.export._layers.attention import Attention, EncoderAttention
from catlass_ep.export._layers.balance import balance
from catlass_ep.export._layers.interface import CACHE_TYPES, Interface
from catlass_ep.export._layers.latent import LatentAttention
from catlass_ep.export._layers.layer_inputs import add_layer_input, layer_inputs
from catlass_ep.export._layers.mlp import add_mlp
from catlass_ep.export._layers.parts import Mixer, Parts
from catlass_ep.export._layers.recurrent import GatedDelta, Mamba2, ShortConv

# The types of layer, by the type of the settings that a family gives as Layer.mixer.
MIXERS: dict[type, type[Mixer[Any]]] = {
    AttentionSettings: Attention,
    EncoderAttentionSettings: EncoderAttention,
    LatentSettings: LatentAttention,
    ShortConvSettings: ShortConv,
    GatedDeltaSettings: GatedDelta,
    Mamba2Settings: Mamba2,
}


class DecoderBuilder:
    def __init__(self, builder: GraphBuilder, tensors: Tensors, config: DecoderConfig, kv_cache: str) -> None:
        self._builder = builder
        self._tensors = tensors
        self._config = config
        self._interface = Interface(builder, CACHE_TYPES[kv_cache])
        self._parts = Parts(builder, tensors, config, self._interface)

    def build(self) -> ir.Model:
        builder = self._builder
        config = self._config
        table = self._tensors.matrix(self._tensors.embedding, config.vocabulary, config.hidden)
        x = self._embedding(table)
        extra_inputs = layer_inputs(self._parts, x) if config.layer_input_size else []
        for index in range(len(config.layers)):
            x = add_layer(self._parts, index, x, extra_inputs[index] if extra_inputs else None)
        head = self._tensors.matrix(self._tensors.head, table.rows, table.k)
        normed = self._parts.norm(self._tensors.root + config.names.final_norm, x, config.logits_scale)
        logits = builder.linear("lm_head", normed, [head])
        if cap := config.logits_softcap:
            shrunk = builder.stock("Mul", "logits.shrunk", logits, 1 / cap)
            squashed = builder.stock("Tanh", "logits.tanh", shrunk)
            logits = builder.stock("Mul", "logits.capped", squashed, cap)
        logits.name = "logits"
        builder.graph.outputs.insert(0, logits)
        builder.graph.inputs.extend(self._interface.optional_inputs)
        self._tensors.check_all_used()
        balance(builder.graph)
        metadata = {STATES: json.dumps(self._interface.states)}
        metadata |= {LONG_AFTER: str(config.long_after)} if config.long_after else {}
        return ir.Model(builder.graph, ir_version=IR_VERSION, metadata_props=metadata)

    def _embedding(self, table: Matrix) -> ir.Value:
        config = self._config
        scale = config.embedding_scale / config.residual_scale
        x = self._parts.look_up(self._tensors.root + config.names.embedding, table, scale)
        if config.names.positions:
            name = self._tensors.root + config.names.positions
            vectors = self._parts.constant(f"{name}.weight", config.context, config.hidden)
            learned = self._builder.stock(
                "Gather", name, vectors, self._interface.positions(), dims=dims_of(x)
            )
            x = self._builder.stock("Add", f"{name}.added", x, learned)
        return x


def add_layer(parts: Parts, index: int, stream: ir.Value, extra_input: ir.Value | None = None) -> ir.Value:
    name = parts.layer_name(index)
    stream = _add_mixer(parts, index, stream)
    stream.meta[ENDS_STAGE] = True
    stream = add_mlp(parts, index, stream)
    if extra_input:
        if index == len(parts.config.layers) - 1:
            extra_input = parts.interface.wanted(f"{name}.layer_input.wanted", extra_input)
        stream = add_layer_input(parts, index, extra_input, stream)
    if parts.config.layer_scalars:
        scalar = parts.constant(f"{name}.layer_scalar", 1)
        stream = parts.builder.stock("Mul", f"{name}.scaled", stream, scalar)
    stream.meta[ENDS_STAGE] = True
    return stream


def _add_mixer(parts: Parts, index: int, stream: ir.Value) -> ir.Value:
    graph = parts.builder.graph
    settings = parts.config.layers[index].mixer
    mixer = MIXERS[type(settings)](parts, index, settings)
    x = parts.read_stream(index, 0, stream)
    first_node = len(graph)
    mixed = mixer.mix(x)
    if not mixer.has_derivatives:
        for node in graph[first_node:]:
            node.meta[NO_DERIVATIVE] = True
    if index == len(parts.config.layers) - 1:
        # From here on, only the tokens whose logits are wanted matter.
        mixed = parts.interface.wanted(f"{mixer.name}.wanted", mixed)
        stream = parts.interface.wanted(f"{parts.layer_name(index)}.wanted", stream)
    return mixer.project(mixed, stream)
