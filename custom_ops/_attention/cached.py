"""CachedAttention."""

from collections.abc import Sequence
from dataclasses import dataclass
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

Sinks = Annotated[
    Array | None, Port(("float32",), "[Hq]", "Each head's score for one more key, whose value is zero.")
]

_FLOAT = ("float32",)


@dataclass(frozen=True, kw_only=True)
class AttentionAttributes:
    """The attributes of CachedAttention, PagedAttention and SharedAttention."""

    num_heads: Annotated[int, "Hq, a multiple of Hkv."]
    scale: Annotated[float, SCALE_DOC] = 0.0
    window: Annotated[int, "A token sees this many tokens, itself included; 0 for all."] = 0
    softcap: Annotated[float, "If positive, a score becomes softcap * tanh(score / softcap)."] = 0.0
    rotary_interleaved: Interleaved = 0
    rotary_scale: RotaryScale = 1.0
    scale_growth: Annotated[
        float, "At position p, the scale is multiplied by 1 + scale_growth * log(1 + p // growth_period)."
    ] = 0.0
    growth_period: Annotated[int, "See `scale_growth`."] = 1
    compute: Annotated[
        str,
        "`fp32`, or with an int8 cache `int8`, which lets a kernel round the queries and the softmax's "
        "weights to 8 bits.",
    ] = "fp32"


