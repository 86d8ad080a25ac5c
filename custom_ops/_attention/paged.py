"""PagedAttention and LatentAppend, which write new tokens to a pool of pages."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.cached import (
    AttentionCompute,
    GrowthPeriod,
    NumHeads,
    ScaleGrowth,
    Sinks,
    Softcap,
    Window,
    cached_attention,
    emit_growth,
)
from catlass_ep.custom_ops._attention.dot_product import SCALE_DOC
from catlass_ep.custom_ops._attention.kv_cache import (
    CACHE_TYPES,
    emit_head_size,
    emit_read,
    emit_stored,
    output_width,
)
from catlass_ep.custom_ops._attention.rotary import (
    FREQUENCIES,
    Interleaved,
    RotaryScale,
    angles_of,
    emit_rotary,
    rotate,
)
from catlass_ep.custom_ops._attention.sequences import BLOCK_TABLE, emit_ragged
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive

_FLOAT = ("float32",)
_LATENT = ("float32", "float16")
_Table = Annotated[Array, BLOCK_TABLE]
_QLens = Annotated[Array, Port(("int64",), "[B]", "Each sequence's number of new tokens.")]
_KvLens = Annotated[Array, Port(("int64",), "[B]", "Each sequence's length, the new tokens included.")]


def _places(q_lens: Array, kv_lens: Array) -> tuple[Array, Array]:
    """Each new token's sequence and position."""
    owners = np.repeat(np.arange(len(q_lens)), q_lens)
    return owners, np.arange(len(owners)) + (kv_lens - q_lens.cumsum())[owners]


class EmittedPlaces:
    """Where each new token belongs, in a body."""

    def __init__(self, g: Builder, site: Site, tokens: ir.Value, page: ir.Value) -> None:
        self._g, self._site = g, site
        ends, numbers = g("CumSum", site.inputs["q_lens"], 0), g.range(tokens)
        passed = g.cast(g("GreaterOrEqual", g("Unsqueeze", numbers, [1]), ends), ir.DataType.INT64)
        self._owners = g("ReduceSum", passed, [1], keepdims=0)
        self._positions = g("Add", numbers, g("Gather", g("Sub", site.inputs["kv_lens"], ends), self._owners))
        entries = self._joined(self._owners, g("Div", self._positions, page))
        self._pages = g.cast(g("GatherND", site.inputs["block_table"], entries), ir.DataType.INT64)
        self._slots = g("Mod", self._positions, page)

    def _joined(self, *indices: ir.Value) -> ir.Value:
        return self._g("Concat", *(self._g("Unsqueeze", index, [-1]) for index in indices), axis=-1)

    def rotated(self, heads: ir.Value) -> ir.Value:
        """Of [tokens, heads, D]."""
        g, frequencies = self._g, self._site.inputs["frequencies"]
        if self._site.rank("frequencies") == 2:
            frequencies = g("Gather", frequencies, self._owners)
        batch = g("Unsqueeze", g("Transpose", heads, perm=[1, 0, 2]), [0])
        turned = emit_rotary(g, self._site, batch, g("Unsqueeze", self._positions, [0]), frequencies)
        return g("Transpose", g("Squeeze", turned, [0]), perm=[1, 0, 2])

    def attend(self, q: ir.Value, pools: list[ir.Value], cache: ir.Value) -> ir.Value:
        """Of turned queries [tokens, heads, D], over pools [pages, page, heads, D] like ``cache``."""
        g, site = self._g, self._site
        causal = replace(site, attributes={**site.attributes, "mask": "causal_bottom_right"})
        keys, values = (emit_read(g, pool, cache) for pool in pools)
        y = emit_ragged(g, causal, emit_growth(g, site, q, self._positions, [1, 2]), keys, values)
        return g.reshape(y, g.size(q, 0), g("Mul", g.size(q, 1), g.size(q, 2)))

    def written(self, pool: ir.Value, new: ir.Value) -> ir.Value:
        """Of a pool [pages, page, heads, D]."""
        return self._g("ScatterND", pool, self._joined(self._pages, self._slots), new)


