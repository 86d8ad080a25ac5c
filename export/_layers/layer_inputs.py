"""Gemma 4's embedding for each layer, which a third part of the layer adds to the stream."""

import math

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import gated_activation, head_norm
from catlass_ep.export._layers.parts import Parts


def layer_inputs(parts: Parts, embedded: ir.Value) -> list[ir.Value]:
    """Each layer's input: (a row of a second table + a projection of the token's embedding) / sqrt(2)."""
    builder = parts.builder
    config = parts.config
    root = parts.tensors.root
    count = len(config.layers)
    size = config.layer_input_size
    table = parts.tensors.matrix(f"{root}embed_tokens_per_layer", config.vocabulary, count * size)
    projected = parts.linear(f"{root}per_layer_model_projection", embedded, count * size)
    name = f"{root}per_layer_projection_norm"
    gains = builder.constant(f"{name}.weight", np.tile(parts.gains(name, size) / math.sqrt(2), (count, 1)))
    # Gemma divides the projection by sqrt(hidden). The norm cancels that factor, but for its epsilon.
    epsilon = config.epsilon * config.hidden
    normed = builder.ours(head_norm, name, x=projected, weight=gains, epsilon=epsilon)[0]
    looked_up = parts.look_up(table.name, table, math.sqrt(size / 2))
    added = builder.stock("Add", f"{name}.added", normed, looked_up)
    return builder.split(f"{root}layer_inputs", added, count)


def add_layer_input(parts: Parts, index: int, x: ir.Value, stream: ir.Value) -> ir.Value:
    layer = parts.layer_name(index)
    activation = parts.config.layers[index].mlp.activation
    gate = parts.linear(f"{layer}.per_layer_input_gate", stream, parts.config.layer_input_size)
    gated = parts.builder.ours(
        gated_activation, f"{layer}.layer_input", gate=gate, up=x, activation=activation
    )
    projected = parts.linear(f"{layer}.per_layer_projection", gated[0], parts.config.hidden)
    normed = parts.norm(f"{layer}.post_per_layer_input_norm", projected)
    return parts.builder.stock("Add", f"{layer}.layer_input.added", stream, normed)
