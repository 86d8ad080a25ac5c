"""Norms, all as torch_npu's RMS norm in fp32."""

import torch
from torch import Tensor

from catlass_ep.ascend._outbound.node import Node, Run, expect_shape, plain_kernel
from catlass_ep.ascend._outbound.npu import Npu


def _normalized(
    npu: Npu, node: Node, x: Tensor, weight: Tensor, residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the inverse root mean square, and the sum."""
    shape, kept = x.shape, x.shape[: x.dim() - weight.dim()]
    expect_shape("the weight", weight.shape, shape[len(kept) :])
    rows = x.float().reshape(kept.numel(), weight.numel())
    arguments = {"x": rows, "weight": weight.float().flatten(), "epsilon": node["epsilon"]}
    if not rows.numel():
        y, inverse = rows, rows.new_zeros(len(rows))
    elif residual is None:
        y, inverse = npu("npu_rms_norm", **arguments)
    else:
        added = residual.float().expand(shape).reshape(rows.shape)
        y, inverse, rows = npu("npu_add_rms_norm", residual=added, **arguments)
    return y.reshape(shape), inverse.reshape(*kept, *[1] * weight.dim()), rows.reshape(shape)


def _rms_norm(npu: Npu, node: Node, run: Run) -> None:
    y, _, total = _normalized(npu, node, run.tensor(0), run.tensor(1), run.tensor(2))
    run.give(y, total)


def _head_norm(npu: Npu, node: Node, run: Run) -> None:
    x, weight = run.tensor(0), run.tensor(1)
    before, heads, after = x.tensor_split([node["start"], node["start"] + weight.numel()], -1)
    y, _, _ = _normalized(npu, node, heads.unflatten(-1, weight.shape), weight.new_ones(weight.shape[1]))
    run.give(torch.cat([before, (y * weight).flatten(-2), after], -1))


def _stock_norm(npu: Npu, node: Node, run: Run, centered: bool, skips: bool) -> None:
    x, mean = run.tensor(0).float(), None
    weight = run.tensor(1 + skips)
    for index in (1, 3 + centered) if skips else ():
        x = x if not node.has(index) else x + run.tensor(index)
    if centered:
        mean = x.mean(tuple(range(-weight.dim(), 0)), keepdim=True)
    y, inverse, _ = _normalized(npu, node, x if mean is None else x - mean, weight)
    bias = run.tensor(2 + skips) if centered else None
    y = y if bias is None else y + bias
    if skips:
        run.give(y, torch.zeros_like(inverse) if mean is None else mean, inverse, x)
    else:
        run.give(*((y, mean, inverse) if centered else (y, inverse)))


BUILDERS = {
    "ai.catlass.RmsNorm": plain_kernel(_rms_norm),
    "ai.catlass.HeadNorm": plain_kernel(_head_norm),
    "RMSNormalization": plain_kernel(_stock_norm, centered=False, skips=False),
    "SimplifiedLayerNormalization": plain_kernel(_stock_norm, centered=False, skips=False),
    "LayerNormalization": plain_kernel(_stock_norm, centered=True, skips=False),
    "com.microsoft.SkipSimplifiedLayerNormalization": plain_kernel(_stock_norm, centered=False, skips=True),
    "com.microsoft.SkipLayerNormalization": plain_kernel(_stock_norm, centered=True, skips=True),
}