@Op
def paged_attention(
    qkv: Annotated[
        Array, Port(_FLOAT, "[tokens, (Hq + 2 * Hkv) * D]", "The new tokens of all sequences, end to end.")
    ],
    past_key: Annotated[Array, Port(CACHE_TYPES, "[pages, Hkv, page, D]", "The pool of keys.")],
    past_value: Annotated[Array, Port(CACHE_TYPES, "[pages, Hkv, page, D]", "Likewise, in the same type.")],
    block_table: _Table,
    q_lens: _QLens,
    kv_lens: _KvLens,
    frequencies: Annotated[Array | None, FREQUENCIES] = None,
    sinks: Sinks = None,
    *,
    num_heads: NumHeads,
    scale: Annotated[float, SCALE_DOC] = 0.0,
    window: Window = 0,
    softcap: Softcap = 0.0,
    rotary_interleaved: Interleaved = 0,
    rotary_scale: RotaryScale = 1.0,
    scale_growth: ScaleGrowth = 0.0,
    growth_period: GrowthPeriod = 1,
    compute: AttentionCompute = "fp32",
) -> Annotated[
    tuple[Array, Array, Array],
    Port(_FLOAT, "[tokens, Hq * D]", "The result.", "y"),
    Port(CACHE_TYPES, "as the past", "The pool with the new keys.", "present_key", type_of="past_key"),
    Port(CACHE_TYPES, "as the past", "The pool with the new values.", "present_value", type_of="past_key"),
]:
    """CachedAttention for sequences of any lengths that share a pool of pages, with the same bits.

    One call may hold a prompt's chunk beside other sequences' single tokens. Two sequences may read one page,
    but must not both write to it. Bind each past input and its present output to one buffer, or else the
    whole pool is copied.
    """
    attributes = {name: value for name, value in locals().items() if name in _ATTENTION_ATTRIBUTES}
    pools, page = (past_key.copy(), past_value.copy()), past_key.shape[2]
    results = [np.zeros((0, qkv.shape[1] // (num_heads + 2 * past_key.shape[1]) * num_heads))]
    for index, (new, length) in enumerate(zip(np.split(qkv, q_lens.cumsum()), kv_lens, strict=False)):
        pages, slots = block_table[index, np.arange(length) // page], np.arange(length) % page
        own = frequencies if frequencies is None or frequencies.ndim == 1 else frequencies[index]
        past = [pool[pages, :, slots].swapaxes(0, 1)[None] for pool in pools]
        y, *present = cached_attention(
            new[None], *past, np.ones((1, length), np.int64), own, sinks, **attributes
        )
        for pool, cache in zip(pools, present, strict=True):
            pool[pages, :, slots] = cache[0].swapaxes(0, 1)
        results.append(y[0])
    return np.concatenate(results), *pools


_ATTENTION_ATTRIBUTES = [attribute.name for attribute in cached_attention.attributes]


@paged_attention.shape_rule
def _paged_attention_shapes(site: Site) -> list[Dims]:
    return [[site.dims("qkv")[0], output_width(site)], site.dims("past_key"), site.dims("past_key")]


@paged_attention.body
def _paged_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    qkv, past_key, q_heads = site.inputs["qkv"], site.inputs["past_key"], site.attributes["num_heads"]
    tokens, size, kv_heads = g.size(qkv, 0), emit_head_size(g, past_key), g.size(past_key, 1)
    places = EmittedPlaces(g, site, tokens, g.size(past_key, 2))
    first_value_head = g("Add", [q_heads], kv_heads)
    heads = g.reshape(qkv, tokens, g("Add", first_value_head, kv_heads), size)
    q_and_k = g.slice(heads, 1, [0], first_value_head)
    q_and_k = places.rotated(q_and_k) if "frequencies" in site.inputs else q_and_k
    pools = [
        places.written(g("Transpose", site.inputs[name], perm=[0, 2, 1, 3]), emit_stored(g, new, past_key))
        for name, new in [
            ("past_key", g.slice(q_and_k, 1, [q_heads])),
            ("past_value", g.slice(heads, 1, first_value_head)),
        ]
    ]
    present = [g("Transpose", pool, perm=[0, 2, 1, 3]) for pool in pools]
    return [places.attend(g.slice(q_and_k, 1, [0], [q_heads]), pools, past_key), *present]


@Op
def latent_append(
    q: Annotated[Array, Port(_FLOAT, "[tokens, H * (Dn + Dr)]", "Each head's plain and then rotary part.")],
    kv: Annotated[Array, Port(_FLOAT, "[tokens, Dc + Dr]", "The latent and then the rotary part.")],
    kv_cache: Annotated[Array, Port(_LATENT, "[pages, page, 1, Dc]", "The pool of latent parts.")],
    rope_cache: Annotated[Array, Port(_LATENT, "[pages, page, 1, Dr]", "That of rotary parts, of one type.")],
    block_table: _Table,
    q_lens: _QLens,
    kv_lens: _KvLens,
    frequencies: Annotated[Array, Port(_FLOAT, "[R] or [B, R], 2 * R <= Dr", "Radians for each position.")],
    *,
    num_heads: Annotated[int, "H."],
    rotary_interleaved: Interleaved = 0,
    rotary_scale: RotaryScale = 1.0,
) -> Annotated[
    tuple[Array, Array, Array, Array],
    Port(_LATENT, "[H, tokens, Dn]", "For a Matmul that makes it Mla's `q`.", "q_plain", type_of="kv_cache"),
    Port(_LATENT, "[tokens, H, Dr]", "The queries' rotary parts, turned.", "q_rope", type_of="kv_cache"),
    Port(_LATENT, "that of `kv_cache`", "With the new tokens.", "new_kv_cache", type_of="kv_cache"),
    Port(
        _LATENT, "that of `rope_cache`", "With the new tokens, turned.", "new_rope_cache", type_of="kv_cache"
    ),
]:
    """What comes before Mla in a decoder: the rotary embedding, and an append to the latent cache.

    Positions, pages and updating in place are as in PagedAttention.
    """
    (_, page, _, latent), rope = kv_cache.shape, rope_cache.shape[3]
    owners, positions = _places(q_lens, kv_lens)
    angles = angles_of(positions, frequencies if frequencies.ndim == 1 else frequencies[owners])[:, None]
    heads = q.astype(np.float64).reshape(len(q), num_heads, q.shape[1] // num_heads)
    q_rope, k_rope = (
        rotate(x, angles, rotary_scale, rotary_interleaved)
        for x in (heads[..., -rope:], kv[:, None, latent:].astype(np.float64))
    )
    latents, ropes = kv_cache.copy(), rope_cache.copy()
    place = (block_table[owners, positions // page], positions % page)
    latents[place], ropes[place] = kv[:, None, :latent], k_rope
    return heads[..., :-rope].swapaxes(0, 1), q_rope, latents, ropes


@latent_append.shape_rule
def _latent_append_shapes(site: Site) -> list[Dims]:
    (tokens, width), rope, heads = site.dims("q"), site.dims("rope_cache")[3], site.attributes["num_heads"]
    plain = derive(lambda whole, turned: whole // heads - turned, width, rope)
    return [[heads, tokens, plain], [tokens, heads, rope], site.dims("kv_cache"), site.dims("rope_cache")]


@latent_append.body
def _latent_append_body(g: Builder, site: Site) -> list[ir.Value]:
    q, latents, ropes = (site.inputs[name] for name in ("q", "kv_cache", "rope_cache"))
    count, tokens, dtype = site.attributes["num_heads"], g.size(q, 0), site.dtype("kv_cache")
    places = EmittedPlaces(g, site, tokens, g.size(latents, 1))
    heads = g.reshape(q, tokens, [count], g("Div", g.size(q, 1), count))
    kv, cut = g("Unsqueeze", site.inputs["kv"], [1]), g("Neg", g.size(ropes, 3))
    q_rope, k_rope = (g.cast(places.rotated(g.slice(x, 2, cut)), dtype) for x in (heads, kv))
    q_plain, latent = (g.cast(g.slice(x, 2, [0], cut), dtype) for x in (heads, kv))
    return [
        g("Transpose", q_plain, perm=[1, 0, 2]),
        q_rope,
        places.written(latents, latent),
        places.written(ropes, k_rope),
    ]
