"""SharedAttention."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.cached import (
    AttentionCompute,
    EmittedMask,
    GrowthPeriod,
    Masked,
    NumHeads,
    ScaleGrowth,
    Softcap,
    Window,
)
from catlass_ep.custom_ops._attention.dot_product import SCALE_DOC
from catlass_ep.custom_ops._attention.kv_cache import CACHE_TYPES, emit_head_size
from catlass_ep.custom_ops._attention.paged import EmittedPlaces
from catlass_ep.custom_ops._attention.rotary import FREQUENCIES, Interleaved, RotaryScale
from catlass_ep.custom_ops._attention.sequences import BLOCK_TABLE
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site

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
) -> Annotated[Array, Port(_FLOAT, "that of `q`", "The result.", "y")]:
    """Attention over the cache that a CachedAttention or a PagedAttention has just written.

    It serves a layer that has no keys and values of its own, as the later layers of Gemma 4.
    """
    settings = dict(locals())

    def attend(rows: Array, caches: list[Array], mask: Array, own: Array | None) -> Array:
        heads = rows.astype(np.float64).reshape(*rows.shape[:2], num_heads, rows.shape[2] // num_heads)
        return Masked(mask, rows.shape[1], own, settings).attend(heads.swapaxes(1, 2), caches)

    if attention_mask is not None:
        return attend(q, [key, value], attention_mask, frequencies)
    assert block_table is not None and q_lens is not None and kv_lens is not None
    results, page = [np.zeros((0, q.shape[1]))], key.shape[2]
    for index, (rows, length) in enumerate(zip(np.split(q, q_lens.cumsum()), kv_lens, strict=False)):
        pages, slots = block_table[index, np.arange(length) // page], np.arange(length) % page
        caches = [pool[pages, :, slots].swapaxes(0, 1)[None] for pool in (key, value)]
        own = frequencies if frequencies is None or frequencies.ndim == 1 else frequencies[index]
        results.append(attend(rows[None], caches, np.ones((1, length)), own)[0])
    return np.concatenate(results)


@shared_attention.shape_rule
def _shared_attention_shapes(site: Site) -> list[Dims]:
    return [site.dims("q")]


@shared_attention.body
def _shared_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    q, caches = site.inputs["q"], [site.inputs["key"], site.inputs["value"]]
    if "attention_mask" in site.inputs:
        masked = EmittedMask(g, site, q, caches[0])
        return [masked.attend(masked.heads, caches)]
    places = EmittedPlaces(g, site, g.size(q, 0), g.size(caches[0], 2))
    heads = g.reshape(q, g.size(q, 0), [site.attributes["num_heads"]], emit_head_size(g, caches[0]))
    pools = [g("Transpose", cache, perm=[0, 2, 1, 3]) for cache in caches]
    return [places.attend(places.rotated(heads) if "frequencies" in site.inputs else heads, pools, caches[0])]
