"""Nodes on a pool of pages. In a resident step the pool is on the device, and in a session on the host."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from catlass_ep._base.arrays import Array, as_array
from catlass_ep.ascend._outbound.decoder_heads import new_heads, present_of, turned
from catlass_ep.ascend._outbound.fused_attention import Scoring, attend, attend_plainly, shown_before
from catlass_ep.ascend._outbound.matmuls import joined
from catlass_ep.ascend._outbound.node import Node, Run, expect_shape, plain_kernel
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.pools import PAGE, Pool, paged_places, pooled, sent
from catlass_ep.custom_ops import OPS
from catlass_ep.custom_ops._attention.kv_cache import head_size, read, stored


class _Sequences:
    """A node's sequences. Only their numbers of new tokens decide any shape, so a step can be captured."""

    def __init__(self, npu: Npu, run: Run, table: int) -> None:
        """``table`` is the block table's input. q_lens and kv_lens follow it."""
        self._npu = npu
        self._q_lens = run.array(table + 1).tolist()
        self.kv_lens = run.tensor(table + 2)
        self.first_input = run.tensor(0)  # a row for each new token
        expect_shape("kv_lens", self.kv_lens.shape, [len(self._q_lens)])
        expect_shape("the tokens", self.first_input.shape[:1], [sum(self._q_lens)])

    def groups(self) -> Iterator[tuple[slice, slice, int]]:
        """Neighbouring sequences of one q_len, which can attend in one call: sequences, tokens and q_len."""
        sequence = token = 0
        for q_len, members in itertools.groupby(self._q_lens):
            count = len(list(members))
            yield slice(sequence, sequence + count), slice(token, token + count * q_len), q_len
            sequence += count
            token += count * q_len

    def _by_token(self, parts: list[Tensor]) -> Tensor:
        return joined([part.flatten() for part in parts] or [self._npu.range(0)])

    @cached_property
    def owners(self) -> Tensor:
        """The sequence of each new token."""
        numbers = self._npu.range(len(self._q_lens))
        return self._by_token([numbers[group, None].expand(-1, q_len) for group, _, q_len in self.groups()])

    @cached_property
    def positions(self) -> Tensor:
        return self._by_token(
            [self.kv_lens[group, None] + self._npu.range(-q_len, 0) for group, _, q_len in self.groups()]
        )

    def frequencies(self, given: Tensor | None) -> Tensor | None:
        return given if given is None or given.dim() == 1 else given[self.owners]


