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
_SEQUENCES = 2
_LONG_TOKENS = 2048
_MOST_GROWTH = 2
_SCORED_TOKENS = 128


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
    # With int8 activations, any change at all flips codes, and that noise would hide so small a cost.
    exact = [_with_fp32_products(each) for each in (model, rounded)]
    cost = float(np.mean(_costs(exact, tokens[:_SEQUENCES].tolist(), store, work)))
    finding = f"Attention in 8 bits costs a KL divergence of {cost:.4f}"
    is_cheap = cost < _MOST_COST
    long = tokens.ravel()[: min(_LONG_TOKENS, open_folder(work).context)].tolist()
    if is_cheap and len(long) > tokens.shape[1]:
        # So many tokens are too slow in fp32. Both of these figures hold the noise, so only growth counts.
        early, late = _costs([model.clone(), rounded], [long[: tokens.shape[1]], long], store, work)
        is_cheap = late < _MOST_GROWTH * early + _MOST_COST
        finding += "" if is_cheap else f", but {late:.4f} after {len(long):,} tokens"
    if is_cheap:
        _use_int8_cache(model.graph)
    note(f"{finding}, so the paged graph {'uses it' if is_cheap else 'keeps an fp16 cache'}.")


def _use_int8_cache(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type == "PagedAttention":
            for pool in filter(None, [*node.inputs[1:3], *node.outputs[1:]]):
                *slots, head_size = dims_of(pool)
                pool.type = ir.TensorType(ir.DataType.INT8)
                pool.shape = ir.Shape([*slots, stored_size(np.int8, head_size)])
    round_attention(graph)


def _with_fp32_products(model: ir.Model) -> ir.Model:
    copy = model.clone()
    for node in copy.graph:
        if node.op_type in ("QuantLinear", "ExpertLinear"):
            node.attributes["compute"] = ir.AttrString("compute", "fp32")
    return copy


def _costs(pair: list[ir.Model], sequences: list[list[int]], store: ModelStore, work: Path) -> list[float]:
    """The mean KL divergence of the second model from the first, over the last tokens of each sequence."""
    expected, found = (_late_log_chances(model, sequences, store, work) for model in pair)
    return [float(divergences(*sides).mean()) for sides in zip(expected, found, strict=True)]


def _late_log_chances(
    model: ir.Model, sequences: list[list[int]], store: ModelStore, work: Path
) -> list[Array]:
    trial = work / "trial.onnx"
    store.save(model, trial.name)
    runner = open_runner(replace(open_folder(work), model=trial), {})
    engine = Engine(runner, pool_tokens=max(map(len, sequences)))
    logits = [engine.forward(tokens, max(len(tokens) - _SCORED_TOKENS, 0)) for tokens in sequences]
    trial.unlink()
    return list(map(log_softmax, logits))
