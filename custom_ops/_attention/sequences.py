"""Attention and Mla."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.dot_product import SCALE_DOC, attend, emit_attention
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive
from catlass_ep.custom_ops._operands.number_types import FLOATS
from catlass_ep.custom_ops._operands.operands import Variant

_QLens = Annotated[Array, Port(("int64",), "[B]", "Each sequence's number of queries.")]
_KvLens = Annotated[Array, Port(("int64",), "[B]", "Each sequence's number of keys.")]
BLOCK_TABLE = Port(
    ("int32",), "[B, most pages]", "Key j of sequence b is in page `block_table[b, j // page]`."
)
_Mask = Annotated[
    str, "`none`, `causal_top_left` (j <= i) or `causal_bottom_right` (j <= i + keys - queries)."
]

# The permutation that brings each layout to [outer, tokens, heads, size...].
_TO_TOKENS = {
    "BNSD": [0, 2, 1, 3],
    "token_major": [0, 1, 2, 3],
    "head_major": [0, 2, 1, 3],
    "nz": [0, 3, 1, 2, 4],
}


def _sequence(x: Array, layout: str, lengths: Array, index: int, table: Array | None) -> Array:
    """[1, heads, length, size]."""
    length = lengths[index]
    if layout == "TND":
        tokens = x[lengths[:index].sum() :]
    else:
        pages = (
            x[index : index + 1]
            if table is None
            else x[table[index, : -(-length // x.shape[_TO_TOKENS[layout][1]])]]
        )
        pages = pages.transpose(_TO_TOKENS[layout])
        tokens = pages.reshape(len(pages) * pages.shape[1], pages.shape[2], np.prod(pages.shape[3:]))
    return tokens[None, :length].swapaxes(1, 2)


@Op
def attention(
    q: Annotated[Array, Port(FLOATS, "[tokens, Hq, D], or [B, Hq, S, D]", "Hq is a multiple of Hkv.")],
    k: Annotated[Array, Port(FLOATS, "likewise with Hkv, or a pool of pages", "Of the same type.")],
    v: Annotated[Array, Port(FLOATS, "likewise with Dv", "Of the same type.")],
    q_lens: _QLens,
    kv_lens: _KvLens,
    block_table: Annotated[Array | None, BLOCK_TABLE] = None,
    select_idx: Annotated[
        Array | None,
        Port(("int64",), "[query blocks, Hq, most]", "The key blocks that each sees, ascending."),
    ] = None,
    select_num: Annotated[
        Array | None, Port(("int64",), "[query blocks, Hq]", "How many of those count.")
    ] = None,
    *,
    layout: Annotated[str, "`TND`: sequences end to end. `BNSD`: each padded to S."] = "TND",
    scale: Annotated[float, SCALE_DOC] = 0.0,
    mask: _Mask = "none",
    cache_layout: Annotated[
        str,
        "Of the pools. `token_major`: [pages, page, Hkv, D]. `head_major`: [pages, Hkv, page, D]. "
        "`nz`: [pages, Hkv, D / 16, page, 16].",
    ] = "token_major",
    block_shape: Annotated[tuple[int, ...], "The queries and the keys in a block, for `select_idx`."] = (),
    variant: Variant = "auto",
) -> Annotated[Array, Port(FLOATS, "that of `q`, with Dv", "The result.", "o", type_of="q")]:
    """Flash, paged and block-sparse attention over sequences of unequal lengths.

        o[i] = softmax(scale * q[i] @ k.T) @ v, over the keys that query i sees

    Query head h uses KV head `h // (Hq / Hkv)`. Padding, and a query that sees no key, give zeros. Table
    entries and slots past a sequence's length are never read. Chunked prefill is a paged cache that already
    holds the new chunk, with `causal_bottom_right`.

    Query blocks are numbered through the whole batch, and key blocks within their sequence. A query sees a
    key only if both the mask and its block's list allow it; other key blocks cost nothing.
    """
    kv_layout = layout if block_table is None else cache_layout
    o = np.zeros((*q.shape[:-1], v.shape[2] * 16 if kv_layout == "nz" else v.shape[-1]))
    first_block = 0
    for index, (queries, keys) in enumerate(zip(q_lens, kv_lens, strict=True)):
        i = np.arange(queries)[:, None]
        j = np.arange(keys)
        shown = j <= i + {"none": keys, "causal_top_left": 0, "causal_bottom_right": keys - queries}[mask]
        if select_idx is not None and select_num is not None:
            blocks = first_block + i[:, 0] // block_shape[0]
            listed = np.where(np.arange(select_idx.shape[2]) < select_num[..., None], select_idx, -1)[blocks]
            shown = shown & (listed[..., None] == j // block_shape[1]).any(axis=2).swapaxes(0, 1)
            first_block += -(-queries // block_shape[0])
        k_heads, v_heads = (_sequence(x, kv_layout, kv_lens, index, block_table) for x in (k, v))
        q_heads = _sequence(q, layout, q_lens, index, None)
        result = attend(q_heads, k_heads, v_heads, np.where(shown, 0, -np.inf), scale)[0]
        if layout == "TND":
            o[q_lens[:index].sum() :][:queries] = result.swapaxes(0, 1)
        else:
            o[index, :, :queries] = result
    return o


@attention.shape_rule
def _attention_shapes(site: Site) -> list[Dims]:
    v = site.dims("v")
    return [[*site.dims("q")[:-1], derive(lambda runs: 16 * runs, v[2]) if len(v) == 5 else v[-1]]]


def _emit_sequences(
    g: Builder, x: ir.Value, layout: str, lengths: ir.Value, positions: ir.Value, table: ir.Value | None
) -> ir.Value:
    """[B, heads, positions, size], with zeros past each length."""
    real = g("Less", positions, g("Unsqueeze", lengths, [1]))
    if layout == "TND":
        slots = g("Add", g("Unsqueeze", g("CumSum", lengths, 0, exclusive=1), [1]), positions)
    else:
        x = g("Transpose", x, perm=_TO_TOKENS[layout])
        page = g("Max", g.size(x, 1), [1])
        if table is None:
            pages = g("Unsqueeze", g.range(g.size(x, 0)), [1])
        else:
            pages = g("Gather", g.cast(table, ir.DataType.INT64), g("Div", positions, page), axis=1)
        slots = g("Add", g("Mul", pages, page), g("Mod", positions, page))
        x = g.reshape(
            x, g("ReduceProd", g("Shape", x, end=2)), g.size(x, 2), g("ReduceProd", g("Shape", x, start=3))
        )
    tokens = g("Gather", g("Pad", x, [0, 0, 0, 1, 0, 0]), g("Where", real, slots, -1))
    return g("Transpose", tokens, perm=[0, 2, 1, 3])


def _emit_selected(g: Builder, site: Site, i: ir.Value, j: ir.Value) -> ir.Value:
    """[B, Hq, queries, keys]."""
    (query_block, key_block), listed = site.attributes["block_shape"], site.inputs["select_idx"]
    counts = g("Unsqueeze", site.inputs["select_num"], [2])
    listed = g("Where", g("Less", g.range(g.size(listed, 2)), counts), listed, -1)
    matches = g.cast(g("Equal", g("Unsqueeze", listed, [3]), g("Div", j, key_block)))
    by_block = g("Pad", g("ReduceSum", matches, [2], keepdims=0), [0, 0, 0, 1, 0, 0])
    block_counts = g("Div", g("Add", site.inputs["q_lens"], query_block - 1), query_block)
    blocks = g(
        "Add", g("Unsqueeze", g("CumSum", block_counts, 0, exclusive=1), [1]), g("Div", i, query_block)
    )
    chosen = g("Gather", by_block, g("Min", blocks, g.size(listed, 0)))
    return g("Greater", g("Transpose", chosen, perm=[0, 2, 1, 3]), 0.0)


def emit_ragged(
    g: Builder, site: Site, q: ir.Value, k: ir.Value, v: ir.Value, seen: ir.Value | None = None
) -> ir.Value:
    """Attention in fp32, with every sequence padded to the longest.

    ``seen`` is [tokens, most keys], and shows a query only the keys that it marks.
    """
    q_lens = site.inputs["q_lens"]
    kv_lens = site.inputs["kv_lens"]
    table = site.inputs.get("block_table")
    layout = site.attributes.get("layout", "TND")
    mask = site.attributes.get("mask", "none")
    kv_layout = site.attributes.get("cache_layout", "token_major") if table else layout
    i, j = (g.range(g("ReduceMax", g("Pad", lengths, [1, 0]))) for lengths in (q_lens, kv_lens))
    i = i if layout == "TND" else g.range(g.size(q, 2))
    queries = g("Unsqueeze", q_lens, [1, 2, 3])
    keys = g("Unsqueeze", kv_lens, [1, 2, 3])
    row = g("Unsqueeze", i, [1])
    shown = g("And", g("Less", row, queries), g("Less", j, keys))
    if mask != "none":
        last = row if mask == "causal_top_left" else g("Add", row, g("Sub", keys, queries))
        shown = g("And", shown, g("LessOrEqual", j, last))
    if seen is not None:
        by_sequence = _emit_sequences(g, g("Unsqueeze", g.cast(seen), [1]), layout, q_lens, i, None)
        shown = g("And", shown, g("Greater", by_sequence, 0.0))
    if "select_idx" in site.inputs:
        shown = g("And", shown, _emit_selected(g, site, i, j))
    # One hidden key more keeps every tensor from being empty.
    one_more = [0, 0, 0, 0, 0, 0, 1, 0]
    k, v = (g("Pad", _emit_sequences(g, x, kv_layout, kv_lens, j, table), one_more) for x in (k, v))
    bias = g("Pad", g("Where", shown, 0.0, -np.inf), [0, 0, 0, 0, 0, 0, 0, 1], -np.inf)
    q = _emit_sequences(g, q, layout, q_lens, i, None)
    settings = site.attributes["scale"], site.attributes.get("softcap", 0.0), site.inputs.get("sinks")
    o = emit_attention(g, q, k, v, bias, *settings)
    if layout == "TND":
        tokens = g("Transpose", o, perm=[0, 2, 1, 3])
        flat = g.reshape(tokens, g("ReduceProd", g("Shape", tokens, end=2)), g("Shape", tokens, start=2))
        o = g("Compress", flat, g("Reshape", g("Less", i, g("Unsqueeze", q_lens, [1])), [-1]), axis=0)
    return o


@attention.body
def _attention_body(g: Builder, site: Site) -> list[ir.Value]:
    return [g.cast(emit_ragged(g, site, *(g.cast(site.inputs[name]) for name in "qkv")), site.dtype("q"))]


@Op
def mla(
    q: Annotated[Array, Port(FLOATS, "[tokens, H, Dc]", "The latent queries of all sequences, end to end.")],
    q_rope: Annotated[Array, Port(FLOATS, "[tokens, H, Dr]", "Their rotary parts, already turned.")],
    kv_cache: Annotated[Array, Port(FLOATS, "[pages, page, 1, Dc]", "Both the keys and the values.")],
    rope_cache: Annotated[Array, Port(FLOATS, "[pages, page, 1, Dr]", "The keys' rotary parts.")],
    block_table: Annotated[Array, BLOCK_TABLE],
    q_lens: _QLens,
    kv_lens: _KvLens,
    *,
    scale: Annotated[float, "Multiplies the scores; 0 means 1 / sqrt(Dc + Dr)."] = 0.0,
    mask: _Mask = "none",
    variant: Variant = "auto",
) -> Annotated[Array, Port(FLOATS, "[tokens, H, Dc]", "The result.", "o", like="q")]:
    """Latent attention, in which all heads share one paged cache. The four float inputs have one type.

        o = softmax(scale * (q @ kv_cache.T + q_rope @ rope_cache.T)) @ kv_cache

    Masks and pages are as in Attention.
    """
    queries = np.concatenate([q, q_rope], axis=-1)
    keys = np.concatenate([kv_cache, rope_cache], axis=-1)
    return np.asarray(
        attention(queries, keys, kv_cache, q_lens, kv_lens, block_table, scale=scale, mask=mask)
    )


@mla.body
def _mla_body(g: Builder, site: Site) -> list[ir.Value]:
    q, q_rope, latent, rope = (
        g.cast(site.inputs[name]) for name in ("q", "q_rope", "kv_cache", "rope_cache")
    )
    o = emit_ragged(g, site, g("Concat", q, q_rope, axis=-1), g("Concat", latent, rope, axis=-1), latent)
    return [g.cast(o, site.dtype("q"))]
