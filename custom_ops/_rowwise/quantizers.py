"""DynamicQuant and MxQuant."""

from typing import Annotated

import ml_dtypes
import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, runs_in
from catlass_ep.custom_ops._formats.weight import split_blocks
from catlass_ep.custom_ops._operands import number_types
from catlass_ep.custom_ops._operands.number_types import ELEMENTS, FLOATS, FP8, MX_BLOCK, MX_COARSE_BLOCK

_FLOOR = np.float32(1e-12)
# Below this, 127 over a row's largest magnitude would overflow.
_TINY = np.float32(1e-36)
_ONE, _NAN = 127, 255


def _largest(x: Array, axis: int | tuple[int, ...] = -1) -> Array:
    return np.asarray(np.abs(x).max(axis=axis, keepdims=True, initial=0))


def _last_axis(site: Site, more: int = 0) -> int:
    """Of `x` with ``more`` axes. Before 1.32, onnxruntime reduces no negative axis of an empty tensor."""
    return -1 if site.inputs["x"].shape is None else site.rank("x") + more - 1


def _emit_largest(g: Builder, x: ir.Value, axes: list[int]) -> ir.Value:
    """ReduceMax may drop a NaN, and a sum does not."""
    nans = g("ReduceSum", g("Where", g("IsNaN", x), x, 0.0), axes)
    return g("Add", g("Max", g("ReduceMax", g("Abs", x), axes), 0.0), nans)


@Op
def dynamic_quant(
    x: Annotated[Array, Port(FLOATS, "[..., K], or [B, M, N] by matrix", "The values.")],
    smooth: Annotated[Array | None, Port(("float32",), "[K]", "Multiplies each row first.")] = None,
    *,
    mode: Annotated[str, "`token` or `matrix`."] = "token",
) -> Annotated[
    tuple[Array, Array],
    Port(("int8", "float8_e4m3fn"), "that of `x`", "int8 by token, and e4m3 by matrix.", "q"),
    Port(("float32",), "[..., 1], or [B] by matrix", "`x * smooth` is about `q * scale`.", "scale"),
]:
    """Quantizes each row, or each matrix, with a scale of its own. The steps are in fp32, in this order:

        token:   u = x * smooth;  r = 127 / max(abs(u));  q = round(u * r);  scale = 1 / r
        matrix:  scale = max(max(abs(x)), 1e-12) / 448;  q = e4m3(x / scale)

    A row below 1e-36 gets zeros and the scale 0. One with a NaN or an infinity gets zeros and a NaN.
    """
    u = x.astype(np.float32) * (np.float32(1) if smooth is None else smooth.ravel())
    with np.errstate(all="ignore"):
        if mode == "matrix":
            scale = np.maximum(_largest(u, (1, 2)), _FLOOR) / np.float32(448)
            return (u / scale).clip(-448, 448).astype(ELEMENTS["e4m3"]), scale.ravel()
        largest = _largest(u)
        ratio, usable = np.float32(127) / largest, np.isfinite(largest) & (largest >= _TINY)
        return np.where(usable, np.rint(u * ratio), 0).astype(np.int8), np.where(
            usable, 1 / ratio, largest * 0
        )


@dynamic_quant.type_rule
def _dynamic_types(site: Site) -> list[ir.DataType]:
    return [
        ir.DataType.FLOAT8E4M3FN if site.attributes["mode"] == "matrix" else ir.DataType.INT8,
        ir.DataType.FLOAT,
    ]


@dynamic_quant.shape_rule
def _dynamic_shapes(site: Site) -> list[Dims]:
    x = site.dims("x")
    return [x, x[:1] if site.attributes["mode"] == "matrix" else [*x[:-1], 1]]


def emit_token_codes(
    g: Builder, x: ir.Value, last: int, smooth: ir.Value | None
) -> tuple[ir.Value, ir.Value]:
    """The codes as floats, and the scales."""
    u = g("Mul", x, g("Reshape", smooth, [-1])) if smooth else x
    largest = _emit_largest(g, u, [last])
    ratio = g("Div", 127.0, largest)
    usable = g("And", g("GreaterOrEqual", largest, _TINY), g("Less", largest, np.inf))
    codes = g("Where", usable, g("Round", g("Mul", u, ratio)), 0.0)
    return codes, g("Where", usable, g("Div", 1.0, ratio), g("Mul", largest, 0.0))


@dynamic_quant.body
def _dynamic_body(g: Builder, site: Site) -> list[ir.Value]:
    x, dtype = g.cast(site.inputs["x"]), _dynamic_types(site)[0]
    if site.attributes["mode"] != "matrix":
        codes, scale = emit_token_codes(g, x, _last_axis(site), site.inputs.get("smooth"))
        return [g.cast(codes, dtype), scale]
    scale = g("Div", g("Max", _emit_largest(g, x, [1, 2]), _FLOOR), 448.0)
    return [g.cast(g("Div", x, scale), dtype), g("Squeeze", scale, [1, 2])]


def _joined(blocks: Array, k: int) -> Array:
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])[..., :k]


def _limits(elem: str) -> tuple[float, int]:
    """The largest value, and its exponent."""
    largest = float(ml_dtypes.finfo(ELEMENTS[elem]).max)
    return largest, int(np.log2(largest))


