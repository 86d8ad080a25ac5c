"""DotProductAttention, and the mathematics that all attention shares."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site

_FLOAT = ("float32",)
SCALE_DOC = "Multiplies the scores; 0 means 1 / sqrt(D)."


def attend(
    q: Array, k: Array, v: Array, bias: Array, scale: float, softcap: float = 0.0, sinks: Array | None = None
) -> Array:
    """Operands are [B, heads, tokens, size]. A bias of -inf hides a key."""
    group = q.shape[1] // k.shape[1]
    k, v = (np.repeat(operand.astype(np.float64), group, axis=1) for operand in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias
    largest = scores.max(axis=-1, keepdims=True, initial=np.finfo(np.float64).min)
    weights = np.exp(scores - largest)
    total = weights.sum(axis=-1, keepdims=True)
    if sinks is not None:
        with np.errstate(over="ignore"):
            total += np.exp(sinks[:, None, None] - largest)
    result: Array = weights @ v / np.where(total == 0, 1, total)
    return result


def emit_attention(
    g: Builder,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    bias: ir.Value | None,
    scale: float,
    softcap: float = 0.0,
    sinks: ir.Value | None = None,
) -> ir.Value:
    """Spelled out, so that the soft cap's order and wholly hidden rows do not depend on onnxruntime."""
    group = g("Div", g.size(q, 1), g.size(k, 1))
    by_kv_head = g("Concat", g.size(q, 0), g.size(k, 1), group, g("Shape", q, start=2), axis=0)
    keys = g("Transpose", g("Unsqueeze", k, [2]), perm=[0, 1, 2, 4, 3])
    grouped = g("MatMul", g("Reshape", q, by_kv_head, allowzero=1), keys)
    rows = g("Shape", q, end=3)
    scores = g("Reshape", grouped, g("Concat", rows, g.size(k, 2), axis=0), allowzero=1)
    scores = g("Mul", scores, scale) if scale else g("Div", scores, g("Sqrt", g.cast(g.size(q, 3))))
    if softcap:
        scores = g("Mul", g("Tanh", g("Div", scores, softcap)), softcap)
    if bias is None:
        weights = g("Softmax", scores)
    elif sinks is not None:
        column = g("Expand", g("Unsqueeze", sinks, [1, 2]), g("Concat", rows, [1], axis=0))
        weights = g.slice(g("Softmax", g("Concat", column, g("Add", scores, bias), axis=-1)), -1, [1])
    else:
        hidden = g("Equal", g("ReduceMax", bias, [-1]), -np.inf)
        weights = g("Where", hidden, 0.0, g("Softmax", g("Add", scores, bias)))
    y = g("MatMul", g("Reshape", weights, g("Shape", grouped), allowzero=1), g("Unsqueeze", v, [2]))
    return g("Reshape", y, g("Concat", rows, g.size(v, 3), axis=0), allowzero=1)


@Op
def dot_product_attention(
    q: Annotated[Array, Port(_FLOAT, "[B, Hq, S, D]", "Queries. Hq is a multiple of Hkv.")],
    k: Annotated[Array, Port(_FLOAT, "[B, Hkv, T, D]", "Keys.")],
    v: Annotated[Array, Port(_FLOAT, "[B, Hkv, T, Dv]", "Values.")],
    mask: Annotated[
        Array | None,
        Port(
            ("bool", "float32"), "[..., T], broadcast to [B, Hq, S, T]", "True shows a key; a float is added."
        ),
    ] = None,
    *,
    scale: Annotated[float, SCALE_DOC] = 0.0,
    causal: Annotated[int, "1 shows query i only the keys j <= i."] = 0,
) -> Annotated[Array, Port(_FLOAT, "[B, Hq, S, Dv]", "The result.", "y")]:
    """Attention without a cache, as torch's `scaled_dot_product_attention`.

        y = softmax(scale * q @ k.T + mask) @ v

    Query head h uses KV head `h // (Hq / Hkv)`. A query that sees no key gives zeros.
    """
    shown = np.tri(q.shape[2], k.shape[2], dtype=bool) if causal else np.True_
    bias = np.where(shown, 0.0, -np.inf)
    if mask is not None:
        bias = bias + (np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask)
    return attend(q, k, v, bias, scale)


@dot_product_attention.shape_rule
def _dot_product_attention_shapes(site: Site) -> list[Dims]:
    return [[*site.dims("q")[:3], site.dims("v")[3]]]


@dot_product_attention.body
def _dot_product_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    q, k, v, bias = site.inputs["q"], site.inputs["k"], site.inputs["v"], site.inputs.get("mask")
    if bias is not None and bias.dtype == ir.DataType.BOOL:
        bias = g("Where", bias, 0.0, -np.inf)
    if site.attributes["causal"]:
        shown = g("LessOrEqual", g.range(g.size(k, 2)), g("Unsqueeze", g.range(g.size(q, 2)), [1]))
        bias = g("Where", shown, 0.0 if bias is None else bias, -np.inf)
    return [emit_attention(g, q, k, v, bias, site.attributes["scale"])]
