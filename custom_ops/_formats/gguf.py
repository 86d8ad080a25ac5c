"""The block types of GGUF files, as a file stores them. csrc/formats/gguf.h has their twins.

A block holds 32 or 256 consecutive weights of a row, in sub-blocks of 16 or 32:

    weight = scale * sub-scale * levels[code] + minimum * sub-minimum
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array

_BYTES = np.arange(256, dtype=np.uint8)
_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Plane(NamedTuple):
    """Where some bits of each of a block's numbers lie."""

    bytes: Array
    shifts: Array
    width: int


def _plane(count: int, offset: int, width: int, run: int) -> Plane:
    """Each ``run`` fields lie in consecutive bytes, and the next take the next higher bits of those bytes."""
    index = np.arange(count)
    in_byte = 8 // width
    shifts = index // run % in_byte * width
    return Plane(offset + index // (run * in_byte) * run + index % run, shifts.astype(np.uint8), width)


@dataclass(frozen=True, eq=False)
class Numbers:
    """Numbers in a block. The planes make up a code, from its lowest bits up, and a table gives its value."""

    planes: Sequence[Plane]
    values: Array

    def read(self, blocks: Array) -> Array:
        codes = np.zeros((*blocks.shape[:-1], len(self.planes[0].bytes)), np.uint8)
        first_bit = 0
        for plane in self.planes:
            codes |= (blocks[..., plane.bytes] >> plane.shifts & (1 << plane.width) - 1) << first_bit
            first_bit += plane.width
        return np.asarray(self.values.astype(np.float32)[codes])

    def emit(self, g: Builder, blocks: ir.Value, values: Array | None = None) -> ir.Value:
        """``read`` in a function body. ``values`` replaces the table."""
        codes: Any = np.uint8(0)
        first_bit = 0
        for plane in self.planes:
            shifted = g("BitShift", g("Gather", blocks, plane.bytes, axis=2), plane.shifts, direction="RIGHT")
            field = g("BitwiseAnd", shifted, np.uint8((1 << plane.width) - 1))
            codes = g("Add", g("Mul", field, np.uint8(1 << first_bit)), codes)
            first_bit += plane.width
        table = self.values.astype(np.float32) if values is None else values
        return g("Gather", table, g.cast(codes, ir.DataType.INT32))


def _numbers(count: int, *planes: tuple[int, int, int], values: Any) -> Numbers:
    """Each plane is its offset, width and run."""
    return Numbers([_plane(count, *plane) for plane in planes], np.asarray(values))


def _byte(offset: int, values: Array) -> Numbers:
    return _numbers(1, (offset, 8, 1), values=values)


@dataclass(frozen=True)
class Half:
    """An fp16 number in a block."""

    offset: int

    def read(self, blocks: Array) -> Array:
        return np.ascontiguousarray(blocks[..., self.offset : self.offset + 2]).view("<f2").astype(np.float32)

    def emit(self, g: Builder, blocks: ir.Value) -> ir.Value:
        """ONNX cannot reinterpret bytes. But the high byte gives a start, and a step for the low byte."""
        halves = _BYTES.astype(np.uint16) << 8
        with np.errstate(invalid="ignore"):
            starts = halves.view(np.float16).astype(np.float32)
            steps = (halves + 1).view(np.float16).astype(np.float32) - starts
        low = _byte(self.offset, _BYTES).emit(g, blocks)
        step = _byte(self.offset + 1, steps).emit(g, blocks)
        return g("Add", _byte(self.offset + 1, starts).emit(g, blocks), g("Mul", low, step))


_Factors = Sequence[Half | Numbers]


@dataclass(frozen=True, eq=False)
class GgufType:
    name: str
    size: int  # of a block, in weights
    bytes: int  # of a block
    levels: Numbers
    scale: _Factors  # their product is each sub-block's scale
    minimum: _Factors = ()  # likewise
    sub_block: int = 32
    # The bytes of a block tell a weight's type. Where two types have as many, this tells them apart.
    tensor_type: str = "uint8"

    @property
    def is_e2m1(self) -> bool:
        return self.name == "MXFP4"

    def tensor_of(self, rows: Array) -> Array:
        """A node's weight, from a file's bytes of each row."""
        return rows.reshape(len(rows), -1, self.bytes).view(self.tensor_type)

    def sub_blocks(self, weight: Array) -> tuple[Array, Array, Array | None]:
        """The levels as [N, sub-blocks, size], and the scales and any minimums as [N, sub-blocks, 1]."""
        blocks = weight.view(np.uint8)
        shape = (len(blocks), blocks.shape[1] * self.size // self.sub_block)

        def product(factors: _Factors) -> Array:
            return reduce(np.multiply, (factor.read(blocks) for factor in factors)).reshape(*shape, 1)

        levels = self.levels.read(blocks).reshape(*shape, self.sub_block)
        return levels, product(self.scale), product(self.minimum) if self.minimum else None

    def decode(self, weight: Array) -> Array:
        """[N, K] in fp32, exactly as llama.cpp decodes it."""
        levels, scales, minimums = self.sub_blocks(weight)
        values = levels * scales
        if minimums is not None:
            values += minimums
        return np.asarray(values.reshape(len(weight), weight.shape[1] * self.size))

    def emit_rows(self, g: Builder, weight: ir.Value, k: int) -> ir.Value:
        """``decode`` in a function body."""
        blocks = g.cast(weight, ir.DataType.UINT8)
        levels = g("Reshape", self.levels.emit(g, blocks), [0, k // self.sub_block, self.sub_block])
        values = g("Mul", levels, self._emit_product(g, self.scale, blocks, k))
        if self.minimum:
            values = g("Add", values, self._emit_product(g, self.minimum, blocks, k))
        return g("Reshape", values, [0, k])

    def emit_blocks(self, g: Builder, weight: ir.Value, k: int) -> tuple[ir.Value, ir.Value]:
        """Without minimums: the levels plus 128 as uint8 [N, sub-blocks, size], and their scales."""
        blocks = g.cast(weight, ir.DataType.UINT8)
        raised = self.levels.emit(g, blocks, (self.levels.values.astype(np.int16) + 128).astype(np.uint8))
        scales = g("Squeeze", self._emit_product(g, self.scale, blocks, k), [2])
        return g("Reshape", raised, [0, k // self.sub_block, self.sub_block]), scales

    def _emit_product(self, g: Builder, factors: _Factors, blocks: ir.Value, k: int) -> ir.Value:
        product = reduce(partial(g, "Mul"), (factor.emit(g, blocks) for factor in factors))
        return g("Reshape", product, [0, k // self.sub_block, 1])


def _six_bits(first: int, last_shift: int, sign: int) -> Numbers:
    """Eight sub-scales or sub-minimums of Q4_K and Q5_K. The first four have a byte of their own, from
    ``first`` on. The others have a nibble of the bytes 12 to 15, and the top bits of those four.
    """
    own = np.arange(first, first + 4)
    low = Plane(np.append(own, np.arange(12, 16)), np.array([0, last_shift], np.uint8).repeat(4), 4)
    high = Plane(np.append(own, own), np.array([4, 6], np.uint8).repeat(4), 2)
    return Numbers([low, high], sign * np.arange(64))


def _centred(count: int) -> Array:
    return np.arange(count) - count // 2


_SIGNED_BYTES = _BYTES.view(np.int8)
_SIX_BIT_SCALES = (Half(0), _six_bits(4, 0, 1))
_SIX_BIT_MINIMUMS = (Half(2), _six_bits(8, 4, -1))
# Twice the values of e2m1 are integers, and go with half the scale.
_DOUBLED_E2M1 = 2 * _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_HALVED_POWERS = np.exp2(_BYTES - 128.0)

GGUF_TYPES = {
    known.name: known
    for known in (
        GgufType("Q4_0", 32, 18, _numbers(32, (2, 4, 16), values=_centred(16)), [Half(0)]),
        GgufType("Q4_1", 32, 20, _numbers(32, (4, 4, 16), values=range(16)), [Half(0)], [Half(2)]),
        GgufType("Q5_0", 32, 22, _numbers(32, (6, 4, 16), (2, 1, 1), values=_centred(32)), [Half(0)]),
        GgufType("Q5_1", 32, 24, _numbers(32, (8, 4, 16), (4, 1, 1), values=range(32)), [Half(0)], [Half(2)]),
        GgufType("Q8_0", 32, 34, _numbers(32, (2, 8, 32), values=_SIGNED_BYTES), [Half(0)]),
        GgufType(
            "Q2_K",
            size=256,
            bytes=84,
            levels=_numbers(256, (16, 2, 32), values=range(4)),
            scale=[Half(80), _numbers(16, (0, 8, 16), values=_BYTES & 15)],
            minimum=[Half(82), _numbers(16, (0, 8, 16), values=-(np.arange(256) >> 4))],
            sub_block=16,
        ),
        GgufType(
            "Q3_K",
            size=256,
            bytes=110,
            levels=_numbers(256, (32, 2, 32), (0, 1, 32), values=_centred(8)),
            scale=[Half(108), _numbers(16, (96, 4, 8), (104, 2, 4), values=_centred(64))],
            sub_block=16,
        ),
        GgufType(
            "Q4_K",
            size=256,
            bytes=144,
            levels=_numbers(256, (16, 4, 32), values=range(16)),
            scale=_SIX_BIT_SCALES,
            minimum=_SIX_BIT_MINIMUMS,
        ),
        GgufType(
            "Q5_K",
            size=256,
            bytes=176,
            levels=_numbers(256, (48, 4, 32), (16, 1, 32), values=range(32)),
            scale=_SIX_BIT_SCALES,
            minimum=_SIX_BIT_MINIMUMS,
        ),
        GgufType(
            "Q6_K",
            size=256,
            bytes=210,
            levels=_numbers(256, (0, 4, 64), (128, 2, 32), values=_centred(64)),
            scale=[Half(208), _numbers(16, (192, 8, 16), values=_SIGNED_BYTES)],
            sub_block=16,
        ),
        GgufType(
            "IQ4_NL",
            size=32,
            bytes=18,
            levels=_numbers(32, (2, 4, 16), values=_NONLINEAR_LEVELS),
            scale=[Half(0)],
            tensor_type="int8",
        ),
        GgufType(
            "IQ4_XS",
            size=256,
            bytes=136,
            levels=_numbers(256, (8, 4, 16), values=_NONLINEAR_LEVELS),
            scale=[Half(0), _numbers(8, (4, 4, 1), (2, 2, 1), values=_centred(64))],
        ),
        GgufType("MXFP4", 32, 17, _numbers(32, (1, 4, 16), values=_DOUBLED_E2M1), [_byte(0, _HALVED_POWERS)]),
    )
}


def find_gguf_type(dtype: Any, shape: Sequence[Any]) -> GgufType | None:
    """The type of a weight that has no scales, or None for one of floats."""
    if len(shape) != 3:
        return None
    for known in GGUF_TYPES.values():
        if known.tensor_type == np.dtype(dtype).name and known.bytes == shape[2]:
            return known
    raise ValueError(f"the weight has no scales, but no GGUF type has blocks of {shape[2]} {np.dtype(dtype)}")
