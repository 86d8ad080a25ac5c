"""Number formats: their codes in NumPy, and the same in function bodies."""

from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import pack, unpack

FLOATS = ("float32", "float16", "bfloat16")
FP8 = ("float8_e4m3fn", "float8_e5m2")
ELEMENTS: dict[str, Any] = {
    "int4": ml_dtypes.int4,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
MX_BLOCK, MX_COARSE_BLOCK = 32, 512
OUT_DTYPE_DOC = "The output's ONNX type number; 0 for {}."

_SCALE_BITS = 0xFFFFE000


def pack_4bit(values: Array, element: str) -> Array:
    """Rounds to ``int4`` or ``e2m1``, and packs two codes in each byte of the last axis, the first low."""
    return pack(values.astype(ELEMENTS[element]).view(np.uint8) & 15, 4)


def _nibble_values(element: str) -> Array:
    return np.asarray(np.arange(16, dtype=np.uint8).view(ELEMENTS[element]), np.float32)


def decode(stored: Array, element: str = "") -> Array:
    """In float64. A uint8 array holds pairs of ``element``."""
    if stored.dtype == np.uint8:
        return np.asarray(_nibble_values(element).astype(np.float64)[unpack(stored, 4)])
    return stored.astype(np.float64)


def emit_nibbles(g: Builder, packed: ir.Value) -> ir.Value:
    """The codes, in int32."""
    column = g("Unsqueeze", g.cast(packed, ir.DataType.INT32), [-1])
    pairs = g("Concat", g("Mod", column, np.int32(16)), g("Div", column, np.int32(16)), axis=-1)
    return g.reshape(pairs, g("Shape", packed, end=-1), g("Mul", g("Shape", packed, start=-1), 2))


def emit_packed(g: Builder, codes: ir.Value) -> ir.Value:
    """From int32 codes."""
    padded = g.pad_to(codes, -1, 2)
    low, high = (g("Slice", padded, [first], [np.iinfo(np.int64).max], [-1], [2]) for first in (0, 1))
    return g.cast(g("Add", low, g("Mul", high, np.int32(16))), ir.DataType.UINT8)


def emit_decode(g: Builder, stored: ir.Value, element: str = "") -> ir.Value:
    if stored.dtype == ir.DataType.UINT8:
        return g("Gather", _nibble_values(element), emit_nibbles(g, stored))
    return g.cast(stored)


def decode_scale(scale: Array) -> Array:
    if scale.dtype == np.uint64:
        scale = (scale & np.uint64(_SCALE_BITS)).astype(np.uint32).view(np.float32)
    return scale.astype(np.float64)


def emit_scale(g: Builder, scale: ir.Value) -> ir.Value:
    if scale.dtype != ir.DataType.UINT64:
        return g.cast(scale)
    bits = g.cast(g("BitwiseAnd", scale, np.uint64(_SCALE_BITS)), ir.DataType.INT64)
    exponent = g("Mod", g("Div", bits, 1 << 23), 256)
    significand = g("Add", g("Mod", bits, 1 << 23), g("Mul", g("Min", exponent, 1), 1 << 23))
    signed = g("Mul", significand, g("Sub", 1, g("Mul", g("Div", bits, 1 << 31), 2)))
    return g("Mul", g.cast(signed), g("Pow", 2.0, g.cast(g("Sub", g("Max", exponent, 1), 150))))


def round_hf32(x: Array, ties: str) -> Array:
    """Of fp32, to a mantissa of 10 bits."""
    step = np.exp2(np.maximum(np.frexp(x)[1], -125) - 11.0)
    steps = x / step
    rounded = np.rint(steps) if ties == "even" else np.trunc(steps + np.copysign(0.5, steps))
    return np.asarray(rounded * step, np.float32)


def emit_floor_log2(g: Builder, magnitude: ir.Value) -> ir.Value:
    """Exact, and -126 for anything smaller."""
    x = g("Max", magnitude, 2.0**-126)
    guess = g("Round", g("Div", g("Log", x), float(np.log(2))))
    return g("Sub", guess, g.cast(g("Less", x, g("Pow", 2.0, guess))))


def emit_hf32(g: Builder, x: ir.Value, ties: str) -> ir.Value:
    step = g("Pow", 2.0, g("Sub", emit_floor_log2(g, g("Abs", x)), 10.0))
    steps = g("Div", x, step)
    away = ties == "away" and g("Mul", g("Sign", steps), g("Floor", g("Add", g("Abs", steps), 0.5)))
    return g("Where", g("IsInf", x), x, g("Mul", away or g("Round", steps), step))


def saturate_if_int8(y: Array, out_dtype: int) -> Array:
    return np.rint(np.nan_to_num(y)).clip(-128, 127) if out_dtype == ir.DataType.INT8 else y


def emit_output(g: Builder, y: ir.Value, dtype: ir.DataType) -> ir.Value:
    if dtype == ir.DataType.INT8:
        y = g("Clip", g("Round", g("Where", g("IsNaN", y), 0.0, y)), -128.0, 127.0)
    return g.cast(y, dtype)