@Op
def mx_quant(
    x: Annotated[Array, Port(FLOATS, "[..., K]", "The values.")],
    *,
    elem: Annotated[str, "`e4m3`, `e5m2` or `e2m1`."] = "e4m3",
    levels: Annotated[int, "1, or 2 with `e2m1` and an even K."] = 1,
) -> Annotated[
    tuple[Array, Array, Array],
    Port((*FP8, "uint8"), "[..., K], or [..., ceil(K / 2)] packed", "The elements.", "q"),
    Port(("uint8",), "[..., ceil(K / 64), 2]", "e8m0, for each 32 elements.", "scale"),
    Port(
        ("float32",),
        "[..., ceil(K / 512)]",
        "The second level; ones if there is none.",
        "scale0",
        optional=True,
    ),
]:
    """Quantizes along the last axis to elements with [MX scales](formats.md#mx-scales).

    With two levels, each run of 512 is first divided by `scale0 = max(abs(x)) / 6`, or by 1 if that maximum
    is below 1e-12, and rounded to the type of `x`.
    """
    k, (largest, top_exponent) = x.shape[-1], _limits(elem)
    runs = split_blocks(x.astype(np.float32), MX_COARSE_BLOCK)
    with np.errstate(all="ignore"):
        coarse = np.where(
            (levels == 1) | (_largest(runs) < _FLOOR), np.float32(1), _largest(runs) / np.float32(6)
        )
        blocks = split_blocks(_joined(runs / coarse, k).astype(x.dtype).astype(np.float64), MX_BLOCK)
        finite = np.isfinite(_largest(blocks))
        exponents = (np.floor(np.log2(_largest(blocks))) - top_exponent).clip(-127, 127)
        elements = _joined(np.where(finite, blocks / np.exp2(exponents), 0).clip(-largest, largest), k)
    codes = np.where(finite, exponents + _ONE, _NAN)[..., 0]
    pairs = split_blocks(codes - _ONE, 2) + _ONE
    q = number_types.pack_4bit(elements, elem) if elem == "e2m1" else elements.astype(ELEMENTS[elem])
    return q, pairs.astype(np.uint8), coarse[..., 0]


@mx_quant.type_rule
def _mx_types(site: Site) -> list[ir.DataType]:
    fp8 = {"e4m3": ir.DataType.FLOAT8E4M3FN, "e5m2": ir.DataType.FLOAT8E5M2}
    return [fp8.get(site.attributes["elem"], ir.DataType.UINT8), ir.DataType.UINT8, ir.DataType.FLOAT]


@mx_quant.shape_rule
def _mx_shapes(site: Site) -> list[Dims]:
    *rows, k = site.dims("x")
    stored = runs_in(k, 2) if site.attributes["elem"] == "e2m1" else k
    return [[*rows, stored], [*rows, runs_in(k, 2 * MX_BLOCK), 2], [*rows, runs_in(k, MX_COARSE_BLOCK)]]


def _emit_e2m1(g: Builder, x: ir.Value, added: int) -> ir.Value:
    """A code counts the midpoints below its magnitude. Ties go to the even code."""
    size = g("Unsqueeze", g("Abs", x), [-1])
    passed = g(
        "Concat",
        g("Greater", size, np.array([0.25, 1.25, 2.5, 5], np.float32)),
        g("GreaterOrEqual", size, np.array([0.75, 1.75, 3.5], np.float32)),
        axis=-1,
    )
    # The reciprocal tells the sign of a zero too.
    sign = g.cast(g("Less", g("Div", 1.0, x), 0.0), ir.DataType.INT32)
    count = g("ReduceSum", g.cast(passed, ir.DataType.INT32), [added], keepdims=0)
    return number_types.emit_packed(g, g("Add", count, g("Mul", sign, np.int32(8))))


@mx_quant.body
def _mx_body(g: Builder, site: Site) -> list[ir.Value]:
    x, elem = g.cast(site.inputs["x"]), site.attributes["elem"]
    rows, k, added = g("Shape", x, end=-1), g.size(x, -1), _last_axis(site, more=1)

    def split(values: ir.Value, size: int) -> ir.Value:
        padded = g.pad_to(values, -1, size)
        return g.reshape(padded, rows, g("Div", g.size(padded, -1), size), [size])

    def joined(blocks: ir.Value) -> ir.Value:
        return g.slice(g.reshape(blocks, rows, g("ReduceProd", g("Shape", blocks, start=-2))), -1, [0], k)

    runs = split(x, MX_COARSE_BLOCK)
    largest = _emit_largest(g, runs, [added])
    coarse = g("Expand", 1.0, g("Shape", largest))
    if site.attributes["levels"] == 2:
        coarse = g("Where", g("Less", largest, _FLOOR), 1.0, g("Div", largest, 6.0))
        x = g.rounded(joined(g("Div", runs, coarse)), site.dtype("x"))
    blocks = split(x, MX_BLOCK)
    largest = _emit_largest(g, blocks, [added])
    finite = g("Less", largest, np.inf)
    exponents = g("Max", g("Sub", number_types.emit_floor_log2(g, largest), float(_limits(elem)[1])), -127.0)

    divisors = g("Where", finite, g("Pow", 2.0, exponents), 1.0)
    # A lookup, since Where loses the sign of a zero.
    cleaned = g(
        "Gather",
        g("Concat", g("Reshape", blocks, [-1]), np.zeros(1, np.float32), axis=0),
        g("Where", finite, g.reshape(g.range(g("Size", blocks)), g("Shape", blocks)), -1),
    )
    elements = joined(g("Div", cleaned, divisors))
    pairs = g("Add", split(g("Squeeze", g("Where", finite, exponents, 128.0), [-1]), 2), 127.0)
    q = _emit_e2m1(g, elements, added) if elem == "e2m1" else g.cast(elements, _mx_types(site)[0])
    return [q, g.cast(pairs, ir.DataType.UINT8), g("Squeeze", coarse, [-1])]
