"""Quantizers, norms, the rotary embedding and SwiGLU."""

from typing import Any

import torch
from torch import Tensor

from catlass_ep import torch as ops
from catlass_ep.ascend._inbound.arguments import absent, dtype_of, of_rank, one_of, require, require_values

_MX_ELEMENTS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2", torch.float4_e2m1fn_x2: "e2m1"}


def dynamic_quant(
    x: Tensor, smooth: Tensor | None, group_index: Tensor | None, dst_type: Any
) -> tuple[Tensor, Tensor]:
    dtype_of("dst_type", dst_type, torch.int8, [torch.int8])
    if smooth is None:
        absent("without smooth_scales", group_index=group_index)
    elif group_index is not None:
        rows = torch.arange(x.numel() // x.shape[-1])
        is_complete = (group_index.diff() >= 0).all() & (group_index[-1] == rows.shape[0])
        needed = "give the end of each group, of which the last is the number of rows"
        require_values(is_complete, "group_index", "with these values", needed)
        groups = (rows[:, None] >= group_index[:-1]).sum(1)
        x, smooth = x.float() * of_rank("smooth", smooth, 2).float()[groups].reshape(x.shape), None
    codes, scale = ops.dynamic_quant(x, None if smooth is None else smooth.float())
    return codes, scale.squeeze(-1)


def mx_quant(x: Tensor, axis: int, dst_type: int) -> tuple[Tensor, Tensor]:
    one_of("axis", axis, (-1, x.dim() - 1))
    element = _MX_ELEMENTS[dtype_of("dst_type", dst_type, torch.float4_e2m1fn_x2, _MX_ELEMENTS)]
    codes, scale, _ = ops.mx_quant(x, elem=element)
    return codes, scale


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    first = x.dim() - weight.dim()
    found = f"with shape {list(weight.shape)}"
    require(x.shape[first:] == weight.shape, "weight", found, f"give the last axes of {list(x.shape)}")
    added = None if residual is None else residual.float().flatten(first)
    y, total = ops.rms_norm(x.float().flatten(first), weight.float().flatten(), added, epsilon=epsilon)
    inverse = (total.square().mean(-1) + epsilon).rsqrt().reshape(*x.shape[:first], *[1] * weight.dim())
    return y.reshape(x.shape).to(x.dtype), inverse, total.reshape(x.shape).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, None, weight, epsilon)[:2]


def rotary(x: Tensor, cos: Tensor, sin: Tensor, rotary_mode: str, rotate: Tensor | None) -> Tensor:
    """Our ops turn by positions, and not by given tables, so this stays standard ONNX but for a matrix."""
    one_of("rotary_mode", rotary_mode, ("half", "interleave"))
    wide = x.float()
    if rotate is not None:
        turned: Tensor = ops.matmul(wide, rotate.float())
    elif rotary_mode == "half":
        first, second = wide.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-wide[..., 1::2], wide[..., 0::2]], -1).flatten(-2)
    return (wide * cos.float() + turned * sin.float()).to(x.dtype)


def swi_glu(x: Tensor, dim: int) -> Tensor:
    y: Tensor = ops.swi_glu(x.movedim(dim, -1), out_dtype=x.dtype)
    return y.movedim(-1, dim).contiguous()
