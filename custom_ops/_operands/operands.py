"""How the attributes of a matrix op turn its stored inputs into A [..., M, K] and B [..., K, N]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Site, derive
from catlass_ep.custom_ops._operands.layouts import Tiling
from catlass_ep.custom_ops._operands.number_types import decode, emit_decode

TransA = Annotated[int, "1 if `a` is stored [K, M]."]
TransB = Annotated[int, "1 if `b` is stored [N, K]."]
HiddenSize = Annotated[int, "The size, where packing or padding hides it; -1 for the stored size."]
Variant = Annotated[str, "The [kernel](kernels.md#variants). A session option overrides it."]

# Where the rows of a tensor with five axes are.
_ROW_AXES = {"BSNGD": 1, "SBNGD": 0}


@dataclass(frozen=True, kw_only=True)
class StoredAs:
    """The attributes that say how the operands of each matmul are stored."""

    trans_a: TransA = 0
    trans_b: TransB = 0
    b_format: Annotated[
        str, "`nd`, or the [layout](formats.md#layouts) `nz` or `nz32`, applied to `b` as stored."
    ] = "nd"
    n: HiddenSize = -1
    k: HiddenSize = -1


def row_axis(batch_layout: str, rank: int) -> int:
    return _ROW_AXES.get(batch_layout, rank - 2) if rank == 5 else rank - 2


def _moved(rank: int, source: int, destination: int) -> list[int]:
    order = [axis for axis in range(rank) if axis != source]
    order.insert(destination, source)
    return order


@dataclass(frozen=True)
class Storage:
    """Sizes are those of the logical matrix, or -1."""

    transposed: bool = False
    format: str = "nd"
    element: str = ""
    batch_layout: str = "normal"
    rows: int = -1
    columns: int = -1

    @classmethod
    def of(cls, name: str, attributes: Mapping[str, Any]) -> "Storage":
        """Of the operand ``a`` or ``b``."""
        m, n, k = attributes.get("extent") or [attributes.get(size, -1) for size in "mnk"]
        return cls(
            bool(attributes[f"trans_{name}"]),
            attributes.get(f"{name}_format", "nd"),
            attributes.get(f"{name}_type", ""),
            attributes.get("batch_layout", "normal"),
            *((m, k) if name == "a" else (k, n)),
        )

    def read(self, stored: Array) -> Array:
        x = decode(stored, self.element)
        if self.format != "nd":
            x = Tiling.nz(x.ndim - 2, x.shape[-1]).untile(x)
        x = np.moveaxis(x, row_axis(self.batch_layout, x.ndim), -2)
        x = x.swapaxes(-1, -2) if self.transposed else x
        return x[..., : None if self.rows < 0 else self.rows, : None if self.columns < 0 else self.columns]

    def dims(self, site: Site, name: str) -> list[Any]:
        dims = site.dims(name)
        if site.dtype(name) == ir.DataType.UINT8:
            dims[-1] = derive(lambda size: 2 * size, dims[-1])
        if self.format != "nd":
            dims[-4:] = [derive(lambda a, b: a * b, dims[i], dims[j]) for i, j in [(-3, -2), (-4, -1)]]
        *batch, rows, columns = (dims[axis] for axis in self._order(len(dims)))
        return [*batch, rows if self.rows < 0 else self.rows, columns if self.columns < 0 else self.columns]

    def rank(self, site: Site, name: str) -> int:
        return site.rank(name) - (0 if self.format == "nd" else 2)

    def emit(self, g: Builder, site: Site, name: str) -> ir.Value:
        x, rank = emit_decode(g, site.inputs[name], self.element), self.rank(site, name)
        if self.format != "nd":
            bits = 4 if site.dtype(name) == ir.DataType.UINT8 else site.dtype(name).bitwidth
            x = Tiling.named(self.format, rank, bits).emit_untile(g, x)
        x = g("Transpose", x, perm=self._order(rank))
        for axis, size in [(-2, self.rows), (-1, self.columns)]:
            x = x if size < 0 else g.slice(x, axis, [0], [size])
        return x

    def _order(self, rank: int) -> list[int]:
        *batch, rows, columns = _moved(rank, row_axis(self.batch_layout, rank), rank - 2)
        return [*batch, columns, rows] if self.transposed else [*batch, rows, columns]


def output_order(batch_layout: str, rank: int) -> list[int]:
    """The permutation from [..., M, N] to the output as it is stored."""
    return _moved(rank, rank - 2, row_axis(batch_layout, rank))


def product_dims(site: Site) -> Dims:
    (*a, m, _), (*b, _, n) = (Storage.of(name, site.attributes).dims(site, name) for name in "ab")
    if "group_list" in site.inputs:
        return [site.dims("group_list")[0], m, n] if site.attributes.get("group_axis") == "k" else [m, n]
    a, b = [1] * (len(b) - len(a)) + a, [1] * (len(a) - len(b)) + b
    batch = [x if y == 1 or x == y else y if x == 1 else derive(max, x, y) for x, y in zip(a, b, strict=True)]
    dims = [*batch, m, n]
    return [dims[axis] for axis in output_order(site.attributes.get("batch_layout", "normal"), len(dims))]
