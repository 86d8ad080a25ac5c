"""Calls torch_npu's attention and rotary embedding within their limits. No call waits for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from catlass_ep.ascend import _limits as limits
from catlass_ep.ascend._outbound.matmuls import joined
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.pools import PAGE, Pool

_HIGH_PRECISION, _MENDS_HIDDEN_ROWS = 0, 2
_MOST_SCORES = 1 << 26


@dataclass(frozen=True)
class Scoring:
    scale: float  # 0 is 1 / sqrt(D)
    softcap: float = 0.0
    sinks: Tensor | None = None


def shown_before(npu: Npu, ends: Tensor, table: Tensor, window: int = 0) -> Tensor:
    """Query i of [sequences, queries] sees the keys before its end, within a window."""
    keys, ends = npu.range(table.shape[1] * PAGE), ends[:, None, :, None]
    return (keys < ends) & (keys >= ends - window) if window > 0 else keys < ends


def attend(
    npu: Npu, q: Tensor, pools: Sequence[Pool], table: Tensor, shown: Tensor, scoring: Scoring
) -> Tensor:
    """On [B, queries, heads, D], with ``shown`` as [B, 1, queries, the table's slots]."""
    (keys, values), (_, queries, heads, size) = pools, q.shape
    pages, kv_heads, _, width = keys.tensor.shape
    if not q.numel():
        return q.new_zeros(*q.shape[:3], values.size)
    slots = table.shape[1] * PAGE
    if (
        scoring.softcap
        or scoring.sinks is not None
        or width > limits.WIDEST_HEAD
        or heads > min(limits.MOST_HEADS, limits.MOST_HEADS_FOR_KV * kv_heads)
        or slots > limits.MOST_DECODE_KEYS
    ):
        return attend_plainly(q, keys.gathered(table), values.gathered(table), shown, scoring)
    q, hidden = pad(q.to(keys.tensor.dtype), (0, width - size)).transpose(1, 2).contiguous(), ~shown
    # Lengths would be fixed in a captured graph. So each is the table's width, and the mask hides the rest.
    # One call's lengths must fit the pool.
    parts = zip(*(x.split(pages // table.shape[1]) for x in (q, hidden, table)), strict=True)
    results = [
        npu(
            "npu_fused_infer_attention_score",
            q=own_q,
            k=keys.tensor,
            v=values.tensor,
            hidden=own_hidden.contiguous(),
            block_table=own_table,
            page_size=PAGE,
            kv_lens=[slots] * len(own_q),
            num_heads=heads,
            kv_heads=kv_heads,
            layout="BNSD",
            scale=scoring.scale or size**-0.5,
            inner_precise=_HIGH_PRECISION if queries == 1 else _MENDS_HIDDEN_ROWS,
        )[0]
        for own_q, own_hidden, own_table in parts
    ]
    return joined(results, 0)[..., : values.size].masked_fill(hidden.all(3, keepdim=True), 0).transpose(1, 2)


def attend_plainly(q: Tensor, k: Tensor, v: Tensor, shown: Tensor, scoring: Scoring) -> Tensor:
    """By products and a softmax, for what the fused op does not take. k and v are [B, heads, slots, D]."""
    (batch, _, heads, size), (_, kv_heads, slots, _) = q.shape, k.shape
    step, results = max(_MOST_SCORES // max(batch * heads * slots, 1), 1), []
    for own, own_shown in zip(q.float().split(step, 1), shown.split(step, 2), strict=True):
        queries = own.shape[1]
        rows = own.transpose(1, 2).reshape(batch, kv_heads, heads // kv_heads * queries, size)
        scores = (rows @ k.mT).reshape(batch, heads, queries, slots) * (scoring.scale or size**-0.5)
        if scoring.softcap:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        scores = scores.masked_fill(~own_shown, -math.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks[:, None, None].expand(batch, heads, queries, 1)], 3)
        weights = scores.softmax(3)[..., :slots].masked_fill(~own_shown, 0).reshape(*rows.shape[:3], slots)
        results.append((weights @ v).reshape(batch, heads, queries, v.shape[3]).transpose(1, 2))
    return joined(results, 1)


def rotate(npu: Npu, x: Tensor, cos: Tensor, sin: Tensor, factor: float, interleaved: bool) -> Tensor:
    """Turns the first pairs of [tokens, heads, D] by tables of [tokens, pairs], which are within -1 and 1."""
    if not cos.numel():
        return x
    r1, r2 = (torch.stack([t, t], 2 if interleaved else 1).flatten(1)[None, :, None] for t in (cos, sin))
    width, mode = r1.shape[3], "interleave" if interleaved else "half"
    turned = npu("npu_rotary_mul", x=x[None, ..., :width].contiguous(), cos=r1, sin=r2, rotary_mode=mode)[0]
    turned = turned if factor == 1 else turned * factor
    return joined([turned, x[..., width:]][: 1 + (width < x.shape[2])])
