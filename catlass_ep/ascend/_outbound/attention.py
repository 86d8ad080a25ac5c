"""Attention nodes that run only in a session. Each run sends the part of the cache that it needs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from catlass_ep._base.arrays import Array, as_array
from catlass_ep.ascend._outbound.decoder_heads import new_heads, present_of, split_heads
from catlass_ep.ascend._outbound.fused_attention import Scoring, attend, rotate, shown_before
from catlass_ep.ascend._outbound.node import Kernel, Node, Refused, Run, expect_shape, plain_kernel
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.pools import PAGE, paged_places, pooled
from catlass_ep.custom_ops._attention.kv_cache import head_size, read, stored
from catlass_ep.custom_ops._formats.format import pad_last


def _attend_to_ends(
    npu: Npu, q: Tensor, cache: Sequence[Array], ends: Array, scoring: Scoring, window: int = 0
) -> Array:
    """On one sequence, as [tokens, heads, D]. Query i sees the keys before ends[i]."""
    pools, table = pooled(npu, [npu.put(x.swapaxes(0, 1)[None]) for x in cache])
    shown = shown_before(npu, npu.put(np.minimum(ends, len(cache[0]))[None]), table, window)
    return as_array(attend(npu, q[None], pools, table, shown, scoring)[0])


class _Caches:
    """Contiguous keys and values, in outputs 1 and 2."""

    def __init__(self, run: Run, first_input: int, slots: int) -> None:
        pasts = run.array(first_input), run.array(first_input + 1)
        expect_shape("past_value", pasts[1].shape, pasts[0].shape)
        self._presents = [present_of(run, past, output, slots) for output, past in enumerate(pasts, 1)]
        self.heads, self.size = pasts[0].shape[1], head_size(pasts[0].dtype, pasts[0].shape[3])

    def append(self, row: int, new: Array, heads: Sequence[Tensor], seen: Array) -> list[Array]:
        """Writes to the slots ``new``, and then reads the slots ``seen``."""
        for cache, x in zip(self._presents, heads, strict=True):
            cache[row, :, new] = stored(as_array(x), cache.dtype)
        return [read(cache[row, :, seen]) for cache in self._presents]


def _cached_attention(npu: Npu, node: Node, run: Run) -> None:
    qkv, mask, frequencies = run.tensor(0), run.array(3) != 0, run.tensor(4)
    (batch, tokens, _), slots = qkv.shape, mask.shape[1]
    expect_shape("attention_mask", mask.shape, [batch, max(slots, tokens)])
    caches, scoring = _Caches(run, 1, slots), Scoring(node["scale"], node["softcap"], run.tensor(5))
    y = run.output(0, [batch, tokens, node["num_heads"] * caches.size])
    new = np.arange(slots - tokens, slots)
    for row, real in enumerate(mask):
        counts = real.cumsum()[new]
        of_row = frequencies if frequencies is None or frequencies.dim() == 1 else frequencies[row]
        positions = npu.put(np.maximum(counts - 1, 0))
        q, *heads = new_heads(npu, node, qkv[row], caches.heads, caches.size, positions, of_row)
        cache = caches.append(row, new, heads, real.nonzero()[0])
        attended = _attend_to_ends(npu, q, cache, counts * real[new], scoring, node["window"])
        y[row] = attended.reshape(y[row].shape)


def _group_query_attention(npu: Npu, node: Node) -> Kernel:
    if node.has(10) or not node.has(3):
        raise Refused("it has a bias, or no past")
    if any(map(node.has, range(9, 16))) or node["sliding_window_cache"] or node["smooth_softmax"] > 0:
        raise Refused("it has positions, sinks, norms, or a cache that is quantized or evicts")

    def kernel(run: Run) -> None:
        qkv = torch.cat([x for x in map(run.tensor, (0, 1, 2)) if x is not None], -1)
        (batch, tokens, _), total = qkv.shape, run.array(6).item()
        caches, scoring = _Caches(run, 3, total), Scoring(node["scale"], node["softcap"])
        y = run.output(0, [batch, tokens, node["num_heads"] * caches.size])
        for row, length in enumerate(run.array(5).reshape(batch) + 1):
            # A first prompt is padded on the right. After it, a sequence's new tokens end at its own length.
            first = 0 if total == tokens else length - tokens
            if first < 0 or not 0 <= length <= total:
                raise ValueError(f"seqlens_k[{row}] is {length - 1}, with {tokens} new tokens of {total}")
            new = np.arange(first, first + tokens)
            qk, v = split_heads(node, qkv[row], caches.heads, caches.size)
            if node["do_rotary"]:
                tables = np.stack([run.array(7)[new], run.array(8)[new]]).astype(np.float32)
                factor = float(np.abs(tables).max(initial=1))
                cos, sin = npu.put(tables / factor)
                qk = rotate(npu, qk, cos, sin, factor, node["rotary_interleaved"] == 1)
            q, k = qk.split([node["num_heads"], caches.heads], 1)
            cache = caches.append(row, new, [k, v], np.arange(length))
            attended = _attend_to_ends(npu, q, cache, new + 1, scoring, node["local_window_size"])
            y[row] = attended.reshape(y[row].shape)

    return kernel


def _dot_product_attention(npu: Npu, node: Node) -> Kernel:
    if node.has(3) and node.types[3] != ir.DataType.BOOL:
        raise Refused("its mask is of floats")

    def kernel(run: Run) -> None:
        (q, k, v), mask = map(run.tensor, (0, 1, 2)), run.array(3)
        shown = np.tri(q.shape[2], k.shape[2], 0 if node["causal"] else k.shape[2], bool)[None, None]
        shown = shown if mask is None else shown & mask
        # torch_npu has one mask for all heads.
        step = q.shape[1] if shown.shape[1] == 1 else 1
        if step == 1:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        shown = np.broadcast_to(shown, (len(q), shown.shape[1], q.shape[2], k.shape[2]))
        shown = pad_last(shown, PAGE) if k.shape[2] else np.zeros((*shown.shape[:3], PAGE), bool)
        results = []
        for own_q, own_k, own_v, own in zip(
            *(x.split(step, 1) for x in (q, k, v, npu.put(shown))), strict=True
        ):
            pools, table = pooled(npu, [own_k, own_v])
            results.append(attend(npu, own_q.transpose(1, 2), pools, table, own, Scoring(node["scale"])))
        run.give(torch.cat(results, 2).transpose(1, 2))

    return kernel


def _attention(npu: Npu, node: Node) -> Kernel:
    node.refuse_all_but("q k v q_lens kv_lens block_table", "layout scale mask cache_layout")
    if node.has(5) and node["cache_layout"] == "nz":
        raise Refused("its cache_layout is 'nz'")
    is_padded = node["layout"] == "BNSD"

    def rows_of(x: Array | Tensor, lengths: Array, row: int) -> tuple[int | slice, ...]:
        first, most = (0, x.shape[2]) if is_padded else (lengths[:row].sum(), len(x))
        if not 0 <= first <= first + lengths[row] <= most:
            raise ValueError(f"the lengths are {lengths.tolist()}, but there is room for {most}")
        tokens = slice(first, first + lengths[row])
        return (row, tokens) if is_padded else (tokens,)

    def kernel(run: Run) -> None:
        q, (k, v, q_lens, kv_lens, table) = run.tensor(0), map(run.array, range(1, 6))
        y = run.output(0, [*q.shape[:-1], v.shape[-1]])
        y[...] = 0
        for row, (queries, keys) in enumerate(zip(q_lens, kv_lens, strict=True)):
            if table is None:
                cache = [(x.swapaxes(1, 2) if is_padded else x)[rows_of(x, kv_lens, row)] for x in (k, v)]
            else:
                pools = [x.swapaxes(1, 2) if node["cache_layout"] == "head_major" else x for x in (k, v)]
                cache = [pool[paged_places(table[row], keys, *pool.shape[:2])] for pool in pools]
            shift = {"none": keys, "causal_top_left": 0, "causal_bottom_right": keys - queries}[node["mask"]]
            own, ends = rows_of(q, q_lens, row), np.arange(queries) + shift + 1
            own_q = (q.transpose(1, 2) if is_padded else q)[own]
            (y.swapaxes(1, 2) if is_padded else y)[own] = _attend_to_ends(
                npu, own_q, cache, ends, Scoring(node["scale"])
            )

    return kernel


BUILDERS = {
    "ai.catlass.CachedAttention": plain_kernel(_cached_attention),
    "ai.catlass.DotProductAttention": _dot_product_attention,
    "ai.catlass.Attention": _attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
}
