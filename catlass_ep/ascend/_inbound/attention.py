"""The three attention ops, which differ only in the arguments that they offer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from catlass_ep import torch as ops
from catlass_ep.ascend._inbound.arguments import (
    FLOATS,
    is_eager,
    of_rank,
    one_of,
    require,
    require_values,
    vector_of,
)

Lengths = Sequence[int] | None

# The key of an ONNX node's metadata that says what is wrong if the node fails.
ASSERTION = "catlass_ep.assertion"
_UNLIMITED = 2**31 - 1
_DEFAULT, _WHOLE, _TOP_LEFT, _BOTTOM_RIGHT, _BAND = range(5)
_CAUSAL = {_TOP_LEFT: "causal_top_left", _BOTTOM_RIGHT: "causal_bottom_right"}


def fused_attention(**arguments: Any) -> tuple[Tensor, Tensor]:
    return attention(**arguments, may_decode=True), torch.zeros(0)


def incremental_attention(q: Tensor, layout: str, **arguments: Any) -> Tensor:
    queries = q.shape[2 if one_of("layout", layout, ("BSH", "BSND", "BNSD")) == "BNSD" else 1]
    require(queries == 1, "q", f"with {queries} tokens", "give one")
    return attention(q, layout=layout, **arguments, may_decode=True)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    hidden: Tensor | None,
    num_heads: int,
    kv_heads: int,
    layout: str,
    scale: float,
    q_lens: Lengths = None,
    kv_lens: Lengths = None,
    sparse_mode: int = _DEFAULT,
    pre_tokens: int = _UNLIMITED,
    next_tokens: int = _UNLIMITED,
    block_table: Tensor | None = None,
    page_size: int = 0,
    q_rope: Tensor | None = None,
    k_rope: Tensor | None = None,
    may_decode: bool = False,
) -> Tensor:
    """With ``may_decode``, one query takes the incremental path, which has no sparse modes."""
    one_of("layout", layout, ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND"))
    one_of("sparse_mode", sparse_mode, range(5))
    one_of("k", k.dtype, [one_of("q", q.dtype, FLOATS)])
    require(scale != 0, "scale", "as 0", "give another")
    require((q_rope is None) == (k_rope is None), "q_rope", "alone", "give both rotary parts or neither")
    is_packed, is_paged, is_latent = layout == "TND", block_table is not None, k is v and q_rope is not None
    kv_heads = kv_heads or num_heads

    def keys(name: str, x: Tensor) -> Tensor:
        return _pool(name, x, kv_heads, page_size) if is_paged else _by_head(name, x, layout, kv_heads)

    q, k, v = _by_head("q", q, layout, num_heads), keys("k", k), keys("v", v)
    is_decode = may_decode and not is_packed and q_rope is None and q.shape[2] == 1
    triangle = None
    if hidden is not None:
        one_of("hidden", of_rank("hidden", hidden, 2, 3, 4).dtype, (torch.bool, torch.int8, torch.uint8))
        # In a decode step, only a square mask stands for a sparse mode's triangle.
        if sparse_mode >= _TOP_LEFT and (not is_decode or hidden.shape[-2] == hidden.shape[-1] > q.shape[0]):
            triangle = hidden
    if is_decode:
        q_lens = None
        hidden = hidden if triangle is None else None
        sparse_mode = _DEFAULT if hidden is None else _WHOLE
    require(sparse_mode == _DEFAULT or hidden is not None, "hidden", "as None in this sparse_mode", "give it")
    require(kv_lens or not (is_paged or is_packed), "kv_lens", "as None with pages or TND", "give it")
    require(q_lens or not is_packed, "q_lens", "as None with TND", "give it")
    batch = len(q_lens or ()) if is_packed else q.shape[0]
    q_counts = _counts("q_lens", q_lens, batch, q.shape[2], is_packed)
    slots = k.shape[2] if block_table is None else block_table.shape[1] * page_size
    kv_counts = _counts("kv_lens", kv_lens, batch, slots, is_packed and not is_paged)
    if triangle is not None:
        kv_counts = _if_triangle(triangle, kv_counts)
    is_plain = hidden is None or sparse_mode in _CAUSAL
    settings: dict[str, Any] = {"scale": scale, "mask": _CAUSAL.get(sparse_mode, "none")}

    if q_rope is not None and k_rope is not None:
        q_rope, k_rope = _by_head("q_rope", q_rope, layout, num_heads), keys("k_rope", k_rope)
        if is_latent and is_plain and is_paged and kv_heads == 1 and (is_packed or not q_lens):
            parts = [x.transpose(1, 2).flatten(0, 1) for x in (q, q_rope)]
            pools = [x.transpose(1, 2) for x in (k, k_rope)]
            y = ops.mla(*parts, *pools, block_table, q_counts, kv_counts, **settings)
            return _in_layout(y.unflatten(0, (q.shape[0], q.shape[2])).transpose(1, 2), layout)
        q, k = torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1)
    if is_paged:
        settings |= {"block_table": block_table, "cache_layout": "head_major"}
    if is_packed:
        require(is_plain, "hidden", f"with TND in sparse_mode {sparse_mode}", "use mode 2 or 3, or no mask")
        k, v = (x if is_paged else x[0].transpose(0, 1) for x in (k, v))
        packed: Tensor = ops.attention(q[0].transpose(0, 1), k, v, q_counts, kv_counts, **settings)
        return packed
    if is_plain:
        return _in_layout(ops.attention(q, k, v, q_counts, kv_counts, layout="BNSD", **settings), layout)

    if block_table is not None:
        # Entries past a sequence's length may hold anything.
        is_used = torch.arange(block_table.shape[1]) * page_size < kv_counts[:, None]
        k, v = (x[block_table.long() * is_used].transpose(1, 2).flatten(2, 3) for x in (k, v))
    assert hidden is not None
    i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    q_counts, kv_counts = q_counts[:, None, None, None], kv_counts[:, None, None, None]
    shown = (i < q_counts) & (j < kv_counts)
    if sparse_mode != _WHOLE:
        diagonal = i + kv_counts - q_counts if sparse_mode == _BAND else i
        shown = shown & (j >= diagonal - pre_tokens) & (j <= diagonal + next_tokens)
    if sparse_mode != _BAND:
        shown = shown & _shown_by(hidden, q.shape[2], k.shape[2], may_decode)
    k, v = (torch.where((j < kv_counts).transpose(2, 3), x.float(), 0) for x in (k, v))
    return _in_layout(ops.dot_product_attention(q.float(), k, v, shown, scale=scale).to(q.dtype), layout)


def _by_head(name: str, x: Tensor, layout: str, heads: int) -> Tensor:
    """[B, heads, S, D], with a batch of one for TND."""
    of_rank(name, x, 3 if layout in ("BSH", "TND") else 4)
    x = x.unflatten(2, (heads, -1)) if layout == "BSH" else x[None] if layout == "TND" else x
    x = x if layout.startswith("BNSD") else x.transpose(1, 2)
    require(x.shape[1] == heads, name, f"with {x.shape[1]} heads", f"give {heads}, or change their number")
    return x


def _pool(name: str, x: Tensor, heads: int, page_size: int) -> Tensor:
    """[pages, heads, page, D]."""
    x = _by_head(name, x, "BSH" if of_rank(name, x, 3, 4).dim() == 3 else "BNSD", heads)
    require(x.shape[2] == page_size, "page_size", f"as {page_size}", f"give {x.shape[2]}, as the pool has")
    return x


def _in_layout(y: Tensor, layout: str) -> Tensor:
    y = y if layout == "BNSD" else y.transpose(1, 2)
    return (y.flatten(2) if layout == "BSH" else y[0] if layout == "TND" else y).contiguous()


def _counts(name: str, lengths: Lengths, batch: int, most: int, are_sums: bool) -> Tensor:
    counts = _spread(name, lengths, batch, most, are_sums)
    fits = (counts >= 0) & ((counts.cumsum(0) if are_sums else counts) <= most)
    require_values(fits, name, f"as {lengths}", f"give lengths from 0 to {most}" + " in all" * are_sums)
    return counts


def _spread(name: str, lengths: Lengths, batch: int, most: int, are_sums: bool) -> Tensor:
    """A length for each sequence."""
    if not lengths or (len(lengths) == 1 and not are_sums):
        return torch.full((batch,), lengths[0] if lengths else most, dtype=torch.int64)
    require(len(lengths) >= batch, name, f"with {len(lengths)} lengths", f"give 1 or {batch}")
    counts = [end - first for first, end in pairwise([0, *lengths])] if are_sums else lengths
    return vector_of(counts[:batch])


def _if_triangle(hidden: Tensor, counts: Tensor) -> Tensor:
    """Returns ``counts``, but fails on any mask other than the one that an NPU assumes in a sparse mode."""
    is_right = hidden.bool() == (torch.arange(hidden.shape[-1]) > torch.arange(hidden.shape[-2])[:, None])
    needed = "give torch.ones(2048, 2048).triu(1).bool(), or use sparse_mode 1"
    require_values(is_right, "hidden", "as anything but a triangle in sparse_mode 2 to 4", needed)
    if is_eager(hidden):
        return counts
    # An exported graph may get its mask later. ONNX has no assert, so a wrong one makes this index too large.
    checked: Tensor = torch.onnx.ops.symbolic(
        "Gather",
        [counts[None], (~is_right).any().long()],
        dtype=counts.dtype,
        shape=counts.shape,
        metadata_props={ASSERTION: "atten_mask must be a triangle in sparse_mode 2 to 4"},
    )
    return checked


def _shown_by(hidden: Tensor, queries: int, keys: int, may_decode: bool) -> Tensor:
    """A mask may be larger than the scores. Of two axes, the first is the batch in a decode step."""
    if hidden.dim() == 2:
        hidden = hidden[:, None] if may_decode and queries == 1 else hidden[None]
    hidden = hidden[:, None] if hidden.dim() == 3 else hidden
    fits = hidden.shape[2] >= queries and hidden.shape[3] >= keys
    require(fits, "hidden", f"with sizes {list(hidden.shape[2:])}", f"cover [{queries}, {keys}]")
    return ~hidden[:, :, :queries, :keys].bool()
