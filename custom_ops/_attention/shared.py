"""SharedAttention."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.cached import AttentionAttributes, EmittedMask, Masked
from catlass_ep.custom_ops._attention.kv_cache import CACHE_TYPES, emit_head_size
from catlass_ep.custom_ops._attention.paged_tokens import (
    Ahead,
    EmittedTokens,
    PagedTokens,
    Parents,
    Positions,
)
from catlass_ep.custom_ops._attention.rotary import FREQUENCIES
from catlass_ep.custom_ops._attention.sequences import BLOCK_TABLE
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Op, Port, Site

_FLOAT = ("float32",)
_Lengths = Annotated[Array | None, Port(("int64",), "[B]", "Likewise.")]


@Op
def shared_attention(
    q: Annotated[
        Array, Port(_FLOAT, "[B, S, Hq * D], or [tokens, Hq * D] with pages", "The new tokens' queries.")
    ],
    key: Annotated[Array, Port(CACHE_TYPES, "that of a cache or a pool", "The other node's `present_key`.")],
    value: Annotated[Array, Port(CACHE_TYPES, "that of `key`", "Its `present_value`.")],
    attention_mask: Annotated[Array | None, Port(("int64",), "[B, T]", "As in CachedAttention.")] = None,
    block_table: Annotated[
        Array | None, replace(BLOCK_TABLE, doc="In place of the mask, as in PagedAttention.")
    ] = None,
    q_lens: _Lengths = None,
    kv_lens: _Lengths = None,
    frequencies: Annotated[Array | None, FREQUENCIES] = None,
    positions: Positions = None,
    parents: Parents = None,
    rows: Annotated[
        Array | None,
        Port(("int64",), "[n]", "With pages: `q` has only these new tokens. One that repeats has one query."),
    ] = None,
    ahead: Ahead = None,
    *,
    settings: AttentionAttributes,
) -> Annotated[Array, Port(_FLOAT, "that of `q`", "The result.", "y", like="q")]:
    """Attention over the cache that a CachedAttention or a PagedAttention has just written.

    The op serves a layer that has no keys and values of its own, as the later layers of Gemma 4.
    `positions`, `parents` and `ahead` go with pages, and must be those that the PagedAttention got.
    """
    arguments = locals() | vars(settings)
    heads = q.astype(np.float64).reshape(*q.shape[:-1], settings.num_heads, q.shape[-1] // settings.num_heads)
    if attention_mask is not None:
        masked = Masked(attention_mask, q.shape[1], frequencies, settings)
        return masked.attend(heads.swapaxes(1, 2), [key, value])
    if rows is not None and q_lens is not None:
        chosen = heads
        heads = np.zeros((q_lens.sum(), *chosen.shape[1:]))
        heads[rows] = chosen
    y = PagedTokens(arguments, page=key.shape[2]).attend(heads, key.swapaxes(1, 2), value.swapaxes(1, 2))
    return y if rows is None else y[rows]


@shared_attention.body
def _shared_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    q = site.inputs["q"]
    caches = [site.inputs["key"], site.inputs["value"]]
    if "attention_mask" in site.inputs:
        masked = EmittedMask(g, site, q, caches[0])
        return [masked.attend(masked.heads, caches)]
    rows = site.inputs.get("rows")
    if rows:
        zeros = g("ConstantOfShape", g("Concat", g("ReduceSum", site.inputs["q_lens"]), g.size(q, 1), axis=0))
        q = g("ScatterND", zeros, g("Unsqueeze", rows, [1]), q)
    tokens = EmittedTokens(g, site, g.size(q, 0), page=g.size(caches[0], 2))
    heads = g.reshape(q, g.size(q, 0), [site.attributes["num_heads"]], emit_head_size(g, caches[0]))
    pools = [g("Transpose", cache, perm=[0, 2, 1, 3]) for cache in caches]
    y = tokens.attend(tokens.rotated(heads), pools, caches[0])
    return [g("Gather", y, rows) if rows else y]
