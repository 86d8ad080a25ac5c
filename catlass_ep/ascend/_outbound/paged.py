"""Nodes on a pool of pages. In a resident step the pool is on the device, and in a session on the host."""

import itertools
from abc import ABC, abstractmethod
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
from catlass_ep.ascend._outbound.node import Kernel, Node, Run, expect_shape
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.pools import PAGE, Pool, paged_places, pooled, sent
from catlass_ep.custom_ops._attention.kv_cache import head_size, read, stored


class _Sequences(ABC):
    """A node's sequences and its two pools. Only the numbers of new tokens decide any shape."""

    heads: int
    sizes: list[int]

    def __init__(self, npu: Npu, run: Run, table: int) -> None:
        """``table`` is the block table's input. The two lengths follow it."""
        self._npu, self._q_lens, self.kv_lens = npu, run.array(table + 1).tolist(), run.tensor(table + 2)
        expect_shape("kv_lens", self.kv_lens.shape, [len(self._q_lens)])
        self.first_input = run.tensor(0)  # a row for each new token
        expect_shape("the tokens", self.first_input.shape[:1], [sum(self._q_lens)])

    def groups(self) -> Iterator[tuple[slice, slice, int]]:
        """Neighbours with equally many new tokens: their sequences, their tokens, and that number."""
        sequence = token = 0
        for new, members in itertools.groupby(self._q_lens):
            count = len(list(members))
            yield slice(sequence, sequence + count), slice(token, token + count * new), new
            sequence, token = sequence + count, token + count * new

    def _by_token(self, parts: list[Tensor]) -> Tensor:
        return joined([part.flatten() for part in parts] or [self._npu.range(0)])

    @cached_property
    def owners(self) -> Tensor:
        numbers = self._npu.range(len(self._q_lens))
        return self._by_token([numbers[own, None].expand(-1, new) for own, _, new in self.groups()])

    @cached_property
    def positions(self) -> Tensor:
        return self._by_token(
            [self.kv_lens[own, None] + self._npu.range(-new, 0) for own, _, new in self.groups()]
        )

    def frequencies(self, given: Tensor | None) -> Tensor | None:
        return given if given is None or given.dim() == 1 else given[self.owners]

    @abstractmethod
    def append(self, new: Sequence[Tensor]) -> list[Pool | None]:
        """Writes [tokens, heads, size] to each pool. Returns what the node gives as its presents."""

    @abstractmethod
    def on_device(self, dtype: torch.dtype | None = None) -> tuple[list[Pool], Tensor]:
        """The pools, and a block table for them."""


