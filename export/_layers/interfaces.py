"""A decoder graph's inputs and outputs: padded batches on a contiguous cache, or ragged ones on pages."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._model import graph_names as names
from catlass_ep._model.states import DeclaredState
from catlass_ep.custom_ops import cached_attention, paged_attention
from catlass_ep.custom_ops._definition import Op
from catlass_ep.export._families.description import Rotary
from catlass_ep.export._graph.builder import GraphBuilder, dims_of, plain_dims

CACHE_TYPES = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "int8": ir.DataType.INT8}
_INT64 = ir.DataType.INT64


class Interface(ABC):
    attention: Op
    ids: ir.Value
    placement: dict[str, ir.Value]  # attention's inputs that tell where the tokens belong
    sequences: dict[str, ir.Value]  # a recurrent op's input that tells each sequence's new tokens
    logits_dims: list[Any]

    def __init__(self, builder: GraphBuilder, cache_type: ir.DataType) -> None:
        self._builder, self.cache_type = builder, cache_type
        self._frequencies: dict[Rotary, ir.Value] = {}
        self.optional_inputs: list[ir.Value] = []
        self.states: list[DeclaredState] = []

    @abstractmethod
    def cache_dims(self, heads: int, size: int) -> list[int | str]: ...

    @abstractmethod
    def positions(self) -> ir.Value: ...

    @abstractmethod
    def wanted(self, name: str, x: ir.Value) -> ir.Value:
        """The positions that get logits."""

    @abstractmethod
    def _lengths(self, name: str) -> ir.Value: ...

    @abstractmethod
    def _new_counts(self, name: str) -> ir.Value:
        """Each sequence's tokens in this run."""

    def _checked_length(self, name: str, lengths: ir.Value, planned: ir.Value, long_after: int) -> ir.Value:
        """``lengths``. The run fails if a sequence turns long over a cache that it made while short."""
        stock = self._builder.stock
        flags = ir.DataType.BOOL
        past = stock("Sub", f"{name}.past", lengths, self._new_counts(name))
        has_past = stock("Greater", f"{name}.has_past", past, [0], dtype=flags)
        known = stock("Max", f"{name}.known", past, planned)
        was_short = stock("LessOrEqual", f"{name}.was_short", known, [long_after], dtype=flags)
        grows_long = stock("Greater", f"{name}.grows_long", lengths, [long_after], dtype=flags)
        is_stale = stock(
            "And", f"{name}.is_stale", stock("And", f"{name}.was", has_past, was_short), grows_long
        )
        index = stock("Cast", f"{name}.stale", is_stale, dtype=_INT64, to=int(_INT64))
        # ONNX has no assert, so force an out-of-range Gather whose name is the error text.
        message = f"past {long_after} tokens, run the whole sequence again on an empty cache"
        zeros = stock("Gather", message, [0], index, dims=["batch_size"])
        return stock("Add", f"{name}.checked", lengths, zeros)

    def past(self, layer: int, name: str, dims: list[int | str], window: int = 0) -> ir.Value:
        """Declares a state with a slot for each token. ``present`` must then give its new value.

        With a ``window``, the graph promises that a token reads only so many slots, its own included.
        """
        return self._declare(names.PER_TOKEN, layer, name, self.cache_type, dims, window, True)

    def recurrent(self, layer: int, name: str, *sizes: int, in_place: bool = False) -> ir.Value:
        """Likewise for a state of fixed size: fp32 [batch_size, *sizes], which starts as zeros.

        ``in_place`` promises that the new value may overwrite the old one.
        """
        return self._declare(
            names.RECURRENT, layer, name, ir.DataType.FLOAT, ["batch_size", *sizes], 0, in_place
        )

    def _declare(
        self,
        kind: str,
        layer: int,
        name: str,
        dtype: ir.DataType,
        dims: list[int | str],
        window: int,
        in_place: bool,
    ) -> ir.Value:
        past, present = f"past_key_values.{layer}.{name}", f"present.{layer}.{name}"
        self.states.append(DeclaredState(kind, past, present, window, in_place))
        return self._builder.input(past, dtype, *dims)

    def present(self, layer: int, name: str, value: ir.Value) -> None:
        value.name = f"present.{layer}.{name}"
        value.shape = ir.Shape(
            ["present_sequence_length" if dim is None else dim for dim in plain_dims(value)]
        )
        self._builder.graph.outputs.append(value)

    def presented(self, layer: int, name: str) -> ir.Value:
        return next(value for value in self._builder.graph.outputs if value.name == f"present.{layer}.{name}")

    def _optional(self, name: str, default: list[int]) -> ir.Value:
        """An initializer that is also an input is an optional input with a default."""
        value = self._builder.constant(name, default)
        self.optional_inputs += [value] * (value not in self.optional_inputs)
        return value

    def rotation(self, rotary: Rotary | None) -> dict[str, Any]:
        """Attention's arguments for it."""
        if rotary is None:
            return {}
        if rotary not in self._frequencies:
            self._frequencies[rotary] = self._add_frequencies(rotary)
        return {
            "frequencies": self._frequencies[rotary],
            "rotary_scale": rotary.scale,
            "rotary_interleaved": rotary.interleaved,
        }

    def _add_frequencies(self, rotary: Rotary) -> ir.Value:
        builder, name = self._builder, "rotary_frequencies" + "_2" * len(self._frequencies)
        short = builder.constant(name, rotary.frequencies)
        if rotary.long_frequencies is None:
            return short
        planned = self._optional(names.PLANNED_LENGTHS, [0])
        planned.shape = ir.Shape(["planned_sequences"])
        own = self._checked_length(name, self._lengths(name), planned, rotary.long_after)
        lengths = builder.stock("Max", f"{name}.planned", own, planned)
        column = builder.stock("Unsqueeze", f"{name}.column", lengths, [1], dims=["batch_size", 1])
        is_long = builder.stock(
            "Greater", f"{name}.is_long", column, [rotary.long_after], dtype=ir.DataType.BOOL
        )
        dims: list[Any] = ["batch_size", len(rotary.frequencies)]
        return builder.stock(
            "Where", f"{name}.chosen", is_long, rotary.long_frequencies, short, dims=dims, dtype=short.dtype
        )