class _Resident(_Sequences):
    """The pools are on the device."""

    def __init__(self, npu: Npu, run: Run, table: int, pools: list[Pool]) -> None:
        super().__init__(npu, run, table)
        self._pools = pools
        self._table = run.tensor(table)
        self.heads = pools[0].tensor.shape[1]
        self.sizes = [pool.size for pool in pools]

    def append(self, new: Sequence[Tensor]) -> list[Pool | None]:
        """Writes [tokens, heads, size] to each pool. Returns the node's presents."""
        pages = self._table[self.owners, self.positions // PAGE].long()
        slots = self.positions % PAGE
        for pool, x in zip(self._pools, new, strict=True):
            # A NaN would outlive its sequence, and ruin the next sequence that gets the page.
            pool.tensor[pages, :, slots] = pad(x.half().nan_to_num(), (0, pool.tensor.shape[3] - pool.size))
        return list(self._pools)

    def on_device(self, dtype: torch.dtype | None = None) -> tuple[list[Pool], Tensor]:
        """The pools, and a block table for them."""
        return self._pools, self._table


class _InSession(_Sequences):
    """The pools are on the host, and each run sends the pages that it needs."""

    def __init__(self, npu: Npu, run: Run, table: int, pools: list[Array]) -> None:
        """The pools are [pages, heads, page, stored size]."""
        super().__init__(npu, run, table)
        expect_shape("the second pool", pools[1].shape[:3], pools[0].shape[:3])
        self._pools = pools
        pages, self.heads, page, _ = pools[0].shape
        self.sizes = [head_size(pool.dtype, pool.shape[3]) for pool in pools]
        rows = zip(run.array(table), run.array(table + 2), strict=True)
        self._places = [paged_places(row, length, pages, page) for row, length in rows]

    def append(self, new: Sequence[Tensor]) -> list[Pool | None]:
        for pool, x in zip(self._pools, new, strict=True):
            parts = np.split(stored(as_array(x), pool.dtype), np.cumsum(self._q_lens))
            for row, (part, (pages, slots)) in enumerate(zip(parts, self._places, strict=False)):
                first = len(pages) - len(part)
                if first < 0:
                    raise ValueError(
                        f"sequence {row} has {len(part)} new tokens, but a length of {len(pages)}"
                    )
                pool[pages[first:], :, slots[first:]] = part
        return [None, None]

    def on_device(self, dtype: torch.dtype | None = None) -> tuple[list[Pool], Tensor]:
        tensors = []
        for pool in self._pools:
            sequences = [read(pool[pages, :, slots]) for pages, slots in self._places]
            tensors.append(sent(self._npu, sequences, like=read(pool[:0, :, 0])))
        return pooled(self._npu, tensors, dtype)


def _require_chains(node: Node, run: Run) -> None:
    """These optional inputs are empty unless a step has a tree of tokens, or positions of its own."""
    for index, port in enumerate(OPS[node.op_type].inputs):
        if (
            port.name in ("positions", "parents", "ahead", "places")
            and node.has(index)
            and run.tensor(index).numel()
        ):
            raise ValueError(f"{port.name} is not empty, but the Ascend back end takes only chains of tokens")


def _sequences(npu: Npu, node: Node, run: Run, first_pool: int) -> _Resident | _InSession:
    """A pool's output has the index of its input. The block table follows the two pools."""
    _require_chains(node, run)
    inputs = (first_pool, first_pool + 1)
    if run.array(first_pool) is None:
        return _Resident(npu, run, first_pool + 2, list(map(run.tensor, inputs)))
    only_reads = node.op_type == "Mla"
    pools = [run.array(i) if only_reads else present_of(run, run.array(i), i) for i in inputs]
    if node.op_type != "PagedAttention":
        # Latent pools have their tokens before their heads.
        pools = [pool.swapaxes(1, 2) for pool in pools]
    return _InSession(npu, run, first_pool + 2, pools)


def _paged_attention(npu: Npu, node: Node, run: Run) -> None:
    batch = _sequences(npu, node, run, first_pool=1)
    frequencies = batch.frequencies(run.tensor(6))
    q, k, v = new_heads(
        npu, node, batch.first_input, batch.heads, batch.sizes[0], batch.positions, frequencies
    )
    presents = batch.append([k, v])
    pools, table = batch.on_device()
    scoring = Scoring(node["scale"], node["softcap"], run.tensor(7))
    results = []
    for sequences, tokens, q_len in batch.groups():
        shape = (sequences.stop - sequences.start, q_len)
        shown = shown_before(npu, batch.positions[tokens].unflatten(0, shape) + 1, table, node["window"])
        y = attend(npu, q[tokens].unflatten(0, shape), pools, table[sequences], shown, scoring)
        results.append(y.flatten(0, 1).float())
    run.give(joined(results or [q], 0).flatten(1), *presents)


def _latent_append(npu: Npu, node: Node, run: Run) -> None:
    batch = _sequences(npu, node, run, first_pool=2)
    heads = node["num_heads"]
    rope_size = batch.sizes[1]
    q = batch.first_input.unflatten(1, (heads, batch.first_input.shape[1] // heads))
    kv = run.tensor(1)
    expect_shape("kv", kv.shape, [len(q), sum(batch.sizes)])
    latent, k_rope = kv[:, None].split(batch.sizes, 2)
    ropes = torch.cat([q[..., -rope_size:], k_rope], 1)
    ropes = turned(npu, node, ropes, batch.positions, batch.frequencies(run.tensor(7)))
    presents = batch.append([latent, ropes[:, heads:]])
    run.give(q[..., :-rope_size].transpose(0, 1), ropes[:, :heads], *presents)


def _mla(npu: Npu, node: Node, run: Run) -> None:
    """Plain products suit one cache for all heads. The fused op takes only DeepSeek-V3's sizes."""
    batch = _sequences(npu, node, run, first_pool=2)
    q = torch.cat([batch.first_input, run.tensor(1)], 2)
    (latents, ropes), table = batch.on_device(torch.float32)
    results = []
    for sequences, tokens, q_len in batch.groups():
        ends = batch.kv_lens[sequences, None].expand(-1, q_len)
        if node["mask"] == "causal_top_left":
            ends = ends.minimum(npu.range(1, q_len + 1))
        elif node["mask"] != "none":
            ends = ends + npu.range(1 - q_len, 1)
        values = latents.gathered(table[sequences])
        keys = torch.cat([values, ropes.gathered(table[sequences])], 3)
        shown = shown_before(npu, ends, table)
        y = attend_plainly(q[tokens].unflatten(0, ends.shape), keys, values, shown, Scoring(node["scale"]))
        results.append(y.flatten(0, 1))
    run.give(joined(results or [batch.first_input], 0))


BUILDERS = {
    "ai.catlass.PagedAttention": plain_kernel(_paged_attention),
    "ai.catlass.LatentAppend": plain_kernel(_latent_append),
    "ai.catlass.Mla": plain_kernel(_mla),
}
