"""Calls torch_npu's attention and rotary embedding within their limits."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from catlass_ep._base.arrays import Array
from catlass_ep.ascend._outbound.npu import Npu

_HEAD_UNIT = 16
_HIGH_PRECISION, _MENDS_HIDDEN_ROWS = 0, 2


def attend(npu: Npu, q: Tensor, k: Tensor, v: Tensor, shown: Array, scale: float) -> Tensor:
    """On [B, heads, S, D]. ``shown`` broadcasts to [B, 1, S, T]. A scale of 0 is 1 / sqrt(D)."""
    (batch, heads, queries, size), value_size = q.shape, v.shape[3]
    shown = np.broadcast_to(shown, (batch, 1, queries, k.shape[2]))
    if not shown.any():
        return q.new_zeros(batch, heads, queries, value_size)
    width = -(-max(size, value_size) // _HEAD_UNIT) * _HEAD_UNIT
    dtype = torch.bfloat16 if q.dtype == torch.bfloat16 else torch.float16
    q, k, v = (pad(x.to(dtype), (0, width - x.shape[3])).contiguous() for x in (q, k, v))
    y, _ = npu(
        "npu_fused_infer_attention_score",
        q=q,
        k=k,
        v=v,
        hidden=None if shown.all() else npu.put(~shown),
        num_heads=heads,
        kv_heads=k.shape[1],
        layout="BNSD",
        scale=scale or size**-0.5,
        inner_precise=_HIGH_PRECISION if queries == 1 else _MENDS_HIDDEN_ROWS,
    )
    return torch.where(npu.put(np.asarray(shown.any(axis=3, keepdims=True))), y[..., :value_size], 0)


def attend_to_ends(
    npu: Npu, q: Tensor, k: Array, v: Array, ends: Array, scale: float, window: int = 0
) -> Tensor:
    """On one sequence, as [tokens, heads, D]. Query i sees the keys before ends[i], within a window."""
    keys = np.arange(len(k))
    shown = (keys < ends[:, None]) & ((window <= 0) | (keys >= ends[:, None] - window))
    q, *cache = (x.transpose(0, 1)[None] for x in (q, npu.put(k), npu.put(v)))
    return attend(npu, q, cache[0], cache[1], shown, scale)[0].transpose(0, 1)


def rotate(npu: Npu, x: Tensor, cos: Array, sin: Array, interleaved: bool) -> Tensor:
    """Turns the first pairs of [tokens, heads, D] by tables of [tokens, pairs]."""
    if not cos.size:
        return x
    tables = (np.repeat(t, 2, axis=1) if interleaved else np.tile(t, 2) for t in (cos, sin))
    r1, r2 = (npu.put(table[None, :, None].astype(np.float32)) for table in tables)
    width, mode = r1.shape[3], "interleave" if interleaved else "half"
    turned = npu("npu_rotary_mul", x=x[None, ..., :width].contiguous(), cos=r1, sin=r2, rotary_mode=mode)
    return torch.cat([turned[0], x[..., width:]], -1)
