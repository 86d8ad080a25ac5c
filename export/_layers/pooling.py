"""Turns the vectors of a text's tokens into one vector, as sentence-transformers' modules do."""

from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep._model.encoder_texts import POOLING_MASK
from catlass_ep._model.graph_names import EMBEDDINGS, SCORES
from catlass_ep.custom_ops._definition import IR_VERSION
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._checkpoint.matrices import Matrix
from catlass_ep.export._checkpoint.sentence_modules import Dense, LayerNorm, VectorStep
from catlass_ep.export._checkpoint.sentence_settings import SentenceSettings
from catlass_ep.export._graph.builder import GraphBuilder, dims_of
from catlass_ep.export._layers.real_tokens import PADDED

_FLOAT = ir.DataType.FLOAT


class PoolingBuilder:
    def __init__(self, builder: GraphBuilder, mask: ir.Value, settings: SentenceSettings) -> None:
        self._builder = builder
        self._stock = builder.stock
        self._mask = mask
        self._settings = settings

    def pool(self, padded: ir.Value) -> ir.Value:
        """From [batch, sequence, hidden] to [batch, width]."""
        counted = self._mask
        if self._settings.skips_prompt:
            chosen = self._builder.input(POOLING_MASK, ir.DataType.INT64, *PADDED)
            counted = self._stock("Mul", "pooling.counted", counted, chosen)
        counted = self._cast("pooling.real", counted, _FLOAT)
        modes = self._settings.pooling.modes
        parts = [self._reduced(f"pooling.{i}", padded, counted, mode) for i, mode in enumerate(modes)]
        if len(parts) == 1:
            return parts[0]
        dims = ["batch_size", len(parts) * dims_of(padded)[-1]]
        return self._stock("Concat", "pooling", *parts, dims=dims, axis=-1)

    def finish(self, vectors: ir.Value) -> ir.Model:
        """Adds the steps after the pooling, whose result is the model's output."""
        settings = self._settings
        for index, step in enumerate(settings.steps):
            vectors = self._step(f"after_pooling.{index}", vectors, step)
        if 0 < settings.dimensions < dims_of(vectors)[-1]:
            dims: list[Any] = ["batch_size", settings.dimensions]
            vectors = self._stock("Slice", "truncated", vectors, [0], [settings.dimensions], [1], dims=dims)
        vectors.name = SCORES if settings.ends_in_scores else EMBEDDINGS
        self._builder.graph.outputs.append(vectors)
        return ir.Model(self._builder.graph, ir_version=IR_VERSION)

    def _reduced(self, name: str, padded: ir.Value, counted: ir.Value, mode: str) -> ir.Value:
        """``counted`` is 1 for the tokens that take part, and 0 for the others."""
        result: dict[str, Any] = {"dims": ["batch_size", dims_of(padded)[-1]], "keepdims": 0}
        if mode == "max":
            is_counted = self._cast(f"{name}.is_counted", self._column(name, counted), ir.DataType.BOOL)
            lowest = float(np.finfo(np.float32).min)
            kept = self._stock(
                "Where", f"{name}.kept", is_counted, padded, lowest, dims=dims_of(padded), dtype=_FLOAT
            )
            return self._stock("ReduceMax", name, kept, [1], **result)
        shares = self._column(name, self._shares(f"{name}.shares", counted, mode))
        weighted = self._stock("Mul", f"{name}.weighted", padded, shares)
        return self._stock("ReduceSum", name, weighted, [1], **result)

    def _shares(self, name: str, counted: ir.Value, mode: str) -> ir.Value:
        """Each token's factor, for the modes that are weighted sums."""
        if mode in ("cls", "lasttoken"):
            order: dict[str, Any] = {"exclusive": 1, "reverse": int(mode == "lasttoken")}
            earlier = self._stock("CumSum", f"{name}.earlier", counted, np.array(1), **order)
            # Only a counted token with none before it stays above zero.
            return self._stock("Relu", name, self._stock("Sub", f"{name}.lead", counted, earlier))
        if mode == "weightedmean":
            places = self._stock("CumSum", f"{name}.places", self._mask, np.array(1))
            counted = self._stock("Mul", f"{name}.ramp", counted, self._cast(f"{name}.float", places, _FLOAT))
        # The 2-norm of n ones is the square root of n.
        return self._stock("LpNormalization", name, counted, axis=-1, p=1 + (mode == "mean_sqrt_len_tokens"))

    def _column(self, name: str, x: ir.Value) -> ir.Value:
        return self._stock("Unsqueeze", f"{name}.column", x, [2], dims=[*PADDED, 1])

    def _cast(self, name: str, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self._stock("Cast", name, x, dtype=dtype, to=int(dtype))

    def _step(self, name: str, x: ir.Value, step: VectorStep) -> ir.Value:
        if isinstance(step, Dense):
            result = self._linear(name, x, step.weight, step.bias, step.activation)
            if step.residual_weight is not None:
                x = self._linear(f"{name}.residual", x, step.residual_weight)
            return self._stock("Add", f"{name}.added", result, x) if step.has_residual else result
        if isinstance(step, LayerNorm):
            return self._stock("LayerNormalization", name, x, step.weight, step.bias, epsilon=step.epsilon)
        return self._stock("LpNormalization", name, x, axis=-1)

    def _linear(
        self, name: str, x: ir.Value, weight: Array, bias: Array | None = None, activation: str = "none"
    ) -> ir.Value:
        matrix = Matrix(name, len(weight), weight.shape[1], lambda: Weight(weight), _FLOAT)
        return self._builder.linear(name, x, [matrix], bias, stays_float=True, activation=activation)
