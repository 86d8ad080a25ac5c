"""QuantMatmul, DequantMatmul and MxMatmul."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site
from catlass_ep.custom_ops._formats.weight import E8M0_VALUES
from catlass_ep.custom_ops._operands import number_types
from catlass_ep.custom_ops._operands.number_types import FLOATS, FP8, MX_BLOCK, MX_COARSE_BLOCK, OUT_DTYPE_DOC
from catlass_ep.custom_ops._operands.operands import HiddenSize, Storage, StoredAs, Variant, product_dims
from catlass_ep.custom_ops._products.pairing import (
    EmittedProduct,
    GroupAxis,
    GroupList,
    GroupListType,
    batched_product,
    by_group,
    row_of,
)

_CODES = ("int8", "uint8", "float8_e4m3fn")
_MX_CODES = (*FP8, "uint8")
_DOUBLE = ir.DataType.DOUBLE


def _repeated(scales: Array, axis: int, run: int, size: int) -> Array:
    return np.take(scales, np.arange(size) // run, axis)


def _emit_repeated(g: Builder, scales: ir.Value, axis: int, run: int, size: ir.Value) -> ir.Value:
    return g("Gather", scales, g("Div", g.range(size), run), axis=axis)


@Op
def quant_matmul(
    a: Annotated[Array, Port(_CODES, "[M, K]", "int8, packed int4, or fp8.")],
    b: Annotated[Array, Port(_CODES, "[K, N], or [G, K, N] if grouped on M", "Likewise.")],
    a_scale: Annotated[Array | None, Port(FLOATS, "as `a_mode` says", "1 if left out.")] = None,
    b_scale: Annotated[
        Array | None,
        Port((*FLOATS, "uint64"), "as `b_mode` says", "A [scale](formats.md#scales); 1 if left out."),
    ] = None,
    bias: Annotated[Array | None, Port(("float32",), "[N], or [G, N] if grouped", "Added last.")] = None,
    group_list: GroupList = None,
    *,
    a_mode: Annotated[
        str, "`none`; `tensor`: [1]; `token`: [M], or [G, M] on K; `group`: [M, ceil(K / block)]."
    ] = "none",
    b_mode: Annotated[
        str,
        "`none`; `tensor`: [1]; `channel`: [N] or [G, N]; `block`: [G?, ceil(K / block), ceil(N / block)].",
    ] = "none",
    block: Annotated[int, "A multiple of 32, for the modes `group` and `block`, which go together."] = 128,
    a_type: Annotated[str, "`int4`, if `a` is packed."] = "",
    b_type: Annotated[str, "`int4`, if `b` is packed."] = "",
    m: HiddenSize = -1,
    group_axis: GroupAxis = "m",
    group_list_type: GroupListType = 0,
    stored_as: StoredAs,
    out_dtype: Annotated[int, OUT_DTYPE_DOC.format("fp16") + " int32 takes no scale or bias."] = 0,
    variant: Variant = "auto",
) -> Annotated[
    Array,
    Port((*FLOATS, "int8", "int32"), "[M, N], or [G, M, N] on K", "The result.", "y", default_type="float16"),
]:
    """W8A8, W4A8, W4A4 and fp8: the codes' products are summed, and then scaled.

        y = (a @ b) * b_scale * a_scale + bias

    With scales by block, each block of K has a sum of its own. There are no zero points. Integers are summed
    exactly, and wrap around past int32, which takes a K of 131,072 or more. fp8 goes only with fp8, is summed
    in fp32, and takes neither scales by block nor an int32 output.
    """
    attributes = locals() | vars(stored_as)
    left, storage = Storage.of("a", attributes).read(a), Storage.of("b", attributes)
    stacked = group_list is not None and group_axis == "m"
    width = storage.read(b[:1] if stacked else b).shape[-1]
    scales = None if b_scale is None else number_types.decode_scale(b_scale)

    def one(group: int, rows: slice, depth: slice) -> Array:
        x, w = left[rows, depth], storage.read(b[group] if stacked else b)[depth]
        if a_mode != "group":
            by_row = np.broadcast_to(row_of(a_scale, group, 1), len(left))[rows, None]
            return np.asarray(x @ w * row_of(scales, group, 1) * by_row + row_of(bias, group, 0))
        if a_scale is not None:
            x = x * _repeated(a_scale[rows].astype(np.float64), 1, block, len(w))
        if scales is not None:
            by_depth = _repeated(scales[group] if scales.ndim == 3 else scales, 0, block, len(w))
            w = w * _repeated(by_depth, 1, block, width)
        return np.asarray(x @ w + row_of(bias, group, 0))

    if group_list is None:
        y = one(0, slice(None), slice(None))
    else:
        y = by_group(left, width, group_list, group_list_type, group_axis, one)
    return number_types.saturate_if_int8(y, out_dtype)


@quant_matmul.body
def _quant_matmul_body(g: Builder, site: Site) -> list[ir.Value]:
    attributes = site.attributes
    (dtype,) = quant_matmul.output_types(site)
    # float64 holds every sum exactly.
    a, b = (g.cast(Storage.of(name, attributes).emit(g, site, name), _DOUBLE) for name in "ab")
    a_scale, b_scale = (
        x and number_types.emit_scale(g, x) for x in map(site.inputs.get, ("a_scale", "b_scale"))
    )
    if attributes["a_mode"] == "group":
        block, k, n = attributes["block"], g.size(a, 1), g.size(b, -1)
        if a_scale:
            a = g("Mul", a, g.cast(_emit_repeated(g, a_scale, 1, block, k), _DOUBLE))
        if b_scale:
            by_depth = _emit_repeated(g, b_scale, -2, block, k)
            b = g("Mul", b, g.cast(_emit_repeated(g, by_depth, -1, block, n), _DOUBLE))
        a_scale = b_scale = None
    product = EmittedProduct(g, site, a, b)
    if dtype == ir.DataType.INT32:
        return [g.cast(g.cast(product.value, ir.DataType.INT64), dtype)]
    y = g.cast(product.value)
    if b_scale:
        y = g("Mul", y, product.aligned("b_scale", b_scale))
    if a_scale:
        y = g("Mul", y, g("Unsqueeze", a_scale, [-1]))
    return [number_types.emit_output(g, product.finished(product.with_bias(y)), dtype)]


@Op
def dequant_matmul(
    a: Annotated[Array, Port((*FLOATS, *FP8), "[M, K]", "The activations.")],
    b: Annotated[Array, Port(("int8", *FP8), "[K, N]", "The weight's codes.")],
    scale: Annotated[Array | None, Port(FLOATS, "[1] or [N]", "1 if left out.")] = None,
    offset: Annotated[
        Array | None, Port(FLOATS, "[1] or [N]", "Added, unlike a zero point; 0 if left out.")
    ] = None,
    *,
    stored_as: StoredAs,
    out_dtype: Annotated[int, OUT_DTYPE_DOC.format("fp16")] = 0,
    variant: Variant = "auto",
) -> Annotated[Array, Port(FLOATS, "[M, N]", "The result.", "y", default_type="float16")]:
    """W8A16 and plain fp8: narrow operands are widened, and multiplied as floats.

        y = a @ round((b + offset) * scale)

    The weight is computed in fp32 and rounded to the type of `a`, or to fp16 if that is fp8.
    """
    attributes = locals() | vars(stored_as)
    w = Storage.of("b", attributes).read(b).astype(np.float32)
    w = (w + np.float32(row_of(offset, 0, 0))) * np.float32(row_of(scale, 0, 1))
    rounded = w.astype(np.float16 if a.itemsize == 1 else a.dtype)
    return np.asarray(Storage.of("a", attributes).read(a) @ rounded.astype(np.float64))


@dequant_matmul.body
def _dequant_matmul_body(g: Builder, site: Site) -> list[ir.Value]:
    a, w = (Storage.of(name, site.attributes).emit(g, site, name) for name in "ab")
    for op_type, name in [("Add", "offset"), ("Mul", "scale")]:
        w = g(op_type, w, g.cast(site.inputs[name])) if name in site.inputs else w
    w = g.rounded(w, ir.DataType.FLOAT16 if site.dtype("a").bitwidth == 8 else site.dtype("a"))
    return [g.cast(g("MatMul", a, w), dequant_matmul.output_types(site)[0])]


def _scaled_lines(lines: Array, fine: Array, k_first: bool, coarse: Array | None) -> Array:
    """``lines`` is [..., M or N, K]."""
    pairs = E8M0_VALUES[fine.swapaxes(-2, -3) if k_first else fine]
    blocks = pairs.reshape(*pairs.shape[:-2], 2 * pairs.shape[-2])
    lines = lines * _repeated(blocks, -1, MX_BLOCK, lines.shape[-1])
    return lines if coarse is None else lines * _repeated(coarse, -1, MX_COARSE_BLOCK, lines.shape[-1])


@Op
def mx_matmul(
    a: Annotated[Array, Port(_MX_CODES, "[..., M, K]", "e4m3, e5m2, or packed e2m1.")],
    b: Annotated[Array, Port(_MX_CODES, "[..., K, N]", "Likewise.")],
    a_scale: Annotated[Array, Port(("uint8",), "[..., M, P, 2], or [..., P, M, 2] if transposed", "e8m0.")],
    b_scale: Annotated[Array, Port(("uint8",), "[..., P, N, 2], or [..., N, P, 2] if transposed", "e8m0.")],
    bias: Annotated[Array | None, Port(FLOATS, "[N], or [G, N] if grouped", "Added last.")] = None,
    group_list: GroupList = None,
    a_scale0: Annotated[
        Array | None, Port(("float32",), "[..., M, ceil(K / 512)]", "A second level.")
    ] = None,
    b_scale0: Annotated[
        Array | None, Port(("float32",), "[..., N, ceil(K / 512)]", "A second level.")
    ] = None,
    *,
    a_type: Annotated[str, "`e2m1`, if `a` is packed."] = "",
    b_type: Annotated[str, "`e2m1`, if `b` is packed."] = "",
    m: HiddenSize = -1,
    group_list_type: GroupListType = 0,
    stored_as: StoredAs,
    out_dtype: Annotated[int, OUT_DTYPE_DOC.format("fp32")] = 0,
    variant: Variant = "auto",
) -> Annotated[Array, Port(FLOATS, "[..., M, N]", "The result.", "y", default_type="float32")]:
    """MXFP8, MXFP4 and A8W4: each 32 elements along K share a [power of two](formats.md#mx-scales).

        y = (a * a_scale * a_scale0) @ (b * b_scale * b_scale0) + bias

    P is `ceil(K / 64)`. Batches are as in Matmul, and groups split M.
    """
    attributes = locals() | vars(stored_as)
    left = _scaled_lines(Storage.of("a", attributes).read(a), a_scale, bool(stored_as.trans_a), a_scale0)

    def right(index: int | slice) -> Array:
        columns = Storage.of("b", attributes).read(b[index]).swapaxes(-1, -2)
        coarse = None if b_scale0 is None else b_scale0[index]
        return _scaled_lines(columns, b_scale[index], not stored_as.trans_b, coarse).swapaxes(-1, -2)

    def one(group: int, rows: slice, depth: slice) -> Array:
        return np.asarray(left[rows] @ right(group) + row_of(bias, group, 0))

    if group_list is None:
        return batched_product(left, right(slice(None))) + row_of(bias, 0, 0)
    return by_group(left, right(slice(1)).shape[-1], group_list, group_list_type, "m", one)


def _emit_mx_operand(g: Builder, site: Site, name: str) -> ir.Value:
    storage = Storage.of(name, site.attributes)
    x, rank = storage.emit(g, site, name), storage.rank(site, name)
    k, swapped = g.size(x, -1 if name == "a" else -2), [*range(rank - 2), rank - 1, rank - 2]
    codes = g.cast(site.inputs[f"{name}_scale"], ir.DataType.INT32)
    if storage.transposed == (name == "a"):
        codes = g("Transpose", codes, perm=[*swapped, rank])
    blocks = g.reshape(codes, g("Shape", codes, end=-2), g("Mul", g.size(codes, -2), 2))
    scales = _emit_repeated(g, g("Gather", E8M0_VALUES.astype(np.float32), blocks), -1, MX_BLOCK, k)
    if coarse := site.inputs.get(f"{name}_scale0"):
        scales = g("Mul", scales, _emit_repeated(g, coarse, -1, MX_COARSE_BLOCK, k))
    return g("Mul", x, scales if name == "a" else g("Transpose", scales, perm=swapped))


@mx_matmul.body
def _mx_matmul_body(g: Builder, site: Site) -> list[ir.Value]:
    product = EmittedProduct(g, site, *(_emit_mx_operand(g, site, name) for name in "ab"))
    y = product.finished(product.with_bias(product.value))
    return [g.cast(y, mx_matmul.output_types(site)[0])]


@quant_matmul.shape_rule
@dequant_matmul.shape_rule
@mx_matmul.shape_rule
def _shapes(site: Site) -> list[Dims]:
    return [product_dims(site)]
