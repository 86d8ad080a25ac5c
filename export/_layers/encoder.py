"""Builds an encoder's graph. It takes padded texts, as BERT's graphs do, but computes only real tokens."""

import re
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._model.graph_names import EMBEDDINGS, SCORES
from catlass_ep.custom_ops import encoder_attention
from catlass_ep.custom_ops._definition import IR_VERSION, Array
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.sentence_settings import SentenceSettings
from catlass_ep.export._checkpoint.tensors import float_matrix
from catlass_ep.export._families.encoders import EncoderConfig
from catlass_ep.export._graph.builder import GraphBuilder, dims_of
from catlass_ep.export._layers.pooling import PADDED, PoolingBuilder

_INT64 = ir.DataType.INT64
# The heads of training, and indices that older versions of transformers stored.
_UNUSED = re.compile(r"^(cls|lm_head|vocab_\w+)\.|pooler\.|\.(position|token_type)_ids$")


class EncoderBuilder:
    def __init__(self, builder: GraphBuilder, checkpoint: Checkpoint, config: EncoderConfig) -> None:
        self._builder = builder
        self._checkpoint = checkpoint
        self._floats = checkpoint.floats
        self._config = config
        has_root = any(name.startswith(config.names.root) for name in checkpoint.tensors)
        self._root = config.names.root if has_root else ""
        self._stock = builder.stock
        self._ids = builder.input("input_ids", _INT64, *PADDED)
        self._mask = builder.input("attention_mask", _INT64, *PADDED)
        self._lengths = self._stock("ReduceSum", "lengths", self._mask, [1], dims=PADDED[:1], keepdims=0)
        self._before = self._stock("CumSum", "before", self._mask, np.array(1), exclusive=1)
        self._starts = self._stock("CumSum", "starts", self._lengths, np.array(0), exclusive=1)
        places = self._stock("NonZero", "real.places", self._mask, dims=[2, "tokens"])
        self._real = self._stock("Transpose", "real", places, dims=["tokens", 2])

    def build(self, settings: SentenceSettings) -> ir.Model:
        x = self._embedding()
        for index in range(self._config.layers):
            x = self._layer(f"{self._root}{self._config.names.layers}.{index}", x)
        pooling = PoolingBuilder(self._builder, self._mask, self._before, self._starts)
        if self._config.scores_pairs:
            result = self._scores(pooling.first_tokens(x), settings.score_activation)
        else:
            result = pooling.build(x, settings)
        result.name = SCORES if self._config.scores_pairs or settings.ends_in_scores else EMBEDDINGS
        self._builder.graph.outputs.append(result)
        unused = {name for name in self._checkpoint.unread() if not _UNUSED.search(name)}
        self._checkpoint.refuse_unused(unused)
        return ir.Model(self._builder.graph, ir_version=IR_VERSION)

    def _without_padding(self, padded: ir.Value) -> ir.Value:
        return self._stock("GatherND", f"{padded.name}.real", padded, self._real, dims=["tokens"])

    def _embedding(self) -> ir.Value:
        builder = self._builder
        config = self._config
        name = f"{self._root}embeddings"

        def plus(x: ir.Value, kind: str, table: Array, padded: ir.Value) -> ir.Value:
            constant = builder.constant(f"{name}.{kind}.weight", table)
            rows = self._without_padding(padded)
            found = self._stock("Gather", f"{name}.{kind}", constant, rows, dims=["tokens", config.hidden])
            return self._stock("Add", f"{name}.{kind}.added", x, found)

        words = float_matrix(self._checkpoint, f"{name}.word_embeddings", config.vocabulary, config.hidden)
        x = builder.embedding(words.name, self._without_padding(self._ids), words)
        places = self._floats(f"{name}.position_embeddings.weight", config.positions, config.hidden)
        places = places[config.first_position :]
        if config.token_types:
            types = self._floats(f"{name}.token_type_embeddings.weight", config.token_types, config.hidden)
            if config.token_types == 1:
                places += types
            else:
                x = plus(x, "token_type_embeddings", types, builder.input("token_type_ids", _INT64, *PADDED))
        return self._norm(f"{name}.LayerNorm", plus(x, "position_embeddings", places, self._before))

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

    def _layer(self, layer: str, x: ir.Value) -> ir.Value:
        config = self._config
        names = config.names
        hidden = config.hidden
        qkv = self._linear(f"{layer}.attention.qkv", x, hidden, *(f"{layer}.{name}" for name in names.qkv))
        (attended,) = self._builder.ours(
            encoder_attention, f"{layer}.attention", qkv=qkv, q_lens=self._lengths, num_heads=config.heads
        )
        attended.shape = x.shape
        x = self._linear(f"{layer}.{names.attention_out}", attended, hidden, residual=x)
        x = self._norm(f"{layer}.{names.norms[0]}", x)
        inner = self._linear(f"{layer}.{names.mlp[0]}", x, config.intermediate, activation=config.activation)
        x = self._linear(f"{layer}.{names.mlp[1]}", inner, hidden, residual=x)
        return self._norm(f"{layer}.{names.norms[1]}", x)

    def _scores(self, first_tokens: ir.Value, activation: str) -> ir.Value:
        names = self._config.names
        inner, last = (name.format(root=self._root) for name in names.head)
        x = self._linear(
            inner, first_tokens, self._config.hidden, activation=names.head_activation, stays_float=True
        )
        return self._linear(last, x, 1, activation=activation, stays_float=True)
