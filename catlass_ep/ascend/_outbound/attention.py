"""Attention nodes. A cache stays in onnxruntime's memory, and each run sends the part that it needs."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from catlass_ep._base.arrays import Array, as_array
from catlass_ep.ascend._outbound.fused_attention import attend, attend_to_ends, rotate
from catlass_ep.ascend._outbound.node import Kernel, Node, Refused, Run, expect_shape
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.custom_ops._attention.kv_cache import head_size, read, stored
from catlass_ep.custom_ops._attention.rotary import angles_of

_DECODER = "num_heads scale window rotary_interleaved rotary_scale"

Places = tuple[Array | int, Array]  # pages and slots; a contiguous cache has a page for each sequence


@dataclass(frozen=True)
class _Step:
    """One sequence's new tokens."""

    qkv: Tensor  # [tokens, width]
    new: Places
    seen: Places  # of its keys, the new ones included
    ends: Array  # how many of those each query sees
    turns: tuple[Array, Array] | None  # cosines and sines


class _Decoder:
    """Rotates, appends and attends, with the caches in outputs 1 and 2."""

    def __init__(self, npu: Npu, node: Node, run: Run, first_cache: int, slots: int, window: int) -> None:
        self._npu, self._node, self._window, self.caches = npu, node, window, []
        pasts = run.array(first_cache), run.array(first_cache + 1)
        expect_shape("past_value", pasts[1].shape, pasts[0].shape)
        for index, past in enumerate(pasts, 1):
            pages, heads, room, last = past.shape
            present = run.output(index, [pages, heads, max(room, slots), last])
            if present.ctypes.data != past.ctypes.data:
                present[:, :, :room], present[:, :, room:] = past, 0
            self.caches.append(present)
        self._size = head_size(pasts[0].dtype, pasts[0].shape[3])
        self.width = node["num_heads"] * self._size

    def __call__(self, step: _Step) -> Tensor:
        node, q_heads, kv_heads = self._node, self._node["num_heads"], self.caches[0].shape[1]
        expect_shape("qkv", step.qkv.shape, [len(step.ends), (q_heads + 2 * kv_heads) * self._size])
        turned, v = step.qkv.float().unflatten(1, (-1, self._size)).split([q_heads + kv_heads, kv_heads], 1)
        if step.turns:
            turned = rotate(self._npu, turned, *step.turns, node["rotary_interleaved"] == 1)
        q, k = turned.split([q_heads, kv_heads], 1)
        for cache, new in zip(self.caches, (k, v), strict=True):
            cache[step.new[0], :, step.new[1]] = stored(as_array(new), cache.dtype)
        keys, values = (read(cache[step.seen[0], :, step.seen[1]]) for cache in self.caches)
        return attend_to_ends(self._npu, q, keys, values, step.ends, node["scale"], self._window).flatten(1)


def _turns(
    node: Node, frequencies: Array | None, sequence: int, positions: Array
) -> tuple[Array, Array] | None:
    if frequencies is None:
        return None
    angles = angles_of(positions, frequencies if frequencies.ndim == 1 else frequencies[sequence])
    return node["rotary_scale"] * np.cos(angles), node["rotary_scale"] * np.sin(angles)


