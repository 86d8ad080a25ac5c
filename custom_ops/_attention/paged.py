"""PagedAttention and LatentAppend, which write new tokens to a pool of pages."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.cached import AttentionAttributes, Sinks
from catlass_ep.custom_ops._attention.kv_cache import (
    CACHE_TYPES,
    emit_head_size,
    emit_stored,
    head_size,
    output_width,
    stored,
)
from catlass_ep.custom_ops._attention.paged_tokens import (
    Ahead,
    EmittedTokens,
    PagedTokens,
    Parents,
    Positions,
)
from catlass_ep.custom_ops._attention.rotary import FREQUENCIES, Interleaved, PairAxes, Places, RotaryScale
from catlass_ep.custom_ops._attention.sequences import BLOCK_TABLE
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive

_FLOAT = ("float32",)
_LATENT = ("float32", "float16")
_Table = Annotated[Array, BLOCK_TABLE]
_QLens = Annotated[Array, Port(("int64",), "[B]", "Each sequence's number of new tokens.")]
_KvLens = Annotated[Array, Port(("int64",), "[B]", "Each sequence's length, the new tokens included.")]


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
    positions: Positions = None,
    parents: Parents = None,
    ahead: Ahead = None,
    places: Places = None,
    pair_axes: PairAxes = None,
    *,
    settings: AttentionAttributes,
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

    With `parents`, a sequence's new tokens form a tree. New token i is still stored as key
    `kv_len - q_len + i`, but sees only the cached tokens, its ancestors and itself. It gets the bits that it
    would get at the end of that path alone. Its *depth* is the number of tokens before it on the path.
    `window` and `scale_growth` count depths, and so does the rotary embedding unless `positions` is given.
    """
    tokens = PagedTokens(locals() | vars(settings), page=past_key.shape[2])
    kv_heads = past_key.shape[1]
    size = head_size(past_key.dtype, past_key.shape[3])
    heads = qkv.reshape(len(qkv), settings.num_heads + 2 * kv_heads, size)
    q, k, v = np.split(heads, [settings.num_heads, settings.num_heads + kv_heads], axis=1)
    keys = tokens.written(past_key.swapaxes(1, 2), stored(tokens.rotated(k), past_key.dtype))
    values = tokens.written(past_value.swapaxes(1, 2), stored(v, past_key.dtype))
    return tokens.attend(q, keys, values), keys.swapaxes(1, 2), values.swapaxes(1, 2)


@paged_attention.shape_rule
def _paged_attention_shapes(site: Site) -> list[Dims]:
    return [[site.dims("qkv")[0], output_width(site)], site.dims("past_key"), site.dims("past_key")]


@paged_attention.body
def _paged_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    qkv = site.inputs["qkv"]
    past_key = site.inputs["past_key"]
    q_heads = site.attributes["num_heads"]
    tokens = EmittedTokens(g, site, g.size(qkv, 0), page=g.size(past_key, 2))
    first_value_head = g("Add", [q_heads], g.size(past_key, 1))
    all_heads = g("Add", first_value_head, g.size(past_key, 1))
    heads = g.reshape(qkv, g.size(qkv, 0), all_heads, emit_head_size(g, past_key))
    q_and_k = tokens.rotated(g.slice(heads, 1, [0], first_value_head))
    pools = [
        tokens.written(g("Transpose", site.inputs[name], perm=[0, 2, 1, 3]), emit_stored(g, new, past_key))
        for name, new in [
            ("past_key", g.slice(q_and_k, 1, [q_heads])),
            ("past_value", g.slice(heads, 1, first_value_head)),
        ]
    ]
    present = [g("Transpose", pool, perm=[0, 2, 1, 3]) for pool in pools]
    return [tokens.attend(g.slice(q_and_k, 1, [0], [q_heads]), pools, past_key), *present]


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
    positions: Positions = None,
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
    tokens = PagedTokens(dict(locals()), page=kv_cache.shape[1])
    rope = rope_cache.shape[3]
    heads = q.astype(np.float64).reshape(len(q), num_heads, q.shape[1] // num_heads)
    latents = tokens.written(kv_cache, kv[:, None, :-rope])
    ropes = tokens.written(rope_cache, tokens.rotated(kv[:, None, -rope:]))
    return heads[..., :-rope].swapaxes(0, 1), tokens.rotated(heads[..., -rope:]), latents, ropes


@latent_append.shape_rule
def _latent_append_shapes(site: Site) -> list[Dims]:
    tokens, width = site.dims("q")
    rope = site.dims("rope_cache")[3]
    heads = site.attributes["num_heads"]
    plain = derive(lambda whole, turned: whole // heads - turned, width, rope)
    return [[heads, tokens, plain], [tokens, heads, rope], site.dims("kv_cache"), site.dims("rope_cache")]


@latent_append.body
def _latent_append_body(g: Builder, site: Site) -> list[ir.Value]:
    q, latents, ropes = (site.inputs[name] for name in ("q", "kv_cache", "rope_cache"))
    count = site.attributes["num_heads"]
    dtype = site.dtype("kv_cache")
    tokens = EmittedTokens(g, site, g.size(q, 0), page=g.size(latents, 1))
    heads = g.reshape(q, g.size(q, 0), [count], g("Div", g.size(q, 1), count))
    kv = g("Unsqueeze", site.inputs["kv"], [1])
    rope_start = g("Neg", g.size(ropes, 3))
    q_rope, k_rope = (g.cast(tokens.rotated(g.slice(x, 2, rope_start)), dtype) for x in (heads, kv))
    q_plain, latent = (g.cast(g.slice(x, 2, [0], rope_start), dtype) for x in (heads, kv))
    q_plain = g("Transpose", q_plain, perm=[1, 0, 2])
    return [q_plain, q_rope, tokens.written(latents, latent), tokens.written(ropes, k_rope)]
