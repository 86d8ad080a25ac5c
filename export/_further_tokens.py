"""Exports a checkpoint's layer for further tokens, as a second graph on the model's file of weights."""

import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._graph.step_io import add_step_io
from catlass_ep.export._layers.further_tokens import further_tokens_model
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.int8_attention import round_attention
from catlass_ep.export._quantize.passes import quantize_projections, quantize_weights
from catlass_ep.export._quantize.schemes import Scheme


def further_tokens_of(
    decoder: ir.Model,
    tensors: Tensors,
    config: DecoderConfig,
    kv_cache: str,
    scheme: Scheme | None,
    store: ModelStore,
) -> ir.Model | None:
    """None if the checkpoint has no such layer. The layer only guesses, so its weights are just rounded."""
    if not config.further_tokens or not tensors.has(config.further_tokens.projection):
        return None
    builder = GraphBuilder(store, scheme.compute if scheme else "fp32")
    try:
        model = further_tokens_model(builder, tensors, config, kv_cache, decoder.graph)
        if scheme:
            quantize_weights(model, store, scheme)
        if scheme and scheme.compute != "fp32":
            quantize_projections(model.graph, store)
            round_attention(model.graph)
    except InputError as error:
        note(f"The layer for further tokens is left out, which changes no answer: {error}")
        return None
    add_step_io(model, store)
    store.store_constants(model)
    return model
