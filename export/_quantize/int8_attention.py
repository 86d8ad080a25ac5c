"""Attention in 8 bits: an int8 cache, and integer products on it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import note
from catlass_ep._engine.divergence import divergences, log_softmax
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.runners import open_runner
from catlass_ep._model.folder import open_folder
from catlass_ep.custom_ops._attention.kv_cache import stored_size
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._output.store import ModelStore

# A mean KL divergence. Rounding the weights costs ten times as much.
_MOST_COST = 0.002
_SEQUENCES = 4
_SCORED_TOKENS = 96


def round_attention(graph: ir.Graph) -> None:
    """Gives integer products to the attention nodes that have an int8 cache."""
    for node in graph:
        if node.op_type in ("CachedAttention", "PagedAttention", "SharedAttention"):
            keys = node.inputs[1]
            if keys and keys.dtype == ir.DataType.INT8:
                node.attributes["compute"] = ir.AttrString("compute", "int8")


def try_int8_cache(model: ir.Model, tokens: Array, store: ModelStore, work: Path) -> None:
    """Gives the paged graph an int8 cache, if that changes its logits for ``tokens`` only a little."""
    rounded = model.clone()
    _use_int8_cache(rounded.graph)
    expected = _late_log_chances(model.clone(), tokens[:_SEQUENCES], store, work)
    found = _late_log_chances(rounded, tokens[:_SEQUENCES], store, work)
    cost = np.mean([divergences(*pair) for pair in zip(expected, found, strict=True)])
    outcome = "keeps an fp16 cache"
    if cost < _MOST_COST:
        _use_int8_cache(model.graph)
        outcome = "uses it"
    note(f"Attention in 8 bits costs a KL divergence of {cost:.4f}, so the paged graph {outcome}.")


def _use_int8_cache(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type == "PagedAttention":
            for pool in filter(None, [*node.inputs[1:3], *node.outputs[1:]]):
                *slots, head_size = dims_of(pool)
                pool.type = ir.TensorType(ir.DataType.INT8)
                pool.shape = ir.Shape([*slots, stored_size(np.int8, head_size)])
    round_attention(graph)


def _late_log_chances(model: ir.Model, tokens: Array, store: ModelStore, work: Path) -> list[Array]:
    """For the last tokens of each sequence. Changes the model: its matmuls become fp32."""
    # With int8 activations, any change at all would flip codes, and that noise would hide the cost.
    for node in model.graph:
        if node.op_type in ("QuantLinear", "ExpertLinear"):
            node.attributes["compute"] = ir.AttrString("compute", "fp32")
    trial = work / "trial.onnx"
    store.save(model, trial.name)
    length = tokens.shape[1]
    engine = Engine(open_runner(replace(open_folder(work), model=trial), {}), pool_tokens=length)
    logits = [engine.forward(row.tolist(), max(length - _SCORED_TOKENS, 0)) for row in tokens]
    trial.unlink()
    return list(map(log_softmax, logits))
