"""Keys and values on the device, in pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from catlass_ep._base.arrays import Array
from catlass_ep.ascend._limits import HEAD_UNIT
from catlass_ep.ascend._outbound.npu import Npu

# The least that torch_npu takes in a prefill.
PAGE = 128


def padded_size(size: int) -> int:
    return -(-size // HEAD_UNIT) * HEAD_UNIT


@dataclass
class Pool:
    tensor: Tensor  # [pages, heads, PAGE, a padded size]; unused slots are finite
    size: int

    def gathered(self, table: Tensor) -> Tensor:
        """[sequences, heads, slots, size], in fp32."""
        return self.tensor[table.long()].transpose(1, 2).flatten(2, 3)[..., : self.size].float()


def pooled(
    npu: Npu, tensors: Sequence[Tensor], dtype: torch.dtype | None = None
) -> tuple[list[Pool], Tensor]:
    """Pools of one width from [sequences, heads, slots, size], and their block table."""
    sequences, _, slots, _ = tensors[0].shape
    pages, width = max(-(-slots // PAGE), 1), padded_size(max(x.shape[3] for x in tensors))
    dtype = dtype or (torch.bfloat16 if tensors[0].dtype == torch.bfloat16 else torch.float16)
    pools = []
    for x in tensors:
        whole = pad(x.to(dtype), (0, width - x.shape[3], 0, pages * PAGE - slots)).unflatten(2, (pages, PAGE))
        pools.append(Pool(whole.transpose(1, 2).flatten(0, 1).contiguous(), x.shape[3]))
    return pools, npu.range(sequences * pages).int().reshape(sequences, pages)


def sent(npu: Npu, sequences: Sequence[Array], like: Array) -> Tensor:
    """Arrays of [tokens, heads, size] with the type and the heads of ``like``, as ``pooled`` takes them."""
    shape: Any = (len(sequences), like.shape[1], max(map(len, sequences), default=0), like.shape[2])
    padded = np.zeros(shape, like.dtype)
    for row, tokens in zip(padded, sequences, strict=True):
        row[:, : len(tokens)] = tokens.swapaxes(0, 1)
    return npu.put(padded)


def paged_places(table: Array, length: int, pages: int, page: int) -> tuple[Array, Array]:
    """The page and the slot of each of a sequence's tokens, in a pool on the host."""
    if not 0 <= length <= len(table) * page:
        raise ValueError(f"a sequence has {length} keys, but its block table holds {len(table) * page}")
    numbers = table[np.arange(length) // page]
    if length and not 0 <= numbers.min() <= numbers.max() < pages:
        raise ValueError(
            f"block_table runs from {numbers.min()} to {numbers.max()}, but there are {pages} pages"
        )
    return numbers, np.arange(length) % page
