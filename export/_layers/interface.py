"""A decoder graph's inputs and outputs: sequences that lie end to end, and the states that they carry."""

from typing import Any

import onnx_ir as ir

from catlass_ep._model import graph_names as names
from catlass_ep._model.states import DeclaredState
from catlass_ep.export._families.description import Rotary
from catlass_ep.export._graph.builder import LOGITS_AXIS, TOKEN_AXIS, GraphBuilder, dims_of

CACHE_TYPES = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "int8": ir.DataType.INT8}
_INT64 = ir.DataType.INT64
_BOOL = ir.DataType.BOOL


class Interface:
    def __init__(self, builder: GraphBuilder, cache_type: ir.DataType) -> None:
        self._builder = builder
        self._frequencies: dict[Rotary, ir.Value] = {}
        self.cache_type = cache_type
        self.optional_inputs: list[ir.Value] = []
        self.states: list[DeclaredState] = []
        self._add_inputs()

    def _add_inputs(self) -> None:
        builder = self._builder
        self.ids = builder.input("input_ids", _INT64, TOKEN_AXIS)
        block_table = builder.input(names.BLOCK_TABLE, ir.DataType.INT32, "batch_size", "most_pages")
        self.q_lens = builder.input(names.Q_LENS, _INT64, "batch_size")
        self.kv_lens = builder.input(names.KV_LENS, _INT64, "batch_size")
        self._logits_rows = builder.input(names.LOGITS_ROWS, _INT64, LOGITS_AXIS)
        # The inputs that tell an attention op where each token belongs.
        self.placement = {"block_table": block_table, "q_lens": self.q_lens, "kv_lens": self.kv_lens}

    def positions(self) -> ir.Value:
        return self._builder.input("position_ids", _INT64, TOKEN_AXIS)

    def wanted(self, name: str, x: ir.Value) -> ir.Value:
        """The rows of x for the tokens that get logits."""
        return self._builder.stock("Gather", name, x, self._logits_rows, dims=[LOGITS_AXIS, *dims_of(x)[1:]])

    def past(self, layer: int, name: str, dims: list[int | str], window: int = 0) -> ir.Value:
        """Declares a state with a slot for each token. ``present`` must then give its new value.

        With a ``window``, the graph promises that a token reads only so many slots, its own included.
        """
        state = DeclaredState(names.PER_TOKEN, *_state_names(layer, name), window, True)
        self.states.append(state)
        return self._builder.input(state.past, self.cache_type, *dims)

    def recurrent(self, layer: int, name: str, *sizes: int, in_place: bool = False) -> ir.Value:
        """Likewise for a state of fixed size: fp32 [batch_size, *sizes], which starts as zeros.

        ``in_place`` promises that the new value may overwrite the old one.
        """
        state = DeclaredState(names.RECURRENT, *_state_names(layer, name), 0, in_place)
        self.states.append(state)
        return self._builder.input(state.past, ir.DataType.FLOAT, "batch_size", *sizes)

    def present(self, layer: int, name: str, value: ir.Value) -> None:
        _, value.name = _state_names(layer, name)
        self._builder.graph.outputs.append(value)

    def presented(self, layer: int, name: str) -> ir.Value:
        _, present = _state_names(layer, name)
        return next(value for value in self._builder.graph.outputs if value.name == present)

    def rotation(self, rotary: Rotary | None) -> dict[str, Any]:
        """An attention op's arguments for a rotary embedding."""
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
        """Under longrope, each sequence gets the short or the long frequencies by its final length."""
        stock = self._builder.stock
        name = "rotary_frequencies" + "_2" * len(self._frequencies)
        short = self._builder.constant(name, rotary.frequencies)
        if rotary.long_frequencies is None:
            return short
        # An initializer that is also an input is an optional input with a default.
        planned = self._builder.constant(names.PLANNED_LENGTHS, [0])
        planned.shape = ir.Shape(["planned_sequences"])
        self.optional_inputs = [planned]
        checked = self._checked_lengths(name, planned, rotary.long_after)
        lengths = stock("Max", f"{name}.planned", checked, planned)
        column = stock("Unsqueeze", f"{name}.column", lengths, [1], dims=["batch_size", 1])
        is_long = stock("Greater", f"{name}.is_long", column, [rotary.long_after], dtype=_BOOL)
        dims: list[Any] = ["batch_size", len(rotary.frequencies)]
        return stock(
            "Where", f"{name}.chosen", is_long, rotary.long_frequencies, short, dims=dims, dtype=short.dtype
        )

    def _checked_lengths(self, name: str, planned: ir.Value, long_after: int) -> ir.Value:
        """``kv_lens``. The run fails if a sequence turns long over a cache that it made while short."""
        stock = self._builder.stock
        past = stock("Sub", f"{name}.past", self.kv_lens, self.q_lens)
        has_past = stock("Greater", f"{name}.has_past", past, [0], dtype=_BOOL)
        known = stock("Max", f"{name}.known", past, planned)
        was_short = stock("LessOrEqual", f"{name}.was_short", known, [long_after], dtype=_BOOL)
        grows_long = stock("Greater", f"{name}.grows_long", self.kv_lens, [long_after], dtype=_BOOL)
        has_short_past = stock("And", f"{name}.was", has_past, was_short)
        is_stale = stock("And", f"{name}.is_stale", has_short_past, grows_long)
        index = stock("Cast", f"{name}.stale", is_stale, dtype=_INT64, to=int(_INT64))
        # ONNX has no assert, so force an out-of-range Gather whose name is the error text.
        message = f"past {long_after} tokens, run the whole sequence again on an empty cache"
        zeros = stock("Gather", message, [0], index, dims=["batch_size"])
        return stock("Add", f"{name}.checked", self.kv_lens, zeros)


def _state_names(layer: int, name: str) -> tuple[str, str]:
    """The names of a state's input and output."""
    return f"past_key_values.{layer}.{name}", f"present.{layer}.{name}"
