"""AttentionPost."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive
from catlass_ep.custom_ops._operands.number_types import FLOATS
from catlass_ep.custom_ops._operands.operands import HiddenSize, Storage, Variant
from catlass_ep.custom_ops._rowwise.quantizers import dynamic_quant, emit_token_codes

_WEIGHTS = (*FLOATS, "int8")
_TILE_DOC = "A hint from other back ends. It changes nothing."


def _storage(attributes: Mapping[str, Any]) -> Storage:
    return Storage(format=attributes["w_o_format"], rows=attributes["k"], columns=attributes["n"])


def project(z: Array, w: Array, scale: Array | None, smooth: Array | None) -> Array:
    """One stage, before its rounding."""
    if scale is None:
        return np.asarray(z.astype(np.float64) @ w)
    codes, row_scales = dynamic_quant(z, smooth)
    return np.asarray(codes.astype(np.float64) @ w * row_scales * scale)


@Op
def attention_post(
    x: Annotated[Array, Port(FLOATS, "[B, S, N, R]", "The result of latent attention.")],
    w_uv: Annotated[Array, Port(_WEIGHTS, "[N, R, V]", "Of the same type, or int8.")],
    w_o: Annotated[Array, Port(_WEIGHTS, "[N * V, H]", "Likewise.")],
    w_uv_scale: Annotated[
        Array | None, Port(("float32",), "[N, 1, V]", "Needed for int8, and only then.")
    ] = None,
    smooth_uv: Annotated[Array | None, Port(("float32",), "[1, R]", "Only for int8.")] = None,
    w_o_scale: Annotated[
        Array | None, Port(("float32",), "[1, H]", "Needed for int8, and only then.")
    ] = None,
    smooth_o: Annotated[Array | None, Port(("float32",), "[1, N * V]", "Only for int8.")] = None,
    *,
    w_o_format: Annotated[str, "`nd` or `nz`."] = "nd",
    n: HiddenSize = -1,
    k: HiddenSize = -1,
    tile_b: Annotated[int, _TILE_DOC] = 0,
    tile_s: Annotated[int, _TILE_DOC] = 0,
    variant: Variant = "auto",
) -> Annotated[
    tuple[Array, Array],
    Port(FLOATS, "[B, S, H]", "The result.", "y", type_of="x"),
    Port(FLOATS, "[B, S, N * V]", "The first stage's result.", "u", optional=True, type_of="x"),
]:
    """The two projections after latent attention.

        u = the heads' x[..., h, :] @ w_uv[h], joined, and rounded to the type of x
        y = u @ w_o

    For an int8 weight, each row first goes through DynamicQuant with that stage's smoothing, so each token
    and head has a scale in the first stage, and each token in the second. `n` and `k` are the sizes of `w_o`.
    """
    output_weight = _storage(locals()).read(w_o)
    batch, tokens, heads, size = x.shape
    by_head = x.reshape(batch * tokens, heads, size).swapaxes(0, 1)
    u = project(by_head, w_uv.astype(np.float64), w_uv_scale, smooth_uv).swapaxes(0, 1)
    u = u.reshape(batch * tokens, heads * w_uv.shape[2])
    y = project(u.astype(x.dtype), output_weight, w_o_scale, smooth_o)
    return y.reshape(batch, tokens, y.shape[1]), u.reshape(batch, tokens, u.shape[1])


@attention_post.shape_rule
def _post_shapes(site: Site) -> list[Dims]:
    tokens, (heads, _, size) = site.dims("x")[:2], site.dims("w_uv")
    return [
        [*tokens, _storage(site.attributes).dims(site, "w_o")[1]],
        [*tokens, derive(lambda a, b: a * b, heads, size)],
    ]


@attention_post.body
def _post_body(g: Builder, site: Site) -> list[ir.Value]:
    def stage(z: ir.Value, last: int, w: ir.Value, name: str) -> ir.Value:
        if f"w_{name}_scale" not in site.inputs:
            return g("MatMul", z, w)
        codes, scales = emit_token_codes(g, z, last, site.inputs.get(f"smooth_{name}"))
        sums = g.cast(g("MatMul", *(g.cast(x, ir.DataType.DOUBLE) for x in (codes, w))))
        return g("Mul", g("Mul", sums, scales), site.inputs[f"w_{name}_scale"])

    x, dtype = g.cast(site.inputs["x"]), site.dtype("x")
    heads = stage(g("Transpose", x, perm=[0, 2, 1, 3]), 3, g.cast(site.inputs["w_uv"]), "uv")
    by_token = g("Transpose", heads, perm=[0, 2, 1, 3])
    u = g.rounded(
        g.reshape(by_token, g("Shape", x, end=2), g("ReduceProd", g("Shape", by_token, start=2))), dtype
    )
    return [g.cast(stage(u, 2, _storage(site.attributes).emit(g, site, "w_o"), "o"), dtype), g.cast(u, dtype)]
