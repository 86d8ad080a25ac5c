"""Attention in 8 bits: an int8 cache, and integer products on it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from catlass_ep._engine.divergence import divergences, log_softmax
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.runners import open_runner
from catlass_ep._model.folder import open_folder
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._output.store import ModelStore

# A mean KL divergence. Rounding the weights costs ten times as much.
MOST_COST = 0.002
_SEQUENCES, _SCORED_TOKENS = 4, 96


def round_attention(graph: ir.Graph) -> None:
    """Gives integer products to the attention nodes that have an int8 cache."""
    for node in graph:
        cache = (
            node.inputs[1]
            if node.op_type in ("CachedAttention", "PagedAttention", "SharedAttention")
            else None
        )
        if cache is not None and cache.dtype == ir.DataType.INT8:
            node.attributes["compute"] = ir.AttrString("compute", "int8")


def attention_cost(
    exact: ir.Model, rounding: ir.Model, tokens: Array, store: ModelStore, work: Path
) -> float:
    """The mean KL divergence between two paged graphs in ``work``. The matmuls of both become fp32."""
    expected, found = (_late_logits(model, tokens[:_SEQUENCES], store, work) for model in (exact, rounding))
    return float(
        np.mean([divergences(*map(log_softmax, pair)) for pair in zip(expected, found, strict=True)])
    )


def _late_logits(model: ir.Model, tokens: Array, store: ModelStore, work: Path) -> list[Array]:
    # With int8 activations, any change at all would flip codes, and that noise would hide the cost.
    for node in model.graph:
        if node.op_type in ("QuantLinear", "ExpertLinear"):
            node.attributes["compute"] = ir.AttrString("compute", "fp32")
    trial = work / "trial.onnx"
    store.save(model, trial.name)
    length = tokens.shape[1]
    engine = Engine(open_runner(replace(open_folder(work), model=trial), {}), pool_tokens=length)
    logits = [engine.logits(row.tolist(), max(length - _SCORED_TOKENS, 0)) for row in tokens]
    trial.unlink()
    return logits
