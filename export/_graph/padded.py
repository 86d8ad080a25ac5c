"""Derives model.onnx from the paged graph: padded batches, a mask, and one stretch of cache per sequence.

The pass copies the graph node by node, and the axis of tokens becomes two, [batch_size, sequence_length].
"""

from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._model import graph_names as names
from catlass_ep.custom_ops import DOMAIN, OPS
from catlass_ep.export._graph.builder import LOGITS_AXIS, TOKEN_AXIS, GraphBuilder, dims_of, plain_dims
from catlass_ep.export._output.store import ModelStore, add_initializer

# The padded graph's axes for each of the paged graph's.
_AXES = {
    TOKEN_AXIS: ["batch_size", "sequence_length"],
    LOGITS_AXIS: ["batch_size", LOGITS_AXIS],
    names.PAGES: ["batch_size"],
    names.PAGE_SIZE: ["past_sequence_length"],
}
# The ops that mix a sequence's tokens, each with the op that does so on a mask in place of _PLACEMENT.
_MASKED_OPS = {
    "PagedAttention": "CachedAttention",
    "SharedAttention": "SharedAttention",
    "CausalConv": "CausalConv",
    "LinearAttention": "LinearAttention",
}
_PLACEMENT = (names.BLOCK_TABLE, names.Q_LENS, names.KV_LENS)
# These ops treat each token alone, however many axes the tokens have. The second set does so on axis -1.
_ROWWISE_OPS = {
    *("QuantEmbedding", "QuantLinear", "ExpertLinear", "RouteTokens"),
    *("RmsNorm", "HeadNorm", "GatedNorm", "GatedActivation", "LayerNormalization"),
    *("Add", "Sub", "Mul", "Div", "Tanh", "Sigmoid"),
}
_LAST_AXIS_OPS = {"Concat", "Split", "Gather"}


def unpaddable_node(graph: ir.Graph) -> ir.Node | None:
    """The first node that the pass cannot convert, if there is one."""
    return next((node for node in graph if not _has_padded_form(node)), None)


def padded_model(paged: ir.Model, store: ModelStore) -> ir.Model:
    """A model on the same constants. The paged one must have no ``unpaddable_node``."""
    graph = _Padder(paged.graph, GraphBuilder(store, "fp32")).convert()
    return ir.Model(graph, ir_version=paged.ir_version, metadata_props=dict(paged.metadata_props))


def _has_padded_form(node: ir.Node) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value]
    if not any(value.name == names.BLOCK_TABLE or _AXES.keys() & plain_dims(value) for value in values):
        return True
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0:
        # Either a look-up in a table, or the choice of the tokens that get logits.
        return values[0].is_initializer() or _picks_logits_rows(node)
    if node.op_type in _LAST_AXIS_OPS:
        return node.attributes.get_int("axis") == -1
    return node.op_type in _ROWWISE_OPS or node.op_type in _MASKED_OPS


def _picks_logits_rows(node: ir.Node) -> bool:
    return any(value and value.name == names.LOGITS_ROWS for value in node.inputs)


def _padded_dims(value: ir.Value) -> list[Any]:
    return [padded for dim in plain_dims(value) for padded in _AXES.get(dim, [dim])]


