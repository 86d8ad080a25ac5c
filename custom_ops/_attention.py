"""DotProductAttention and CachedAttention."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive

_FLOAT = ("float32",)
_CACHE = ("float32", "float16")
_SCALE_DOC = "Multiplies the scores; 0 means 1 / sqrt(D)."


def attend(q: Array, k: Array, v: Array, bias: Array, scale: float, softcap: float = 0.0) -> Array:
    """Operands are [B, heads, tokens, size]. A bias of -inf hides a key."""
    group = q.shape[1] // k.shape[1]
    k, v = (np.repeat(operand.astype(np.float64), group, axis=1) for operand in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=np.finfo(np.float64).min))
    total = weights.sum(axis=-1, keepdims=True)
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
    scale: Annotated[float, _SCALE_DOC] = 0.0,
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


def _rotate(x: Array, angles: Array, factor: float, interleaved: int) -> Array:
    pairs = angles.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    cos, sin = factor * np.cos(angles[:, None]), factor * np.sin(angles[:, None])
    turned = x.copy()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


@Op
def cached_attention(
    qkv: Annotated[
        Array, Port(_FLOAT, "[B, S, (Hq + 2 * Hkv) * D]", "The new tokens' queries, keys and values.")
    ],
    past_key: Annotated[Array, Port(_CACHE, "[B, Hkv, C, D]", "Its first T - S slots hold the past.")],
    past_value: Annotated[Array, Port(_CACHE, "[B, Hkv, C, D]", "Likewise, in the same type.")],
    attention_mask: Annotated[
        Array, Port(("int64",), "[B, T]", "1 for a token and 0 for padding, over the past and the new slots.")
    ],
    frequencies: Annotated[
        Array | None, Port(_FLOAT, "[R], 2 * R <= D", "Radians for each position; without it nothing turns.")
    ] = None,
    *,
    num_heads: Annotated[int, "Hq, a multiple of Hkv."],
    scale: Annotated[float, _SCALE_DOC] = 0.0,
    window: Annotated[int, "A token sees this many tokens, itself included; 0 for all."] = 0,
    softcap: Annotated[float, "If positive, a score becomes softcap * tanh(score / softcap)."] = 0.0,
    rotary_interleaved: Annotated[int, "0 pairs elements (i, i + R), and 1 pairs (2i, 2i + 1)."] = 0,
    rotary_scale: Annotated[float, "Multiplies the cosines and sines."] = 1.0,
) -> Annotated[
    tuple[Array, Array, Array],
    Port(_FLOAT, "[B, S, Hq * D]", "The result; zeros for padding.", "y"),
    Port(_CACHE, "[B, Hkv, max(C, T), D]", "The cache with the new keys.", "present_key", type_of="past_key"),
    Port(
        _CACHE,
        "[B, Hkv, max(C, T), D]",
        "The cache with the new values.",
        "present_value",
        type_of="past_key",
    ),
]:
    """A decoder's causal attention: the rotary embedding, an append to the KV cache, then attention.

    A token's position is the number of real tokens before it, so padding may lie anywhere. Queries and new
    keys turn by the fp32 product `position * frequencies`. New keys and values are rounded to the cache's
    type and stored in slots T - S to T - 1; later slots are kept.

    To update the cache in place, give it room for the whole text and bind each past input and its present
    output to one buffer. Otherwise start with C = 0, and the cache is copied as it grows.
    """
    batch, tokens, _ = qkv.shape
    _, kv_heads, room, size = past_key.shape
    slots = attention_mask.shape[1]
    new = slice(slots - tokens, slots)
    heads = qkv.astype(np.float64).reshape(batch, tokens, num_heads + 2 * kv_heads, size).swapaxes(1, 2)
    q, k, v = np.split(heads, [num_heads, num_heads + kv_heads], axis=1)
    real = attention_mask != 0
    positions = np.maximum(real.cumsum(axis=1) - 1, 0)
    if frequencies is not None:
        angles = (positions[:, new, None].astype(np.float32) * frequencies).astype(np.float64)
        q, k = (_rotate(x, angles, rotary_scale, rotary_interleaved) for x in (q, k))

    growth = [(0, 0), (0, 0), (0, max(slots - room, 0)), (0, 0)]
    present_key, present_value = np.pad(past_key, growth), np.pad(past_value, growth)
    present_key[:, :, new], present_value[:, :, new] = k, v
    keys, values = (
        np.where(real[:, None, :, None], c[:, :, :slots], 0) for c in (present_key, present_value)
    )

    distance = positions[:, new, None] - positions[:, None, :]
    shown = real[:, new, None] & real[:, None, :] & (distance >= 0) & (distance < (window or slots))
    y = attend(q, keys, values, np.where(shown, 0.0, -np.inf)[:, None], scale, softcap)
    return y.swapaxes(1, 2).reshape(batch, tokens, num_heads * size), present_key, present_value


@cached_attention.shape_rule
def _cached_attention_shapes(site: Site) -> list[Dims]:
    batch, kv_heads, room, size = site.dims("past_key")
    slots = site.dims("attention_mask")[1]
    present = [
        batch,
        kv_heads,
        derive(max, room, slots),
        size,
    ]
    width = derive(lambda known: site.attributes["num_heads"] * known, size)
    return [[*site.dims("qkv")[:2], width], present, present]


def _emit_rotary(g: Builder, site: Site, heads: ir.Value, positions: ir.Value) -> ir.Value:
    frequencies, factor = site.inputs["frequencies"], site.attributes["rotary_scale"]
    angles = g("Mul", g("Unsqueeze", g.cast(positions), [2]), frequencies)
    turned = g("Mul", g.size(frequencies, 0), [2])
    rotated = g(
        "RotaryEmbedding",
        g.slice(heads, 3, [0], turned),
        g("Mul", g("Cos", angles), factor),
        g("Mul", g("Sin", angles), factor),
        interleaved=site.attributes["rotary_interleaved"],
    )
    return g("Concat", rotated, g.slice(heads, 3, turned), axis=3)


@cached_attention.body
def _cached_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    qkv, past_key, mask = site.inputs["qkv"], site.inputs["past_key"], site.inputs["attention_mask"]
    q_heads, window = site.attributes["num_heads"], site.attributes["window"]
    slots = g.size(mask, 1)
    past = g("Sub", slots, g.size(qkv, 1))
    real = g.cast(mask, ir.DataType.BOOL)
    positions = g("Max", g("Sub", g("CumSum", mask, 1), 1), 0)
    new_positions = g.slice(positions, 1, past)

    by_head = g("Reshape", qkv, g("Concat", [0, 0, -1], g.size(past_key, 3), axis=0))
    heads = g("Transpose", by_head, perm=[0, 2, 1, 3])
    first_value_head = g("Add", [q_heads], g.size(past_key, 1))
    q_and_k = g.slice(heads, 1, [0], first_value_head)
    if "frequencies" in site.inputs:
        q_and_k = _emit_rotary(g, site, q_and_k, new_positions)

    def append(cache: ir.Value, new: ir.Value) -> ir.Value:
        return g(
            "Concat", g.slice(cache, 2, [0], past), g.cast(new, cache.dtype), g.slice(cache, 2, slots), axis=2
        )

    def readable(cache: ir.Value) -> ir.Value:
        return g("Where", g("Unsqueeze", real, [1, 3]), g.cast(g.slice(cache, 2, [0], slots)), 0.0)

    present_key = append(past_key, g.slice(q_and_k, 1, [q_heads]))
    present_value = append(site.inputs["past_value"], g.slice(heads, 1, first_value_head))

    distance = g("Sub", g("Unsqueeze", new_positions, [1, 3]), g("Unsqueeze", positions, [1, 2]))
    shown = g("And", g("Unsqueeze", g.slice(real, 1, past), [1, 3]), g("Unsqueeze", real, [1, 2]))
    shown = g("And", shown, g("GreaterOrEqual", distance, 0))
    if window:
        shown = g("And", shown, g("Less", distance, window))
    y = emit_attention(
        g,
        g.slice(q_and_k, 1, [0], [q_heads]),
        readable(present_key),
        readable(present_value),
        g("Where", shown, 0.0, -np.inf),
        site.attributes["scale"],
        site.attributes["softcap"],
    )
    return [g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]), present_key, present_value]
