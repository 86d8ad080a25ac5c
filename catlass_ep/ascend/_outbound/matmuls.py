"""Calls torch_npu's products within their limits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from catlass_ep.ascend._limits import LONGEST_AXIS
from catlass_ep.ascend._outbound.npu import Npu

_SPLITS_M, _ONE_RESULT = 0, 2
# A power of two, so that no tile cuts through a block of scales.
_TILE = (LONGEST_AXIS + 1) // 2


def tiles(size: int) -> list[slice]:
    """Of an axis of a weight."""
    step = max(size, 1) if size <= LONGEST_AXIS else _TILE
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def joined(parts: list[Tensor], axis: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def in_tiles(a: Tensor, b: Tensor, product: Callable[[Tensor, Tensor, slice], Tensor]) -> Tensor:
    """``product`` also gets the columns of its tile."""
    if not a.numel() or not b.numel():
        return a.new_zeros(len(a), b.shape[-1], dtype=torch.float32)
    columns = []
    for n in tiles(b.shape[-1]):
        first, *rest = (
            product(a[:, k].contiguous(), b[..., k, n].contiguous(), n) for k in tiles(a.shape[1])
        )
        columns.append(sum(rest, first))
    return joined(columns)


def exact_product(npu: Npu, a: Tensor, b: Tensor) -> Tensor:
    """Of int8 matrices. An NPU scales only into 16 bits, so it is asked for the sums."""
    unit = a.new_ones(1, dtype=torch.float32)
    return in_tiles(
        a, b, lambda a, b, _: npu("npu_quant_matmul", a=a, b=b, b_scale=unit, out_dtype=torch.int32)
    )


def grouped_product(npu: Npu, a: Tensor, b: Tensor, ends: Tensor, **more: Any) -> Tensor:
    """``ends`` has the row at which each group ends. Tensors among ``more`` become lists of one."""
    lists = {key: [x] if isinstance(x, Tensor) else x for key, x in more.items() if x is not None}
    groups = {"group_list": ends, "group_type": _SPLITS_M, "split_item": _ONE_RESULT}
    y: Tensor = npu("npu_grouped_matmul", a=[a], b=[b], **groups, **lists)[0]
    return y


def in_fp16_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of at most 1, and their factors. A decoder's largest activations are near the end of fp16."""
    largest = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return (x / largest).half(), largest