class _Padder:
    def __init__(self, paged: ir.Graph, builder: GraphBuilder) -> None:
        self._paged = paged
        self._builder = builder
        self._stock = builder.stock
        self._ids = builder.input("input_ids", ir.DataType.INT64, *_AXES[TOKEN_AXIS])
        self._mask = builder.input("attention_mask", ir.DataType.INT64, "batch_size", "total_sequence_length")
        # What stands for each of the paged graph's values, by name.
        self._values: dict[str | None, ir.Value] = {"input_ids": self._ids}

    def convert(self) -> ir.Graph:
        graph = self._builder.graph
        for node in self._paged:
            for old, new in zip(node.outputs, self._add_node(node), strict=True):
                new.name = old.name
                self._values[old.name] = new
        for name in (names.PLANNED_LENGTHS, names.LOGITS_START):
            if name in graph.initializers:
                graph.inputs.append(graph.initializers[name])
        graph.outputs.extend(self._values[value.name] for value in self._paged.outputs)
        logits, *states = graph.outputs
        # onnxruntime-genai reads from this 1 that prefill gives only the last position.
        logits.shape = ir.Shape(["batch_size", 1, dims_of(logits)[-1]])
        for state in states:
            state.shape = ir.Shape([dim or "present_sequence_length" for dim in plain_dims(state)])
        return graph

    def _add_node(self, node: ir.Node) -> list[ir.Value]:
        name = str(node.name)
        if node.domain == DOMAIN:
            site = OPS[node.op_type].site(node)
            inputs = {port: self._value(x) for port, x in site.inputs.items() if port not in _PLACEMENT}
            if node.op_type in _MASKED_OPS:
                inputs["attention_mask"] = self._mask
            op = OPS[_MASKED_OPS.get(node.op_type, node.op_type)]
            return self._builder.ours(op, name, len(node.outputs), **inputs, **site.attributes)
        if _picks_logits_rows(node):
            x = self._value(node.inputs[0])
            dims = _padded_dims(node.outputs[0])
            return [self._stock("GatherND", name, x, self._wanted_places, dims=dims, batch_dims=1)]
        operands = [value and self._value(value) for value in node.inputs]
        outputs = [ir.Value(type=old.type, shape=ir.Shape(_padded_dims(old))) for old in node.outputs]
        self._builder.graph.append(
            ir.node(node.op_type, operands, node.attributes, outputs=outputs, name=name)
        )
        return outputs

    def _value(self, old: ir.Value | None) -> ir.Value:
        assert old is not None
        if old.name not in self._values:
            self._values[old.name] = self._add_source(old)
        return self._values[old.name]

    def _add_source(self, old: ir.Value) -> ir.Value:
        """What stands for a constant or an input of the paged graph."""
        if old.const_value is not None:
            constant = add_initializer(self._builder.graph, old.const_value)
            constant.shape = old.shape
            return constant
        if old.name in (names.Q_LENS, names.KV_LENS):
            mask = self._new_mask if old.name == names.Q_LENS else self._mask
            return self._stock("ReduceSum", old.name, mask, [1], dims=["batch_size"], keepdims=0)
        if old.name == "position_ids":
            before = self._stock("CumSum", "positions.before", self._mask, np.array(1), exclusive=1)
            # Padding takes position 0, since on the right it could pass the last one.
            real = self._stock("Mul", "positions.real", before, self._mask)
            return self._tail("positions", real, self._new_start, "sequence_length")
        assert old.name is not None and old.dtype is not None
        return self._builder.input(old.name, old.dtype, *_padded_dims(old))

    def _tail(self, name: str, x: ir.Value, start: ir.Value, length: str) -> ir.Value:
        """x[..., start:]"""
        end = self._builder.constant("slice_end", [np.iinfo(np.int64).max])
        axis = self._builder.constant("slice_axis", [-1])
        return self._stock("Slice", name, x, start, end, axis, dims=[*dims_of(x)[:-1], length])

    @cached_property
    def _new_count(self) -> ir.Value:
        return self._stock("Shape", "new.count", self._ids, dims=[1], start=1)

    @cached_property
    def _new_start(self) -> ir.Value:
        return self._stock("Neg", "new.start", self._new_count)

    @cached_property
    def _new_mask(self) -> ir.Value:
        """[batch_size, sequence_length]: 0 where a new token is padding."""
        return self._tail("new.mask", self._mask, self._new_start, "sequence_length")

    @cached_property
    def _wanted_places(self) -> ir.Value:
        """Padding on the right stands for the last real token, whose logits onnxruntime-genai expects."""
        stock = self._stock
        start = self._builder.constant(names.LOGITS_START, [-1])
        count = stock("Squeeze", "wanted.count", self._new_count, dims=[])
        every = stock("Range", "wanted.every", np.array(0), count, np.array(1), dims=["sequence_length"])
        asked = self._tail("wanted.asked", every, start, LOGITS_AXIS)
        last = stock(
            "ArgMax", "wanted.last", self._new_mask, dims=["batch_size", 1], axis=1, select_last_index=1
        )
        real = stock("Min", "wanted.real", asked, last, dims=_AXES[LOGITS_AXIS])
        return stock("Unsqueeze", "wanted.places", real, [2], dims=[*dims_of(real), 1])
