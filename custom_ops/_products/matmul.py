"""Matmul and GroupGemm."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import activate, emit_activation
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Arguments, Array, Differentiated, Dims, Op, Port, Site
from catlass_ep.custom_ops._operands import number_types
from catlass_ep.custom_ops._operands.layouts import Tiling
from catlass_ep.custom_ops._operands.number_types import FLOATS, OUT_DTYPE_DOC
from catlass_ep.custom_ops._operands.operands import Storage, StoredAs, Variant, output_order, product_dims
from catlass_ep.custom_ops._products.pairing import (
    EmittedProduct,
    GroupAxis,
    GroupList,
    GroupListType,
    batched_product,
    by_group,
    row_of,
)


@Op
def matmul(
    a: Annotated[Array, Port(FLOATS, "[..., M, K]", "The left operand.")],
    b: Annotated[Array, Port(FLOATS, "[..., K, N]", "The right operand, of the same type.")],
    bias: Annotated[Array | None, Port(FLOATS, "[N], or [G, N] if grouped", "Of that type, or fp32.")] = None,
    c: Annotated[
        Array | None, Port(FLOATS, "that of a plain `y`", "Likewise. Not read if `beta` is 0.")
    ] = None,
    group_list: GroupList = None,
    out_scale: Annotated[
        Array | None,
        Port(("float32", "uint64"), "[1] or [N]", "A [scale](formats.md#scales) on the result."),
    ] = None,
    *,
    alpha: Annotated[float, "Multiplies the product."] = 1.0,
    beta: Annotated[float, "Multiplies `c`."] = 1.0,
    activation: Annotated[
        str, "`none`, `relu`, `leaky_relu`, `sigmoid`, `silu`, `tanh` or `gelu` (by tanh)."
    ] = "none",
    slope: Annotated[float, "Of `leaky_relu` below 0."] = 0.1,
    hf32: Annotated[
        str, "`off`; or `even` or `away`, the ties when fp32 operands get 10-bit mantissas."
    ] = "off",
    y_format: Annotated[str, "`nd` or `nz`."] = "nd",
    batch_layout: Annotated[str, "`normal`, `BSNGD` or `SBNGD`, for `a`, `b`, `c` and `y`."] = "normal",
    extent: Annotated[tuple[int, ...], "[m, n, k], to multiply only the operands' leading parts."] = (),
    group_axis: GroupAxis = "m",
    group_list_type: GroupListType = 0,
    stored_as: StoredAs,
    out_dtype: Annotated[int, OUT_DTYPE_DOC.format("that of `a`")] = 0,
    variant: Variant = "auto",
) -> Annotated[Array, Port((*FLOATS, "int8"), "[..., M, N]", "The result.", "y", type_of="a")]:
    """The general product of floats, summed in fp32 and rounded once.

        y = out_scale * activation(alpha * a @ b + beta * c + bias)

    Leading axes are batch axes. On each, one operand's size must divide the other's; with an output size n,
    an operand of size s gives output i its matrix `i * s // n`. In `BSNGD` and `SBNGD` the rows are the axis
    S, and the columns the axis D. An int8 result is rounded to nearest and saturated, and 0 for a NaN.
    """
    attributes = locals() | vars(stored_as)
    if hf32 != "off" and a.dtype == np.float32:
        a = number_types.round_hf32(a, hf32)
        b = number_types.round_hf32(b, hf32)
    left = Storage.of("a", attributes).read(a)
    right = Storage.of("b", attributes).read(b)
    scale = 1 if out_scale is None else number_types.decode_scale(out_scale)
    addend = None if c is None or beta == 0 else beta * c.astype(np.float64)

    def finish(product: Array, group: int, place: int | slice) -> Array:
        z = alpha * product + row_of(bias, group, 0) + (0 if addend is None else addend[place])
        return np.asarray(scale * activate(activation, z, slope))

    def one_group(group: int, rows: slice, depth: slice) -> Array:
        if group_axis == "k":
            return finish(left[:, depth] @ right[depth], group, group)
        return finish(left[rows] @ right[group], group, rows)

    if group_list is None:
        product = batched_product(left, right)
        y = finish(product.transpose(output_order(batch_layout, product.ndim)), 0, slice(None))
    else:
        y = by_group(left, right.shape[-1], group_list, group_list_type, group_axis, one_group)
    y = number_types.saturate_if_int8(y, out_dtype)
    bits = ir.DataType(out_dtype).bitwidth if out_dtype else 8 * a.itemsize
    return y if y_format == "nd" else Tiling.named("nz", y.ndim, bits).tile(y)


@matmul.shape_rule
def _matmul_shapes(site: Site) -> list[Dims]:
    dims = product_dims(site)
    if site.attributes["y_format"] == "nd":
        return [dims]
    return [Tiling.named("nz", len(dims), matmul.output_types(site)[0].bitwidth).tiled_shape(dims)]


@matmul.body
def _matmul_body(g: Builder, site: Site) -> list[ir.Value]:
    attributes = site.attributes
    (dtype,) = matmul.output_types(site)
    operands = [Storage.of(name, attributes).emit(g, site, name) for name in "ab"]
    if attributes["hf32"] != "off" and site.dtype("a") == ir.DataType.FLOAT:
        operands = [number_types.emit_hf32(g, x, attributes["hf32"]) for x in operands]
    product = EmittedProduct(g, site, *operands)
    z = g("Transpose", product.value, perm=output_order(attributes["batch_layout"], product.rank))
    z = g("Mul", z, attributes["alpha"])
    if "c" in site.inputs and attributes["beta"]:
        z = g("Add", z, g("Mul", g.cast(site.inputs["c"]), attributes["beta"]))
    y = emit_activation(g, attributes["activation"], product.with_bias(z), attributes["slope"])
    if "out_scale" in site.inputs:
        y = g("Mul", y, number_types.emit_scale(g, site.inputs["out_scale"]))
    y = product.finished(y)
    if attributes["y_format"] == "nz":
        y = Tiling.named("nz", product.rank, dtype.bitwidth).emit_tile(g, y)
    return [number_types.emit_output(g, y, dtype)]


@matmul.derivative
def _matmul_derivative(args: Arguments) -> Differentiated:
    if extras := args.given - {"a", "b", "variant"}:
        raise NotImplementedError(", ".join(sorted(extras)))
    return [args.a @ args.b], lambda dy: {"a": dy @ args.b.mT}


@Op
def group_gemm(
    a: Annotated[Array, Port(FLOATS, "[sum of m * k]", "The left matrices, end to end.")],
    b: Annotated[Array, Port(FLOATS, "[sum of k * n]", "The right matrices, of the same type.")],
    c: Annotated[Array, Port(FLOATS, "[sum of m * n]", "The addends. One whose `beta` is 0 is not read.")],
    shapes: Annotated[Array, Port(("int64",), "[G, 3]", "Each product's m, n and k.")],
    alpha: Annotated[Array, Port(("float32",), "[G]", "Multiplies each product.")],
    beta: Annotated[Array, Port(("float32",), "[G]", "Multiplies each addend.")],
    *,
    variant: Variant = "auto",
) -> Annotated[Array, Port(FLOATS, "that of `c`", "The results, end to end.", "y", like="c")]:
    """Independent products of differing sizes.

        y[g] = alpha[g] * a[g] @ b[g] + beta[g] * c[g]

    Each buffer must be exactly as long as its matrices.
    """
    m, n, k = shapes.T
    pieces = [
        np.split(x.astype(np.float64), np.cumsum(size)) for x, size in [(a, m * k), (b, k * n), (c, m * n)]
    ]
    results = [np.zeros(0)]
    for g, (left, right, addend) in enumerate(list(zip(*pieces, strict=True))[:-1]):
        product = left.reshape(m[g], k[g]) @ right.reshape(k[g], n[g])
        results.append(alpha[g] * product.ravel() + (beta[g] * addend if beta[g] else 0))
    return np.concatenate(results)


@group_gemm.body
def _group_gemm_body(g: Builder, site: Site) -> list[ir.Value]:
    """Pads every matrix to the largest, and multiplies them as one batch."""
    m, n, k = (g("Unsqueeze", g.slice(site.inputs["shapes"], 1, [i], [i + 1]), [2]) for i in range(3))

    def padded(name: str, rows: ir.Value, columns: ir.Value) -> tuple[ir.Value, ir.Value]:
        row, column = (
            g.range(g("ReduceMax", g("Pad", size, [1, 0, 0, 0, 0, 0]))) for size in (rows, columns)
        )
        row = g("Unsqueeze", row, [1])
        inside = g("And", g("Less", row, rows), g("Less", column, columns))
        starts = g("CumSum", g("Mul", rows, columns), 0, exclusive=1)
        places = g("Where", inside, g("Add", starts, g("Add", g("Mul", row, columns), column)), -1)
        return g("Gather", g("Pad", g.cast(site.inputs[name]), [0, 1]), places), inside

    alpha, beta = (g("Unsqueeze", site.inputs[name], [1, 2]) for name in ("alpha", "beta"))
    c, inside = padded("c", m, n)
    addend = g("Where", g("Equal", beta, 0.0), 0.0, g("Mul", c, beta))
    y = g("Add", g("Mul", g("MatMul", padded("a", m, k)[0], padded("b", k, n)[0]), alpha), addend)
    return [g.cast(g("Compress", y, g("Reshape", inside, [-1])), site.dtype("c"))]
