"""Builds a decoder's graph from its description and its checkpoint."""

import json

import onnx_ir as ir

from catlass_ep._model.graph_names import LONG_AFTER, STATES
from catlass_ep.custom_ops._definition import IR_VERSION
from catlass_ep.export._checkpoint.matrices import Matrix
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._graph.builder import ENDS_STAGE, NO_DERIVATIVE, GraphBuilder, dims_of
from catlass_ep.export._layers.attention import Attention
from catlass_ep.export._layers.balance import balance
from catlass_ep.export._layers.interface import CACHE_TYPES, Interface
from catlass_ep.export._layers.latent import LatentAttention
from catlass_ep.export._layers.layer_inputs import add_layer_input, layer_inputs
from catlass_ep.export._layers.mlp import add_mlp
from catlass_ep.export._layers.parts import Mixer, Parts
from catlass_ep.export._layers.recurrent import GatedDelta, Mamba2, ShortConv

# The types of layer, by the name that a family gives as Layer.mixer.
MIXERS: dict[str, type[Mixer]] = {
    "attention": Attention,
    "latent": LatentAttention,
    "short_conv": ShortConv,
    "gated_delta": GatedDelta,
    "mamba2": Mamba2,
}


class DecoderBuilder:
    def __init__(self, builder: GraphBuilder, tensors: Tensors, config: DecoderConfig, kv_cache: str) -> None:
        self._builder = builder
        self._tensors = tensors
        self._config = config
        self._interface = Interface(builder, CACHE_TYPES[kv_cache])
        self._parts = Parts(builder, tensors, config, self._interface)

    def build(self) -> ir.Model:
        builder, config, root = self._builder, self._config, self._tensors.root
        table = self._tensors.matrix(self._tensors.embedding, config.vocabulary, config.hidden)
        x = self._embedding(table)
        own_inputs = layer_inputs(self._parts, x) if config.layer_input_size else []
        for index in range(len(config.layers)):
            x = self._layer(index, x, own_inputs[index] if own_inputs else None)
        head = self._tensors.matrix(self._tensors.head, table.rows, table.k)
        logits = builder.linear(
            "lm_head", self._parts.norm(root + config.names.final_norm, x, config.logits_scale), [head]
        )
        if cap := config.logits_softcap:
            squashed = builder.stock(
                "Tanh", "logits.tanh", builder.stock("Mul", "logits.shrunk", logits, 1 / cap)
            )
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
        builder, config = self._builder, self._config
        scale = config.embedding_scale / config.residual_scale
        x = self._parts.look_up(self._tensors.root + config.names.embedding, table, scale)
        if config.names.positions:
            name = self._tensors.root + config.names.positions
            places = self._parts.constant(f"{name}.weight", config.context, config.hidden)
            x = builder.stock(
                "Add",
                f"{name}.added",
                x,
                builder.stock("Gather", name, places, self._interface.positions(), dims=dims_of(x)),
            )
        return x

    def _layer(self, index: int, stream: ir.Value, own_input: ir.Value | None) -> ir.Value:
        parts, name = self._parts, self._parts.layer_name(index)
        stream = self._mixer(index, stream)
        stream.meta[ENDS_STAGE] = True
        stream = add_mlp(parts, index, stream)
        if own_input:
            if index == len(self._config.layers) - 1:
                own_input = self._interface.wanted(f"{name}.layer_input.wanted", own_input)
            stream = add_layer_input(parts, index, own_input, stream)
        if self._config.layer_scalars:
            stream = self._builder.stock(
                "Mul", f"{name}.scaled", stream, parts.constant(f"{name}.layer_scalar", 1)
            )
        stream.meta[ENDS_STAGE] = True
        return stream

    def _mixer(self, index: int, stream: ir.Value) -> ir.Value:
        parts, graph, layer = self._parts, self._builder.graph, self._parts.layer_name(index)
        mixer = MIXERS[self._config.layers[index].mixer](parts, index)
        x = parts.read_stream(index, 0, stream)
        before = len(graph)
        mixed = mixer.mix(x)
        for node in [] if mixer.has_derivatives else graph[before:]:
            node.meta[NO_DERIVATIVE] = True
        if index == len(self._config.layers) - 1:
            # From here on, only the positions whose logits are wanted matter.
            wanted = self._interface.wanted
            mixed, stream = wanted(f"{mixer.name}.wanted", mixed), wanted(f"{layer}.wanted", stream)
        return mixer.project(mixed, stream)