def growth_at(positions: Array, scale_growth: float, growth_period: int) -> Array:
    return np.asarray(1 + scale_growth * np.log1p(positions // growth_period))


def emit_growth(g: Builder, site: Site, q: ir.Value, positions: ir.Value, axes: list[int]) -> ir.Value:
    """``axes`` are those of q that ``positions`` lacks."""
    if not site.attributes["scale_growth"]:
        return q
    periods = g.cast(g("Add", g("Div", positions, site.attributes["growth_period"]), 1))
    factors = g("Add", g("Mul", g("Log", periods), site.attributes["scale_growth"]), 1.0)
    return g("Mul", q, g("Unsqueeze", factors, axes))


class Masked:
    """The positions and the attention that a mask gives to its last ``tokens`` slots."""

    def __init__(
        self, attention_mask: Array, tokens: int, frequencies: Array | None, settings: AttentionAttributes
    ) -> None:
        self._real, self._frequencies, self._settings = attention_mask != 0, frequencies, settings
        self._positions, self._slots = np.maximum(self._real.cumsum(axis=1) - 1, 0), attention_mask.shape[1]
        self.new = slice(self._slots - tokens, self._slots)

    def rotated(self, heads: Array) -> Array:
        if self._frequencies is None:
            return heads
        angles = angles_of(self._positions[:, self.new], self._frequencies[..., None, :])[:, None]
        return rotate(heads, angles, self._settings.rotary_scale, self._settings.rotary_interleaved)

    def attend(self, q: Array, caches: Sequence[Array], sinks: Array | None = None) -> Array:
        real, settings, own = self._real, self._settings, self._positions[:, self.new, None]
        keys, values = (np.where(real[:, None, :, None], read(c[:, :, : self._slots]), 0) for c in caches)
        distance = own - self._positions[:, None, :]
        shown = real[:, self.new, None] & real[:, None, :] & (distance >= 0)
        bias = np.where(shown & (distance < (settings.window or self._slots)), 0.0, -np.inf)[:, None]
        q = self.rotated(q) * growth_at(own[:, None], settings.scale_growth, settings.growth_period)
        y = attend(q, keys, values, bias, settings.scale, settings.softcap, sinks)
        return y.swapaxes(1, 2).reshape(len(y), y.shape[2], y.shape[1] * y.shape[3])


class EmittedMask:
    """The same in a body. It also cuts the rows of x into ``heads``, [B, heads, S, D]."""

    def __init__(self, g: Builder, site: Site, x: ir.Value, cache: ir.Value) -> None:
        self._g, self._site, self._cache, mask = g, site, cache, site.inputs["attention_mask"]
        self.slots = g.size(mask, 1)
        self.past = g("Sub", self.slots, g.size(x, 1))
        self._real = g.cast(mask, ir.DataType.BOOL)
        self._positions = g("Max", g("Sub", g("CumSum", mask, 1), 1), 0)
        self._new_positions = g.slice(self._positions, 1, self.past)
        by_head = g("Reshape", x, g("Concat", [0, 0, -1], emit_head_size(g, cache), axis=0))
        self.heads = g("Transpose", by_head, perm=[0, 2, 1, 3])

    def rotated(self, heads: ir.Value) -> ir.Value:
        if not (frequencies := self._site.inputs.get("frequencies")):
            return heads
        return emit_rotary(
            self._g, self._site, heads, self._new_positions, self._g("Unsqueeze", frequencies, [-2])
        )

    def attend(self, q: ir.Value, caches: Sequence[ir.Value]) -> ir.Value:
        g, site, real = self._g, self._site, self._real
        keys, values = (
            g(
                "Where",
                g("Unsqueeze", real, [1, 3]),
                emit_read(g, g.slice(cache, 2, [0], self.slots), self._cache),
                0.0,
            )
            for cache in caches
        )
        distance = g(
            "Sub", g("Unsqueeze", self._new_positions, [1, 3]), g("Unsqueeze", self._positions, [1, 2])
        )
        shown = g("And", g("Unsqueeze", g.slice(real, 1, self.past), [1, 3]), g("Unsqueeze", real, [1, 2]))
        shown = g("And", shown, g("GreaterOrEqual", distance, 0))
        if window := site.attributes["window"]:
            shown = g("And", shown, g("Less", distance, window))
        q = emit_growth(g, site, self.rotated(q), self._new_positions, [1, 3])
        settings = site.attributes["scale"], site.attributes["softcap"], site.inputs.get("sinks")
        y = emit_attention(g, q, keys, values, g("Where", shown, 0.0, -np.inf), *settings)
        return g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])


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
    sinks: Sinks = None,
    *,
    settings: AttentionAttributes,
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
    masked = Masked(attention_mask, tokens, frequencies, settings)
    (_, kv_heads, room, _), size = past_key.shape, head_size(past_key.dtype, past_key.shape[3])
    heads = qkv.astype(np.float64).reshape(batch, tokens, settings.num_heads + 2 * kv_heads, size)
    q, k, v = np.split(heads.swapaxes(1, 2), [settings.num_heads, settings.num_heads + kv_heads], axis=1)
    growth = [(0, 0), (0, 0), (0, max(attention_mask.shape[1] - room, 0)), (0, 0)]
    keys, values = np.pad(past_key, growth), np.pad(past_value, growth)
    keys[:, :, masked.new], values[:, :, masked.new] = (
        stored(x, past_key.dtype) for x in (masked.rotated(k), v)
    )
    return masked.attend(q, [keys, values], sinks), keys, values


@cached_attention.shape_rule
def _cached_attention_shapes(site: Site) -> list[Dims]:
    batch, kv_heads, room, size = site.dims("past_key")
    slots = site.dims("attention_mask")[1]
    present = [batch, kv_heads, derive(max, room, slots), size]
    return [[*site.dims("qkv")[:2], output_width(site)], present, present]


@cached_attention.body
def _cached_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    past_key, q_heads = site.inputs["past_key"], site.attributes["num_heads"]
    masked = EmittedMask(g, site, site.inputs["qkv"], past_key)
    first_value_head = g("Add", [q_heads], g.size(past_key, 1))

    def append(cache: ir.Value, new: ir.Value) -> ir.Value:
        before, after = g.slice(cache, 2, [0], masked.past), g.slice(cache, 2, masked.slots)
        return g("Concat", before, emit_stored(g, new, cache), after, axis=2)

    present = [
        append(past_key, masked.rotated(g.slice(masked.heads, 1, [q_heads], first_value_head))),
        append(site.inputs["past_value"], g.slice(masked.heads, 1, first_value_head)),
    ]
    return [masked.attend(g.slice(masked.heads, 1, [0], [q_heads]), present), *present]
