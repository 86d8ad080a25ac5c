"""Gemma 4's embedding for each layer, which a third part of the layer adds to the stream."""

import math

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import gated_activation, head_norm
from catlass_ep.export._layers.parts import Parts


def layer_inputs(parts: Parts, embedded: ir.Value) -> list[ir.Value]:
    """Each is a row of a second table plus a projection of the first, divided by the root of 2."""
    builder, config, root = parts.builder, parts.config, parts.tensors.root
    count, size = len(config.layers), config.layer_input_size
    table = parts.tensors.matrix(f"{root}embed_tokens_per_layer", config.vocabulary, count * size)
    projected = parts.linear(f"{root}per_layer_model_projection", embedded, count * size)
    name = f"{root}per_layer_projection_norm"
    gains = builder.constant(f"{name}.weight", np.tile(parts.gains(name, size) / math.sqrt(2), (count, 1)))
    # The projection is to be divided by the root of the hidden size, which only epsilon notices.
    normed = builder.ours(head_norm, name, x=projected, weight=gains, epsilon=config.epsilon * config.hidden)[
        0
    ]
    looked_up = parts.look_up(table.name, table, math.sqrt(size / 2))
    return builder.split(
        f"{root}layer_inputs", builder.stock("Add", f"{name}.added", normed, looked_up), count
    )


def add_layer_input(parts: Parts, index: int, own: ir.Value, stream: ir.Value) -> ir.Value:
    builder, config, layer = parts.builder, parts.config, parts.layer_name(index)
    gate = parts.linear(f"{layer}.per_layer_input_gate", stream, config.layer_input_size)
    gated = builder.ours(
        gated_activation, f"{layer}.layer_input", gate=gate, up=own, activation=config.activation
    )
    projected = parts.linear(f"{layer}.per_layer_projection", gated[0], config.hidden)
    normed = parts.norm(f"{layer}.post_per_layer_input_norm", projected)
    return builder.stock("Add", f"{layer}.layer_input.added", stream, normed)
