"""The layers of BERT and its kin."""

from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import encoder_attention
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.tensors import float_matrix
from catlass_ep.export._families.bert import MPNET_BUCKETS, BertConfig
from catlass_ep.export._graph.builder import TOKEN_AXIS, GraphBuilder, dims_of
from catlass_ep.export._layers.real_tokens import PADDED, RealTokens

# All distances from this one on share a bucket.
_FARTHEST = 128


def root_of(checkpoint: Checkpoint, config: BertConfig) -> str:
    has_root = any(name.startswith(config.names.root) for name in checkpoint.tensors)
    return config.names.root if has_root else ""


class BertBuilder:
    def __init__(
        self, builder: GraphBuilder, checkpoint: Checkpoint, config: BertConfig, tokens: RealTokens
    ) -> None:
        self._builder = builder
        self._stock = builder.stock
        self._checkpoint = checkpoint
        self._floats = checkpoint.floats
        self._config = config
        self._tokens = tokens
        self._root = root_of(checkpoint, config)

    def build(self) -> ir.Value:
        """Gives the last layer's vectors for the wanted tokens."""
        x = self._embedding()
        distance_bias = self._distance_bias() if self._config.names.distance_bias else None
        for index in range(self._config.layers):
            x = self._layer(index, x, distance_bias)
        return x

    def _embedding(self) -> ir.Value:
        builder = self._builder
        config = self._config
        name = f"{self._root}embeddings"

        def plus(x: ir.Value, kind: str, table: Array, padded: ir.Value) -> ir.Value:
            constant = builder.constant(f"{name}.{kind}.weight", table)
            rows = self._tokens.without_padding(padded)
            found = self._stock("Gather", f"{name}.{kind}", constant, rows, dims=[TOKEN_AXIS, config.hidden])
            return self._stock("Add", f"{name}.{kind}.added", x, found)

        words = float_matrix(self._checkpoint, f"{name}.word_embeddings", config.vocabulary, config.hidden)
        x = builder.embedding(words.name, self._tokens.ids, words)
        places = self._floats(f"{name}.position_embeddings.weight", config.positions, config.hidden)
        places = places[config.first_position :]
        if config.token_types:
            types = self._floats(f"{name}.token_type_embeddings.weight", config.token_types, config.hidden)
            if config.token_types == 1:
                places += types
            else:
                type_ids = builder.input("token_type_ids", ir.DataType.INT64, *PADDED)
                x = plus(x, "token_type_embeddings", types, type_ids)
        return self._norm(f"{name}.LayerNorm", plus(x, "position_embeddings", places, self._tokens.positions))

    def _distance_bias(self) -> ir.Value:
        config = self._config
        name = f"{self._root}{config.names.distance_bias}.weight"
        by_bucket = self._floats(name, config.distance_buckets, config.heads)
        by_distance = by_bucket[_buckets(np.arange(-_FARTHEST, _FARTHEST + 1))]
        return self._builder.constant(name, by_distance.T.copy())

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        # The first checkpoints of BERT have the names of TensorFlow.
        is_old = f"{name}.gamma" in self._checkpoint.tensors
        stored = [f"{name}.{part}" for part in (("gamma", "beta") if is_old else ("weight", "bias"))]
        constants = [self._builder.constant(key, self._floats(key, self._config.hidden)) for key in stored]
        return self._stock("LayerNormalization", name, x, *constants, epsilon=self._config.epsilon)

    def _linear(self, name: str, x: ir.Value, rows: int, *modules: str, **epilogue: Any) -> ir.Value:
        """Without ``modules``, the name is that of the checkpoint's module."""
        modules = modules or (name,)
        matrices = [float_matrix(self._checkpoint, module, rows, dims_of(x)[-1]) for module in modules]
        bias = np.concatenate([self._floats(f"{module}.bias", rows) for module in modules])
        return self._builder.linear(name, x, matrices, bias, **epilogue)

    def _layer(self, index: int, x: ir.Value, distance_bias: ir.Value | None) -> ir.Value:
        config = self._config
        names = config.names
        hidden = config.hidden
        layer = f"{self._root}{names.layers}.{index}"
        qkv = self._linear(f"{layer}.attention.qkv", x, hidden, *(f"{layer}.{name}" for name in names.qkv))
        (attended,) = self._builder.ours(
            encoder_attention,
            f"{layer}.attention",
            qkv=qkv,
            q_lens=self._tokens.lengths,
            distance_bias=distance_bias,
            num_heads=config.heads,
        )
        if index == config.layers - 1:
            attended = self._tokens.wanted(f"{layer}.attention.wanted", attended)
            x = self._tokens.wanted(f"{layer}.wanted", x)
        x = self._linear(f"{layer}.{names.attention_out}", attended, hidden, residual=x)
        x = self._norm(f"{layer}.{names.norms[0]}", x)
        inner = self._linear(f"{layer}.{names.mlp[0]}", x, config.intermediate, activation=config.activation)
        x = self._linear(f"{layer}.{names.mlp[1]}", inner, hidden, residual=x)
        return self._norm(f"{layer}.{names.norms[1]}", x)


def _buckets(distances: Array) -> Array:
    """MPNet's bucket for each key's distance from the query. Earlier keys take the first half of them.

    On each side, the nearest distances have a bucket each, and the other buckets widen by a constant factor.
    """
    per_side = MPNET_BUCKETS // 2
    exact = per_side // 2
    far_starts = exact * 2 ** (np.arange(exact) * np.log2(_FARTHEST / exact) / exact)
    starts = np.concatenate([np.arange(exact), far_starts])
    on_its_side = np.searchsorted(starts, np.abs(distances), side="right") - 1
    return np.where(distances > 0, per_side + on_its_side, on_its_side)
