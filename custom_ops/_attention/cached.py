"""CachedAttention."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.dot_product import SCALE_DOC, attend, emit_attention
from catlass_ep.custom_ops._attention.kv_cache import (
    CACHE_TYPES,
    emit_head_size,
    emit_read,
    emit_stored,
    head_size,
    output_width,
    read,
    stored,
)
from catlass_ep.custom_ops._attention.rotary import (
    FREQUENCIES,
    Interleaved,
    RotaryScale,
    angles_of,
    emit_rotary,
    rotate,
)
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive

NumHeads = Annotated[int, "Hq, a multiple of Hkv."]
Window = Annotated[int, "A token sees this many tokens, itself included; 0 for all."]
Softcap = Annotated[float, "If positive, a score becomes softcap * tanh(score / softcap)."]

_FLOAT = ("float32",)


@Op
def cached_attention(
    qkv: Annotated[
        Array, Port(_FLOAT, "[B, S, (Hq + 2 * Hkv) * D]", "The new tokens' queries, keys and values.")
    ],
    past_key: Annotated[Array, Port(CACHE_TYPES, "[B, Hkv, C, D]", "Its first T - S slots hold the past.")],
    past_value: Annotated[Array, Port(CACHE_TYPES, "[B, Hkv, C, D]", "Likewise, in the same type.")],
    attention_mask: Annotated[
        Array, Port(("int64",), "[B, T]", "1 for a token and 0 for padding, over the past and the new slots.")
    ],
    frequencies: Annotated[Array | None, FREQUENCIES] = None,
    *,
    num_heads: NumHeads,
    scale: Annotated[float, SCALE_DOC] = 0.0,
    window: Window = 0,
    softcap: Softcap = 0.0,
    rotary_interleaved: Interleaved = 0,
    rotary_scale: RotaryScale = 1.0,
) -> Annotated[
    tuple[Array, Array, Array],
    Port(_FLOAT, "[B, S, Hq * D]", "The result; zeros for padding.", "y"),
    Port(
        CACHE_TYPES,
        "[B, Hkv, max(C, T), D]",
        "The cache with the new keys.",
        "present_key",
        type_of="past_key",
    ),
    Port(
        CACHE_TYPES,
        "[B, Hkv, max(C, T), D]",
        "The cache with the new values.",
        "present_value",
        type_of="past_key",
    ),
]:
    """A decoder's causal attention: the rotary embedding, an append to the KV cache, then attention.

    A token's position is the number of real tokens before it, so padding may lie anywhere. Queries and new
    keys turn by the fp32 product `position * frequencies`. New keys and values are rounded to the cache's
    type and stored in slots T - S to T - 1; later slots are kept. An [int8 cache](formats.md#int8-cache)
    also holds scales on its last axis.

    To update the cache in place, give it room for the whole text and bind each past input and its present
    output to one buffer. Otherwise start with C = 0, and the cache is copied as it grows.
    """
    batch, tokens, _ = qkv.shape
    (_, kv_heads, room, _), size = past_key.shape, head_size(past_key.dtype, past_key.shape[3])
    slots = attention_mask.shape[1]
    new = slice(slots - tokens, slots)
    heads = qkv.astype(np.float64).reshape(batch, tokens, num_heads + 2 * kv_heads, size).swapaxes(1, 2)
    q, k, v = np.split(heads, [num_heads, num_heads + kv_heads], axis=1)
    real = attention_mask != 0
    positions = np.maximum(real.cumsum(axis=1) - 1, 0)
    if frequencies is not None:
        angles = angles_of(positions[:, new], frequencies[..., None, :])[:, None]
        q, k = (rotate(x, angles, rotary_scale, rotary_interleaved) for x in (q, k))

    growth = [(0, 0), (0, 0), (0, max(slots - room, 0)), (0, 0)]
    present_key, present_value = np.pad(past_key, growth), np.pad(past_value, growth)
    present_key[:, :, new], present_value[:, :, new] = (stored(x, past_key.dtype) for x in (k, v))
    keys, values = (
        np.where(real[:, None, :, None], read(c[:, :, :slots]), 0) for c in (present_key, present_value)
    )

    distance = positions[:, new, None] - positions[:, None, :]
    shown = real[:, new, None] & real[:, None, :] & (distance >= 0) & (distance < (window or slots))
    y = attend(q, keys, values, np.where(shown, 0.0, -np.inf)[:, None], scale, softcap)
    return y.swapaxes(1, 2).reshape(batch, tokens, num_heads * size), present_key, present_value


@cached_attention.shape_rule
def _cached_attention_shapes(site: Site) -> list[Dims]:
    batch, kv_heads, room, size = site.dims("past_key")
    slots = site.dims("attention_mask")[1]
    present = [batch, kv_heads, derive(max, room, slots), size]
    return [[*site.dims("qkv")[:2], output_width(site)], present, present]


@cached_attention.body
def _cached_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    qkv, past_key, mask = site.inputs["qkv"], site.inputs["past_key"], site.inputs["attention_mask"]
    q_heads, window = site.attributes["num_heads"], site.attributes["window"]
    slots = g.size(mask, 1)
    past = g("Sub", slots, g.size(qkv, 1))
    real = g.cast(mask, ir.DataType.BOOL)
    positions = g("Max", g("Sub", g("CumSum", mask, 1), 1), 0)
    new_positions = g.slice(positions, 1, past)

    size = emit_head_size(g, past_key)
    by_head = g("Reshape", qkv, g("Concat", [0, 0, -1], size, axis=0))
    heads = g("Transpose", by_head, perm=[0, 2, 1, 3])
    first_value_head = g("Add", [q_heads], g.size(past_key, 1))
    q_and_k = g.slice(heads, 1, [0], first_value_head)
    if frequencies := site.inputs.get("frequencies"):
        q_and_k = emit_rotary(g, site, q_and_k, new_positions, g("Unsqueeze", frequencies, [-2]))

    def append(cache: ir.Value, new: ir.Value) -> ir.Value:
        return g(
            "Concat",
            g.slice(cache, 2, [0], past),
            emit_stored(g, new, cache),
            g.slice(cache, 2, slots),
            axis=2,
        )

    def readable(cache: ir.Value) -> ir.Value:
        return g(
            "Where", g("Unsqueeze", real, [1, 3]), emit_read(g, g.slice(cache, 2, [0], slots), past_key), 0.0
        )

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