def _paged_places(table: Array, length: int, pages: int, page: int) -> Places:
    if not 0 <= length <= len(table) * page:
        raise ValueError(f"a sequence has {length} keys, but its block table holds {len(table) * page}")
    numbers = table[np.arange(length) // page]
    if length and not 0 <= numbers.min() <= numbers.max() < pages:
        raise ValueError(
            f"block_table runs from {numbers.min()} to {numbers.max()}, but there are {pages} pages"
        )
    return numbers, np.arange(length) % page


def _cached_attention(npu: Npu, node: Node) -> Kernel:
    node.refuse_all_but("qkv past_key past_value attention_mask frequencies", _DECODER)

    def kernel(run: Run) -> None:
        qkv, mask = run.tensor(0), run.array(3) != 0
        (batch, tokens, _), slots = qkv.shape, mask.shape[1]
        expect_shape("attention_mask", mask.shape, [batch, max(slots, tokens)])
        decoder = _Decoder(npu, node, run, 1, slots, node["window"])
        y, new = run.output(0, [batch, tokens, decoder.width]), np.arange(slots - tokens, slots)
        for row, real in enumerate(mask):
            counts = real.cumsum()[new]
            turns = _turns(node, run.array(4), row, np.maximum(counts - 1, 0))
            y[row] = as_array(
                decoder(_Step(qkv[row], (row, new), (row, real.nonzero()[0]), counts * real[new], turns))
            )

    return kernel


def _paged_attention(npu: Npu, node: Node) -> Kernel:
    node.refuse_all_but("qkv past_key past_value block_table q_lens kv_lens frequencies", _DECODER)

    def kernel(run: Run) -> None:
        decoder, (table, q_lens, kv_lens) = (
            _Decoder(npu, node, run, 1, 0, node["window"]),
            map(run.array, (3, 4, 5)),
        )
        pages, _, page, _ = decoder.caches[0].shape
        y = run.output(0, [len(run.array(0)), decoder.width])
        parts = zip(run.tensor(0).split(q_lens.tolist()), np.split(y, q_lens.cumsum()), kv_lens, strict=False)
        for row, (qkv, out, length) in enumerate(parts):
            numbers, slots = _paged_places(table[row], length, pages, page)
            if len(qkv) > length:
                raise ValueError(f"sequence {row} has {len(qkv)} new tokens, but a length of {length}")
            new = np.arange(length - len(qkv), length)
            turns = _turns(node, run.array(6), row, new)
            places = np.asarray(numbers)[new], slots[new]
            out[...] = as_array(decoder(_Step(qkv, places, (numbers, slots), new + 1, turns)))

    return kernel


def _group_query_attention(npu: Npu, node: Node) -> Kernel:
    if node["softcap"] or node.has(10) or not node.has(3):
        raise Refused("it has a soft cap or a bias, or no past")
    if any(map(node.has, range(9, 16))) or node["sliding_window_cache"] or node["smooth_softmax"] > 0:
        raise Refused("it has positions, sinks, norms, or a cache that is quantized or evicts")

    def kernel(run: Run) -> None:
        qkv = torch.cat([x for x in map(run.tensor, (0, 1, 2)) if x is not None], -1)
        (batch, tokens, _), total = qkv.shape, run.array(6).item()
        decoder = _Decoder(npu, node, run, 3, total, node["local_window_size"])
        y = run.output(0, [batch, tokens, decoder.width])
        for row, length in enumerate(run.array(5).reshape(batch) + 1):
            # A first prompt is padded on the right. After it, a sequence's new tokens end at its own length.
            first = 0 if total == tokens else length - tokens
            if first < 0 or not 0 <= length <= total:
                raise ValueError(f"seqlens_k[{row}] is {length - 1}, with {tokens} new tokens of {total}")
            new = np.arange(first, first + tokens)
            turns = (run.array(7)[new], run.array(8)[new]) if node["do_rotary"] else None
            step = _Step(qkv[row], (row, new), (row, np.arange(length)), np.minimum(new + 1, length), turns)
            y[row] = as_array(decoder(step))

    return kernel


def _dot_product_attention(npu: Npu, node: Node) -> Kernel:
    if node.has(3) and node.types[3] != ir.DataType.BOOL:
        raise Refused("its mask is of floats")

    def kernel(run: Run) -> None:
        (q, k, v), mask = map(run.tensor, (0, 1, 2)), run.array(3)
        shown = np.tri(q.shape[2], k.shape[2], 0 if node["causal"] else k.shape[2], bool)[None, None]
        shown = shown if mask is None else shown & mask
        if shown.shape[1] == 1:
            return run.give(attend(npu, q, k, v, shown, node["scale"]))
        # torch_npu has one mask for all heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        heads = [slice(head, head + 1) for head in range(q.shape[1])]
        run.give(
            torch.cat([attend(npu, q[:, h], k[:, h], v[:, h], shown[:, h], node["scale"]) for h in heads], 1)
        )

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
                cache = [pool[_paged_places(table[row], keys, *pool.shape[:2])] for pool in pools]
            shift = {"none": keys, "causal_top_left": 0, "causal_bottom_right": keys - queries}[node["mask"]]
            own, ends = rows_of(q, q_lens, row), np.arange(queries) + shift + 1
            result = attend_to_ends(
                npu, (q.transpose(1, 2) if is_padded else q)[own], cache[0], cache[1], ends, node["scale"]
            )
            (y.swapaxes(1, 2) if is_padded else y)[own] = as_array(result)

    return kernel


BUILDERS = {
    "ai.catlass.CachedAttention": _cached_attention,
    "ai.catlass.PagedAttention": _paged_attention,
    "ai.catlass.DotProductAttention": _dot_product_attention,
    "ai.catlass.Attention": _attention,
    "com.microsoft.GroupQueryAttention": _group_query_attention,
}