class Contiguous(Interface):
    attention = cached_attention

    def __init__(self, builder: GraphBuilder, cache_type: ir.DataType) -> None:
        super().__init__(builder, cache_type)
        self.ids = builder.input("input_ids", _INT64, "batch_size", "sequence_length")
        self._mask = builder.input("attention_mask", _INT64, "batch_size", "total_sequence_length")
        self.placement = self.sequences = {"attention_mask": self._mask}
        # onnxruntime-genai reads from this 1 that prefill gives only the last position.
        self.logits_dims = ["batch_size", 1]

    def cache_dims(self, heads: int, size: int) -> list[int | str]:
        return ["batch_size", heads, "past_sequence_length", size]

    def _from(self, name: str, x: ir.Value, start: ir.Value, length: str) -> ir.Value:
        """The end of the last axis."""
        bounds = [
            self._builder.constant("slice_end", [np.iinfo(np.int64).max]),
            self._builder.constant("slice_axis", [-1]),
        ]
        return self._builder.stock("Slice", name, x, start, *bounds, dims=[*dims_of(x)[:-1], length])

    @cached_property
    def _count(self) -> ir.Value:
        return self._builder.stock("Shape", "new.count", self.ids, dims=[1], start=1)

    @cached_property
    def _new_start(self) -> ir.Value:
        return self._builder.stock("Neg", "new.start", self._count)

    @cached_property
    def new_mask(self) -> ir.Value:
        """int64 [batch_size, sequence_length]: 0 where a new token is padding."""
        return self._from("new.mask", self._mask, self._new_start, "sequence_length")

    def positions(self) -> ir.Value:
        stock = self._builder.stock
        before = stock("CumSum", "positions.before", self._mask, np.array(1), exclusive=1)
        # Padding takes position 0, since on the right it could pass the last one.
        real = stock("Mul", "positions.real", before, self._mask)
        return self._from("positions", real, self._new_start, "sequence_length")

    @cached_property
    def _wanted_places(self) -> ir.Value:
        """Padding on the right stands for the last real token, whose logits onnxruntime-genai expects."""
        stock, start = self._builder.stock, self._optional(names.LOGITS_START, [-1])
        count = stock("Squeeze", "wanted.count", self._count, dims=[])
        every = stock("Range", "wanted.every", np.array(0), count, np.array(1), dims=["sequence_length"])
        asked = self._from("wanted.asked", every, start, "logits_length")
        last = stock(
            "ArgMax", "wanted.last", self.new_mask, dims=["batch_size", 1], axis=1, select_last_index=1
        )
        real = stock("Min", "wanted.real", asked, last, dims=["batch_size", "logits_length"])
        return stock("Unsqueeze", "wanted.places", real, [2], dims=[*dims_of(real), 1])

    def wanted(self, name: str, x: ir.Value) -> ir.Value:
        dims = ["batch_size", "logits_length", *dims_of(x)[2:]]
        return self._builder.stock("GatherND", name, x, self._wanted_places, dims=dims, batch_dims=1)

    def _new_counts(self, name: str) -> ir.Value:
        return self._builder.stock(
            "ReduceSum", f"{name}.new", self.new_mask, [1], dims=["batch_size"], keepdims=0
        )

    def _lengths(self, name: str) -> ir.Value:
        return self._builder.stock(
            "ReduceSum", f"{name}.lengths", self._mask, [1], dims=["batch_size"], keepdims=0
        )


class Paged(Interface):
    attention = paged_attention

    def __init__(self, builder: GraphBuilder, cache_type: ir.DataType) -> None:
        super().__init__(builder, cache_type)
        self.ids = builder.input("input_ids", _INT64, "tokens")
        self.placement = {
            names.BLOCK_TABLE: builder.input(
                names.BLOCK_TABLE, ir.DataType.INT32, "batch_size", "most_pages"
            ),
            names.Q_LENS: builder.input(names.Q_LENS, _INT64, "batch_size"),
            names.KV_LENS: builder.input(names.KV_LENS, _INT64, "batch_size"),
        }
        self.sequences = {names.Q_LENS: self.placement[names.Q_LENS]}
        self._rows = builder.input(names.LOGITS_ROWS, _INT64, "logits_length")
        self.logits_dims = ["logits_length"]

    def cache_dims(self, heads: int, size: int) -> list[int | str]:
        return [names.PAGES, heads, names.PAGE_SIZE, size]

    def positions(self) -> ir.Value:
        return self._builder.input("position_ids", _INT64, "tokens")

    def wanted(self, name: str, x: ir.Value) -> ir.Value:
        return self._builder.stock("Gather", name, x, self._rows, dims=["logits_length", *dims_of(x)[1:]])

    def _lengths(self, name: str) -> ir.Value:
        return self.placement[names.KV_LENS]

    def _new_counts(self, name: str) -> ir.Value:
        return self.placement[names.Q_LENS]