class _Resident(_Sequences):
    def __init__(self, npu: Npu, run: Run, table: int, pools: list[Pool]) -> None:
        super().__init__(npu, run, table)
        self._pools, self._table = pools, run.tensor(table)
        self.heads, self.sizes = pools[0].tensor.shape[1], [pool.size for pool in pools]

    def append(self, new: Sequence[Tensor]) -> list[Pool | None]:
        pages, slots = self._table[self.owners, self.positions // PAGE].long(), self.positions % PAGE
        for pool, x in zip(self._pools, new, strict=True):
            # A NaN would outlive its sequence, and spoil the page's next one.
            pool.tensor[pages, :, slots] = pad(x.half().nan_to_num(), (0, pool.tensor.shape[3] - pool.size))
        return list(self._pools)

    def on_device(self, dtype: torch.dtype | None = None) -> tuple[list[Pool], Tensor]:
        return self._pools, self._table


class _InSession(_Sequences):
    """Each run sends the pages that it needs."""

    def __init__(self, npu: Npu, run: Run, table: int, pools: list[Array]) -> None:
        """The pools are [pages, heads, page, stored size]."""
        super().__init__(npu, run, table)
        expect_shape("the second pool", pools[1].shape[:3], pools[0].shape[:3])
        self._pools, (pages, self.heads, page, _) = pools, pools[0].shape
        self.sizes = [head_size(pool.dtype, pool.shape[3]) for pool in pools]
        rows = zip(run.array(table), run.array(table + 2), strict=True)
        self._places = [paged_places(row, length, pages, page) for row, length in rows]

    def append(self, new: Sequence[Tensor]) -> list[Pool | None]:
        for pool, x in zip(self._pools, new, strict=True):
            parts = np.split(stored(as_array(x), pool.dtype), np.cumsum(self._q_lens))
            for row, (part, (pages, slots)) in enumerate(zip(parts, self._places, strict=False)):
                if (first := len(pages) - len(part)) < 0:
                    raise ValueError(
                        f"sequence {row} has {len(part)} new tokens, but a length of {len(pages)}"
                    )
                pool[pages[first:], :, slots[first:]] = part
        return [None, None]

    def on_device(self, dtype: torch.dtype | None = None) -> tuple[list[Pool], Tensor]:
        tensors = [
            sent(
                self._npu,
                [read(pool[pages, :, slots]) for pages, slots in self._places],
                read(pool[:0, :, 0]),
            )
            for pool in self._pools
        ]
        return pooled(self._npu, tensors, dtype)


def _sequences(npu: Npu, run: Run, first_pool: int, is_written: bool, is_token_major: bool) -> _Sequences:
    """A written pool's output has its input's number. The block table follows the pools."""
    inputs = (first_pool, first_pool + 1)
    if run.array(first_pool) is None:
        return _Resident(npu, run, first_pool + 2, list(map(run.tensor, inputs)))
    pools = [present_of(run, run.array(i), i) if is_written else run.array(i) for i in inputs]
    return _InSession(npu, run, first_pool + 2, [x.swapaxes(1, 2) if is_token_major else x for x in pools])


def _paged_attention(npu: Npu, node: Node) -> Kernel:
    def kernel(run: Run) -> None:
        sequences = _sequences(npu, run, 1, True, False)
        size, positions = sequences.sizes[0], sequences.positions
        frequencies = sequences.frequencies(run.tensor(6))
        q, k, v = new_heads(npu, node, sequences.first_input, sequences.heads, size, positions, frequencies)
        presents, (pools, table) = sequences.append([k, v]), sequences.on_device()
        scoring, results = Scoring(node["scale"], node["softcap"], run.tensor(7)), []
        for own, tokens, new in sequences.groups():
            by_sequence = (own.stop - own.start, new)
            shown = shown_before(npu, positions[tokens].unflatten(0, by_sequence) + 1, table, node["window"])
            y = attend(npu, q[tokens].unflatten(0, by_sequence), pools, table[own], shown, scoring)
            results.append(y.flatten(0, 1).float())
        run.give(joined(results or [q], 0).flatten(1), *presents)

    return kernel


def _latent_append(npu: Npu, node: Node) -> Kernel:
    def kernel(run: Run) -> None:
        sequences = _sequences(npu, run, 2, True, True)
        q, kv = sequences.first_input, run.tensor(1)
        heads, rope = node["num_heads"], sequences.sizes[1]
        expect_shape("kv", kv.shape, [len(q), sum(sequences.sizes)])
        q, (latent, k_rope) = (
            q.unflatten(1, (heads, q.shape[1] // heads)),
            kv[:, None].split(sequences.sizes, 2),
        )
        both = torch.cat([q[..., -rope:], k_rope], 1)
        both = turned(npu, node, both, sequences.positions, sequences.frequencies(run.tensor(7)))
        run.give(
            q[..., :-rope].transpose(0, 1), both[:, :heads], *sequences.append([latent, both[:, heads:]])
        )

    return kernel


def _mla(npu: Npu, node: Node) -> Kernel:
    """The fused op takes only DeepSeek-V3's sizes. But with one cache for all heads, plain products suit."""

    def kernel(run: Run) -> None:
        sequences = _sequences(npu, run, 2, False, True)
        q = torch.cat([sequences.first_input, run.tensor(1)], 2)
        (latents, ropes), table = sequences.on_device(torch.float32)
        results = []
        for own, tokens, new in sequences.groups():
            lengths, i = sequences.kv_lens[own, None], npu.range(1, new + 1)
            ends = {"none": lengths + 0 * i, "causal_top_left": lengths.minimum(i)}.get(
                node["mask"], lengths - new + i
            )
            values = latents.gathered(table[own])
            keys = torch.cat([values, ropes.gathered(table[own])], 3)
            own_q, shown = q[tokens].unflatten(0, ends.shape), shown_before(npu, ends, table)
            results.append(attend_plainly(own_q, keys, values, shown, Scoring(node["scale"])).flatten(0, 1))
        run.give(joined(results or [sequences.first_input], 0))

    return kernel


BUILDERS = {
    "ai.catlass.PagedAttention": _paged_attention,
    "ai.catlass.LatentAppend": _latent_append,
    "ai.catlass.Mla": _mla,
}
