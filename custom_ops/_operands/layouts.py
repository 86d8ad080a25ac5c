"""Tiled layouts, and FormatCast."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder, Operand
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive, runs_in
from catlass_ep.custom_ops._formats.format import pack, unpack
from catlass_ep.custom_ops._operands.number_types import FLOATS, FP8, emit_nibbles, emit_packed

_RUN = 16


@dataclass(frozen=True)
class Tiling:
    """Some axes are padded and each split into (runs, run). The axes are then reordered."""

    rank: int
    runs: dict[int, int]
    order: tuple[int, ...]
    merged: int = 1  # this many leading axes finally become one

    @classmethod
    def nz(cls, rank: int, run: int) -> "Tiling":
        return cls(
            rank, {rank - 2: _RUN, rank - 1: run}, (*range(rank - 2), rank, rank - 2, rank - 1, rank + 1)
        )

    @classmethod
    def named(cls, name: str, rank: int, bits: int) -> "Tiling":
        if name in ("nz", "nz32"):
            return cls.nz(rank, 32 if name == "nz32" else 256 // bits)
        return {
            "nc1hwc0": cls(4, {1: _RUN}, (0, 1, 3, 4, 2)),
            "ndc1hwc0": cls(5, {1: _RUN}, (0, 3, 1, 4, 5, 2)),
            "filter2d": cls(4, {1: _RUN}, (1, 3, 4, 0, 2)),
            "filter3d": cls(5, {0: _RUN, 1: _RUN}, (4, 2, 5, 6, 0, 1, 3), merged=4),
        }[name]

    def _split(self, shape: Dims) -> list[Any]:
        pieces = [
            [runs_in(n, self.runs[i]), self.runs[i]] if i in self.runs else [n] for i, n in enumerate(shape)
        ]
        return [size for piece in pieces for size in piece]

    def tiled_shape(self, shape: Dims) -> list[Any]:
        sizes = [self._split(shape)[axis] for axis in self.order]
        first = derive(lambda *dims: math.prod(dims), *sizes[: self.merged]) if self.merged > 1 else sizes[0]
        return [first, *sizes[self.merged :]]

    def tile(self, x: Array) -> Array:
        padded = np.pad(x, [(0, -size % self.runs.get(axis, 1)) for axis, size in enumerate(x.shape)])
        return padded.reshape(self._split(x.shape)).transpose(self.order).reshape(self.tiled_shape(x.shape))

    def untile(self, x: Array, shape: Sequence[int] | None = None) -> Array:
        """Without a shape, the padding stays."""
        if shape is not None:
            x = x.reshape([self._split(shape)[axis] for axis in self.order])
        x, sizes = x.transpose(np.argsort(self.order)), iter(np.array(x.shape)[np.argsort(self.order)])
        padded = x.reshape(
            [next(sizes) * (next(sizes) if axis in self.runs else 1) for axis in range(self.rank)]
        )
        return padded if shape is None else padded[tuple(map(slice, shape))]

    def emit_tile(self, g: Builder, x: ir.Value) -> ir.Value:
        sizes: list[Operand] = []
        for axis in range(self.rank):
            if run := self.runs.get(axis):
                x = g.pad_to(x, axis, run)
            sizes += [g("Div", g.size(x, axis), run), [run]] if run else [g.size(x, axis)]
        x = g("Transpose", g.reshape(x, *sizes), perm=list(self.order))
        return g.reshape(x, g("ReduceProd", g("Shape", x, end=self.merged)), g("Shape", x, start=self.merged))

    def emit_untile(self, g: Builder, x: ir.Value, kernel: Sequence[int] = ()) -> ir.Value:
        """The padding stays. A merged axis needs the kernel's shape to be split again."""
        if self.merged > 1:
            runs = g("Div", g.size(x, 0), math.prod(kernel))
            x = g.reshape(x, [kernel[0]], runs, list(kernel[1:]), g("Shape", x, start=1))
        x = g("Transpose", x, perm=np.argsort(self.order).tolist())
        sizes, axis = [], 0
        for run in map(self.runs.get, range(self.rank)):
            sizes.append(g("Mul", g.size(x, axis), run or 1))
            axis += 2 if run else 1
        return g.reshape(x, *sizes)


_TYPES = (*FLOATS, *FP8, "int8", "uint8", "int32")


@Op
def format_cast(
    x: Annotated[Array, Port(_TYPES, "as `src` says", "The elements.")],
    *,
    src: Annotated[str, "`nd`, `nz`, `nz32`, `nc1hwc0`, `ndc1hwc0`, `filter2d` or `filter3d`."] = "nd",
    dst: Annotated[str, "Likewise. Exactly one of the two is `nd`."] = "nd",
    elem: Annotated[str, "`int4` or `e2m1`, if `x` is uint8 and holds pairs of those."] = "",
    shape: Annotated[tuple[int, ...], "The plain tensor's, in elements. Needed if `dst` is `nd`."] = (),
) -> Annotated[Array, Port(_TYPES, "as `dst` says", "The same elements.", "y", type_of="x")]:
    """Moves elements, bit for bit, between a plain tensor and a [tiled layout](formats.md#layouts).

    Padding is written as zeros, and dropped on the way back.
    """
    elements = unpack(x, 4) if elem else x
    tiling = Tiling.named(dst if src == "nd" else src, len(shape) or x.ndim, 4 if elem else 8 * x.itemsize)
    y = (
        tiling.tile(elements[..., : shape[-1] if shape else None])
        if src == "nd"
        else tiling.untile(elements, shape)
    )
    return pack(y, 4) if elem else y


def _tiling(site: Site) -> Tiling:
    src, dst, shape = (site.attributes[key] for key in ("src", "dst", "shape"))
    bits = 4 if site.attributes["elem"] else site.dtype("x").bitwidth
    return Tiling.named(dst if src == "nd" else src, len(shape) or site.rank("x"), bits)


@format_cast.shape_rule
def _format_cast_shapes(site: Site) -> list[Dims]:
    in_byte = 2 if site.attributes["elem"] else 1
    *front, last = site.dims("x")
    dims = list(site.attributes["shape"]) or [*front, derive(lambda size: size * in_byte, last)]
    if site.attributes["src"] == "nd":
        dims = _tiling(site).tiled_shape(dims)
    return [[*dims[:-1], runs_in(dims[-1], in_byte)]]


@format_cast.body
def _format_cast_body(g: Builder, site: Site) -> list[ir.Value]:
    x, dtype, shape = site.inputs["x"], site.dtype("x"), list(site.attributes["shape"])
    wide = ir.DataType.INT32 if dtype.is_integer() else ir.DataType.FLOAT
    x = emit_nibbles(g, x) if site.attributes["elem"] else g.cast(x, wide)
    if site.attributes["src"] != "nd":
        x = _tiling(site).emit_untile(g, x, shape[2:])
    if shape:
        x = g("Slice", x, [0] * len(shape), shape)
    if site.attributes["src"] == "nd":
        x = _tiling(site).emit_tile(g, x)
    if dtype == ir.DataType.FLOAT8E5M2:
        return [g("Cast", x, to=int(dtype), saturate=0)]
    return [emit_packed(g, x) if site.attributes["elem"] else g.cast(x, dtype)]
