"""SparseMatmul, StructuredMatmul and ComplexMatmul."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site
from catlass_ep.custom_ops._formats.format import pack, unpack
from catlass_ep.custom_ops._operands.layouts import Tiling
from catlass_ep.custom_ops._operands.number_types import FLOATS, emit_nibbles
from catlass_ep.custom_ops._operands.operands import Storage, TransA, TransB, Variant

_SPARSE_TYPES = ("int8", "float16")
_INDEX_TILING = Tiling.nz(2, 8)


def compress_2_4(dense: Array, index_format: str = "nd") -> tuple[Array, Array]:
    """SparseMatmul's ``values`` and ``index`` for a matrix [N, K] with two zeros or more in each run of 4."""
    if dense.ndim != 2 or dense.shape[1] % 8:
        raise ValueError(f"the matrix has shape {list(dense.shape)}, but needs [N, K] with K a multiple of 8")
    runs = dense.reshape(len(dense), dense.shape[1] // 4, 4)
    counts = (runs != 0).sum(axis=-1)
    if (counts > 2).any():
        row, run = np.argwhere(counts > 2)[0]
        raise ValueError(f"run {run} of row {row} has {counts[row, run]} non-zeros, but may have only two")
    lowest, highest = (runs != 0).argmax(axis=-1), 3 - (runs != 0)[..., ::-1].argmax(axis=-1)
    has_first, has_second = (counts > 0) & (lowest < 3), (counts == 2) | (lowest == 3)
    places = np.stack([lowest * has_first, np.where(has_second, highest, 1)], axis=-1)
    values = np.where(np.stack([has_first, has_second], axis=-1), np.take_along_axis(runs, places, -1), 0)
    index = pack(places[..., 0] + 4 * (places[..., 1] - 1), 4)
    flat = values.astype(dense.dtype).reshape(len(dense), dense.shape[1] // 2)
    return flat, index if index_format == "nd" else _INDEX_TILING.tile(index)


@Op
def sparse_matmul(
    a: Annotated[Array, Port(_SPARSE_TYPES, "[M, K]", "K is a multiple of 8.")],
    values: Annotated[Array, Port(_SPARSE_TYPES, "[N, K / 2]", "Two of each run of four, in the same type.")],
    index: Annotated[Array, Port(("uint8",), "[N, K / 8]", "Their [places](formats.md#24-sparsity).")],
    bias: Annotated[
        Array | None,
        Port(("int32", "float32", "float16"), "[N]", "int32 for int8 operands, and else a float."),
    ] = None,
    *,
    index_format: Annotated[str, "`nd`, or `nz` with runs of 8 bytes."] = "nd",
    variant: Variant = "auto",
) -> Annotated[Array, Port(("int32", "float16"), "[M, N]", "Exact for int8 operands.", "y")]:
    """The product with a weight [N, K] in which each run of four along K has at most two non-zeros.

    `catlass_ep.custom_ops.compress_2_4` makes `values` and `index`. A constant weight stays compressed,
    so a few rows, which wait for memory, are multiplied faster than by a dense one.
    """
    n, runs = len(values), values.shape[1] // 2
    plain_index = index if index_format == "nd" else _INDEX_TILING.untile(index, (n, runs // 2))
    codes = unpack(plain_index, 4)[..., None]
    pairs = values.astype(np.float64).reshape(n, runs, 2)
    first, second = codes % 4 == np.arange(4), codes // 4 + 1 == np.arange(4)
    dense = np.where(first, pairs[..., :1], 0) + np.where(second, pairs[..., 1:], 0)
    return np.asarray(a.astype(np.float64) @ dense.reshape(n, 4 * runs).T + (0 if bias is None else bias))


@sparse_matmul.type_rule
def _sparse_types(site: Site) -> list[ir.DataType]:
    return [ir.DataType.INT32 if site.dtype("a") == ir.DataType.INT8 else site.dtype("a")]


@sparse_matmul.shape_rule
def _sparse_shapes(site: Site) -> list[Dims]:
    return [[site.dims("a")[0], site.dims("values")[0]]]


@sparse_matmul.body
def _sparse_body(g: Builder, site: Site) -> list[ir.Value]:
    a, values, index = (site.inputs[name] for name in ("a", "values", "index"))
    n, runs = g.size(values, 0), g("Div", g.size(values, 1), 2)
    if site.attributes["index_format"] == "nz":
        index = g(
            "Slice", _INDEX_TILING.emit_untile(g, index), [0, 0], g("Concat", n, g("Div", runs, 2), axis=0)
        )
    codes = g("Unsqueeze", g.cast(emit_nibbles(g, index), ir.DataType.INT64), [2])
    pairs = g.reshape(g.cast(values), n, runs, [2])
    first = g("Where", g("Equal", g("Mod", codes, 4), [0, 1, 2, 3]), g.slice(pairs, 2, [0], [1]), 0.0)
    second = g("Where", g("Equal", g("Div", codes, 4), [-1, 0, 1, 2]), g.slice(pairs, 2, [1]), 0.0)
    dense = g("Transpose", g.reshape(g("Add", first, second), n, g.size(a, 1)))
    y = g("MatMul", *(g.cast(x, ir.DataType.DOUBLE) for x in (a, dense)))
    if bias := site.inputs.get("bias"):
        y = g("Add", y, g.cast(bias, ir.DataType.DOUBLE))
    return [g.cast(y, _sparse_types(site)[0])]


@Op
def structured_matmul(
    s: Annotated[Array, Port(FLOATS, "[M, M], or [N, N] on the right", "Only one triangle is read.")],
    b: Annotated[Array, Port(FLOATS, "[M, N]", "The dense operand, of the same type.")],
    *,
    kind: Annotated[str, "`symm` mirrors the triangle, and `trmm` takes the other as zeros."],
    side: Annotated[str, "`left` or `right`: where `s` stands."] = "left",
    uplo: Annotated[str, "`lower` or `upper`: the triangle that is read."] = "lower",
    trans: Annotated[int, "For `trmm`: 1 transposes `s`."] = 0,
    unit_diag: Annotated[int, "For `trmm`: 1 takes the diagonal as ones."] = 0,
    alpha: Annotated[float, "Multiplies the product."] = 1.0,
    variant: Variant = "auto",
) -> Annotated[Array, Port(FLOATS, "[M, N]", "The result.", "y", like="b")]:
    """The product with a symmetric or a triangular matrix: `alpha * s @ b`, or `alpha * b @ s`.

    `trmm` skips most of the zeros, so a NaN in `b` may not reach the outputs that only a zero joins it to.
    """
    triangle = np.tril if uplo == "lower" else np.triu
    square = triangle(s.astype(np.float64))
    if kind == "symm":
        square = np.where(triangle(np.ones_like(square)), square, square.T)
    elif unit_diag:
        np.fill_diagonal(square, 1)
    square = square.T if trans else square
    dense = b.astype(np.float64)
    return np.asarray(alpha * (square @ dense if side == "left" else dense @ square))


@structured_matmul.body
def _structured_body(g: Builder, site: Site) -> list[ir.Value]:
    attributes, s, b = site.attributes, g.cast(site.inputs["s"]), g.cast(site.inputs["b"])
    columns = g.range(g.size(s, 0))
    rows = g("Unsqueeze", columns, [1])
    kept = g("GreaterOrEqual" if attributes["uplo"] == "lower" else "LessOrEqual", rows, columns)
    s = g("Where", kept, s, g("Transpose", s) if attributes["kind"] == "symm" else 0.0)
    if attributes["kind"] == "trmm" and attributes["unit_diag"]:
        s = g("Where", g("Equal", rows, columns), 1.0, s)
    s = g("Transpose", s) if attributes["trans"] else s
    y = g("MatMul", s, b) if attributes["side"] == "left" else g("MatMul", b, s)
    return [g.cast(g("Mul", y, attributes["alpha"]), site.dtype("b"))]


@Op
def complex_matmul(
    a_real: Annotated[Array, Port(("float16",), "[M, K]", "The left operand's real parts.")],
    a_imag: Annotated[Array, Port(("float16",), "[M, K]", "Its imaginary parts.")],
    b_real: Annotated[Array, Port(("float16",), "[K, N]", "The right operand's real parts.")],
    b_imag: Annotated[Array, Port(("float16",), "[K, N]", "Its imaginary parts.")],
    *,
    trans_a: TransA = 0,
    trans_b: TransB = 0,
    variant: Variant = "auto",
) -> Annotated[
    tuple[Array, Array],
    Port(("float32",), "[M, N]", "The result's real parts.", "y_real"),
    Port(("float32",), "[M, N]", "Its imaginary parts.", "y_imag"),
]:
    """The product of complex matrices whose parts are separate tensors."""
    a, b = Storage(bool(trans_a)), Storage(bool(trans_b))
    y = (a.read(a_real) + 1j * a.read(a_imag)) @ (b.read(b_real) + 1j * b.read(b_imag))
    return y.real, y.imag


@complex_matmul.shape_rule
def _complex_shapes(site: Site) -> list[Dims]:
    a, b = (Storage.of(name, site.attributes).dims(site, f"{name}_real") for name in "ab")
    return [[a[0], b[1]]] * 2


@complex_matmul.body
def _complex_body(g: Builder, site: Site) -> list[ir.Value]:
    ar, ai, br, bi = (Storage.of(name[0], site.attributes).emit(g, site, name) for name in site.inputs)
    return [
        g("Sub", g("MatMul", ar, br), g("MatMul", ai, bi)),
        g("Add", g("MatMul", ar, bi), g("MatMul", ai, br)),
    ]
