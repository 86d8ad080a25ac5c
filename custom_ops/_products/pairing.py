"""Products by batch or by group, in NumPy and in function bodies."""

from collections.abc import Callable, Iterator
from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Port, Site
from catlass_ep.custom_ops._operands.operands import Storage

GroupList = Annotated[Array | None, Port(("int64",), "[G]", "Makes the op [grouped](formats.md#groups).")]
GroupAxis = Annotated[str, "`m` or `k`: the axis that the groups split."]
GroupListType = Annotated[int, "0 if `group_list` holds prefix sums, and 1 if counts."]


def group_slices(group_list: Array, holds_counts: int) -> Iterator[slice]:
    ends = np.cumsum(group_list) if holds_counts else group_list
    return map(slice, [0, *ends], ends)


def batched_product(a: Array, b: Array) -> Array:
    """On each batch axis, the smaller operand's matrices each serve a stretch of the larger one's."""
    a, b = (x.reshape((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape) for x in (a, b))
    for axis, sizes in enumerate(zip(a.shape[:-2], b.shape[:-2], strict=True)):
        if min(sizes) > 1:
            a, b = (np.repeat(x, max(sizes) // x.shape[axis], axis) for x in (a, b))
    return np.asarray(a @ b)


def by_group(
    a: Array,
    n: int,
    group_list: Array,
    holds_counts: int,
    axis: str,
    one: Callable[[int, slice, slice], Array],
) -> Array:
    """``one(group, rows, depth)`` gives a group's outputs."""
    y = np.zeros((len(group_list), len(a), n) if axis == "k" else (len(a), n))
    for group, own in enumerate(group_slices(group_list, holds_counts)):
        if axis == "k":
            y[group] = one(group, slice(None), own)
        elif own.stop > own.start:
            y[own] = one(group, own, slice(None))
    return y


def row_of(table: Array | None, group: int, missing: float) -> Array | float:
    """Of a table that all groups share, or that has a row for each."""
    return missing if table is None else (table[group] if table.ndim == 2 else table).astype(np.float64)


def emit_group_ends(g: Builder, site: Site) -> ir.Value:
    ends = site.inputs["group_list"]
    return g("CumSum", ends, 0) if site.attributes["group_list_type"] else ends


class EmittedProduct:
    """A @ B in a body. Groups are padded to the longest, and multiplied as one batch."""

    def __init__(self, g: Builder, site: Site, a: ir.Value, b: ir.Value) -> None:
        self._g, self._site = g, site
        self._row_groups: ir.Value | None = None
        ranks = [Storage.of(name, site.attributes).rank(site, name) for name in "ab"]
        if "group_list" not in site.inputs:
            self.rank, self.value = max(ranks), self._by_batch(a, b, ranks)
            return
        self._ends = emit_group_ends(g, site)
        self._starts = g.slice(g("Pad", self._ends, [1, 0]), 0, [0], [-1])
        self._longest = g("ReduceMax", g("Pad", g("Sub", self._ends, self._starts), [1, 0]))
        if site.attributes.get("group_axis") == "k":
            left = g("Transpose", self._padded_groups(g("Transpose", a)), perm=[0, 2, 1])
            self.rank, self.value = 3, g("MatMul", left, self._padded_groups(b))
            return
        rows = g.range(g.size(a, 0))
        passed = g.cast(g("GreaterOrEqual", g("Unsqueeze", rows, [1]), self._ends), ir.DataType.INT64)
        self._row_groups = g("ReduceSum", passed, [1], keepdims=0)
        self._used = g("Less", self._row_groups, g.size(self._ends, 0))
        within = g("Sub", rows, self.by_row(self._starts, 1))
        places = g("Where", self._used, g("Add", g("Mul", self._row_groups, self._longest), within), -1)
        products = g("Flatten", g("MatMul", self._padded_groups(a), b), axis=2)
        self.rank, self.value = 2, g("Gather", g("Pad", products, [0, 0, 1, 0]), places)

    def _by_batch(self, a: ir.Value, b: ir.Value, ranks: list[int]) -> ir.Value:
        g = self._g
        for axis in range(-min(ranks), -2):
            sizes = [g.size(x, axis) for x in (a, b)]
            count = g("Mul", g("Max", *sizes), g("Min", *sizes, [1]))
            a, b = (
                g("Gather", x, g("Div", g("Mul", g.range(count), size), g("Max", count, [1])), axis=axis)
                for x, size in zip((a, b), sizes, strict=True)
            )
        return g("MatMul", a, b)

    def _padded_groups(self, rows: ir.Value) -> ir.Value:
        g = self._g
        places = g("Add", g("Unsqueeze", self._starts, [1]), g.range(self._longest))
        inside = g("Less", places, g("Unsqueeze", self._ends, [1]))
        return g("Gather", g("Pad", rows, [0, 0, 1, 0]), g("Where", inside, places, -1))

    def by_row(self, table: ir.Value, rank: int) -> ir.Value:
        return self._g("Gather", self._g("Pad", table, [0] * rank + [1] + [0] * (rank - 1)), self._row_groups)

    def aligned(self, name: str, table: ir.Value) -> ir.Value:
        """An input [N] or [G, N], so that it broadcasts against the product."""
        if self._site.rank(name) == 1:
            return table
        return self.by_row(table, 2) if self._row_groups else self._g("Unsqueeze", table, [1])

    def with_bias(self, y: ir.Value) -> ir.Value:
        bias = self._site.inputs.get("bias")
        return self._g("Add", y, self.aligned("bias", self._g.cast(bias))) if bias else y

    def finished(self, y: ir.Value) -> ir.Value:
        """With zeros past the last group."""
        return self._g("Where", self._g("Unsqueeze", self._used, [1]), y, 0.0) if self._row_groups else y
