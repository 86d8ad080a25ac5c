"""What a decoder's attention nodes do to their new tokens before they attend."""

from typing import Any

import torch
from torch import Tensor

from catlass_ep._base.arrays import Array
from catlass_ep.ascend._outbound.fused_attention import rotate
from catlass_ep.ascend._outbound.node import Node, Run, expect_shape
from catlass_ep.ascend._outbound.npu import Npu


def turned(npu: Npu, node: Node, x: Tensor, positions: Tensor, frequencies: Tensor | None) -> Tensor:
    """Of [tokens, heads, D]. The frequencies are the same for all tokens, or each token's own."""
    if frequencies is None:
        return x
    angles = positions[:, None].float() * frequencies
    return rotate(npu, x, angles.cos(), angles.sin(), node["rotary_scale"], node["rotary_interleaved"] == 1)


def split_heads(node: Node, qkv: Tensor, kv_heads: int, size: int) -> Any:
    """The heads of the queries and the keys together, and those of the values."""
    heads = node["num_heads"] + kv_heads
    expect_shape("qkv", qkv.shape, [len(qkv), (heads + kv_heads) * size])
    return qkv.float().unflatten(1, (heads + kv_heads, size)).split([heads, kv_heads], 1)


def new_heads(
    npu: Npu, node: Node, qkv: Tensor, kv_heads: int, size: int, positions: Tensor, frequencies: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    qk, v = split_heads(node, qkv, kv_heads, size)
    q, k = turned(npu, node, qk, positions, frequencies).split([node["num_heads"], kv_heads], 1)
    if node["scale_growth"]:
        periods = (positions // node["growth_period"]).float()
        q = q * (1 + node["scale_growth"] * torch.log1p(periods))[:, None, None]
    return q, k, v


def present_of(run: Run, past: Array, output: int, slots: int = 0) -> Array:
    """A cache in a session's memory, with room for at least so many slots."""
    pages, heads, room, last = past.shape
    present = run.output(output, [pages, heads, max(room, slots), last])
    if present.ctypes.data != past.ctypes.data:
        present[:, :, :room], present[:, :, room:] = past, 0
    return present
