"""Inputs for a decoder's graph while it is being exported."""

import numpy as np
import onnx_ir as ir

from catlass_ep._model import graph_names as names
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.builder import plain_dims


def example_feeds(graph: ir.Graph, vocabulary: int, count: int) -> dict[str, Array]:
    """One sequence of ``count`` random tokens without a past, with logits for each."""
    ids, inputs = (
        np.random.default_rng(0).integers(vocabulary, size=count),
        {str(v.name): v for v in graph.inputs},
    )
    is_paged = names.BLOCK_TABLE in inputs
    known: dict[str, Array] = {
        "input_ids": ids if is_paged else ids[None],
        "attention_mask": np.ones((1, count), np.int64),
        names.BLOCK_TABLE: np.zeros((1, 1), np.int32),
        **dict.fromkeys([names.Q_LENS, names.KV_LENS], np.array([count])),
        **dict.fromkeys([names.LOGITS_ROWS, "position_ids"], np.arange(count)),
        **dict.fromkeys([names.LOGITS_START, names.PLANNED_LENGTHS], np.array([0])),
    }
    sizes = {"batch_size": 1, "past_sequence_length": 0, names.PAGES: 1, names.PAGE_SIZE: count}

    def empty(cache: ir.Value) -> Array:
        assert cache.dtype is not None
        return np.zeros([sizes.get(dim, dim) for dim in plain_dims(cache)], cache.dtype.numpy())

    return {name: known[name] if name in known else empty(value) for name, value in inputs.items()}
