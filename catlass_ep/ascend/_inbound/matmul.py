"""Products with one weight."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from catlass_ep import torch as ops
from catlass_ep.ascend._inbound.arguments import (
    FLOATS,
    absent,
    bytes_of,
    dtype_of,
    int4_values,
    is_eager,
    of_rank,
    one_of,
    require,
    scale_and_offset,
    to_int8,
    widened,
)

_BLOCK = 32


def integer_product(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    offset: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """An int32 bias joins the sum before the scales, and a float one after them."""
    if dtype == torch.int32:
        absent("for an int32 result", a_scale=a_scale)
        sums: Tensor = ops.quant_matmul(a, b, out_dtype=dtype, **settings)
        require(bias is None or bias.dim() == 1, "bias", "by group for an int32 result", "leave it out")
        if bias is not None:
            one_of("bias", bias.dtype, [torch.int32])
        return sums if bias is None else sums + bias
    require(b_scale is not None, "b_scale", f"as None for {dtype}", "give it, or ask for int32")
    assert b_scale is not None
    b_scale, packed_offset = scale_and_offset(b_scale)
    late_scale = None
    if bias is not None and bias.dtype == torch.int32:
        bias, a_scale, late_scale = bias * b_scale, None, a_scale
    is_final = late_scale is None and dtype != torch.int8
    y: Tensor = ops.quant_matmul(
        a,
        b,
        a_scale,
        b_scale,
        None if bias is None else bias.float(),
        a_mode="none" if a_scale is None else "token",
        b_mode="tensor" if b_scale.shape == (1,) else "channel",
        out_dtype=dtype if is_final else torch.float32,
        **settings,
    )
    y = y if late_scale is None else y * late_scale[:, None]
    return to_int8(y, offset, packed_offset) if dtype == torch.int8 else y.to(dtype)


def quant_matmul(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    out_dtype: Any,
) -> Tensor:
    dtype = dtype_of("out_dtype", out_dtype, torch.int8, (*FLOATS, torch.int8, torch.int32))
    one_of("a", a.dtype, (torch.int8, torch.int32))
    one_of("b", of_rank("b", b, 2).dtype, [a.dtype])
    of_rank("b_scale", b_scale, 1)
    if dtype != torch.int8:
        absent(f"for {dtype}", offset=offset)
    rows, settings = a.flatten(0, -2), dict[str, Any]()
    if a.dtype == torch.int32:
        # Packed along K, it is the transpose of a contiguous weight.
        along_k = b.shape[0] == a.shape[-1]
        rows, b = bytes_of(rows), bytes_of(b.t() if along_k else b)
        settings = {"a_type": "int4", "b_type": "int4", "trans_b": int(along_k)}
    if a_scale is not None and a.dim() > 2:
        a_scale = a_scale.expand(a.shape[:-1]).flatten()
    if bias is not None and bias.dim() > 1:
        require(bias.numel() == bias.shape[-1], "bias", "by batch", "give it one row")
        bias = bias.flatten()
    y = integer_product(rows, b, a_scale, b_scale, bias, dtype, offset, **settings)
    return y.reshape(*a.shape[:-1], y.shape[1])


def pack_int4(b: Tensor) -> Tensor:
    """Eight values to a word, from its low bits up. The last one's sign becomes the word's."""
    one_of("b", of_rank("b", b, 2).dtype, [torch.int32])
    require(b.shape[1] % 8 == 0, "b", f"with {b.shape[1]} columns", "give a multiple of 8")
    fields = b.unflatten(1, (-1, 8)).unbind(2)
    words: Tensor = sum(
        ((field & 15) * 16**place for place, field in enumerate(fields[:7])), fields[7] * 16**7
    )
    return words


def dequant_matmul(
    a: Tensor,
    b: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    block_size: int,
    bias: Tensor | None,
    out_scale: Tensor | None,
    out_offset: Tensor | None,
) -> Tensor:
    one_of("scale", scale.dtype, FLOATS)
    bits = 8 if one_of("b", of_rank("b", b, 2).dtype, (torch.int8, torch.int32)) == torch.int8 else 4
    if bits == 4:
        b = int4_values(b) if b.shape[0] == a.shape[-1] else int4_values(b.t()).t()
    if block_size:
        y = _by_blocks(a.float(), b, bits, scale.float(), offset, block_size)
    else:
        flat_offset = None if offset is None else offset.flatten()
        y = ops.dequant_matmul(a, b, scale.flatten(), flat_offset, out_dtype=torch.float32)
    y = y if bias is None else y + bias.float()
    if out_scale is None:
        absent("without quant_scale", out_offset=out_offset)
        return y.to(a.dtype)
    out_scale, packed_offset = scale_and_offset(out_scale)
    return to_int8(y * out_scale, out_offset, packed_offset)


def _by_blocks(a: Tensor, b: Tensor, bits: int, scale: Tensor, offset: Tensor | None, size: int) -> Tensor:
    require(size > 0 and size % _BLOCK == 0, "block_size", f"as {size}", f"give a multiple of {_BLOCK}")
    k, n = b.shape
    shape = (-(-k // size), n)
    for name, table in {"scale": scale, "offset": offset}.items():
        if table is not None:
            require(table.shape == shape, name, f"with shape {list(table.shape)}", f"give it {list(shape)}")
    if is_eager(b) and k % size == 0:
        # For a single use, this is quicker than packing the weight.
        product: Tensor = ops.matmul(a, widened(b, scale, offset))
        return product
    codes = pad(b.t().int(), (0, -k % _BLOCK)).unflatten(1, (-1, _BLOCK)) + (1 << bits - 1)
    codes = codes if bits == 8 else codes[..., 0::2] + 16 * codes[..., 1::2]
    scales = scale.t()[:, torch.arange(codes.shape[1]) // (size // _BLOCK)]
    y: Tensor = ops.quant_linear(a, codes.to(torch.uint8), scales, k=k, compute="fp32")
    if offset is None:
        return y
    # The offsets need not be whole, so they are no zero points.
    sums = pad(a, (0, -k % size)).unflatten(1, (shape[0], size)).sum(-1)
    shifted: Tensor = ops.matmul(sums, offset.float() * scale, c=y)
    return shifted


def transposed_matmul(
    a: Tensor,
    b: Tensor,
    out_scale: Tensor | None,
    perm_x1: list[int] | None,
    perm_x2: list[int] | None,
    perm_y: list[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    a = of_rank("a", a, 3).permute(one_of("perm_x1", list(perm_x1 or [0, 1, 2]), ([0, 1, 2], [1, 0, 2])))
    trans_b = one_of("perm_x2", list(perm_x2 or [0, 1, 2]), ([0, 1, 2], [0, 2, 1]))[1] == 2
    one_of("perm_y", list(perm_y or [1, 0, 2]), [[1, 0, 2]])
    dtype = a.dtype if out_scale is None else torch.float32
    y: Tensor = ops.matmul(a, of_rank("b", b, 3), trans_b=int(trans_b), out_dtype=dtype).transpose(0, 1)
    if out_scale is not None:
        out_scale, offset = scale_and_offset(out_scale)
        y = to_int8(y.flatten(1) * out_scale, offset)[:, None]
    factor = 1 if batch_split_factor is None else batch_split_factor
    require(factor >= 1, "batch_split_factor", f"as {factor}", "give 1 or more")
    if factor > 1:
        y = y.flatten(1).unflatten(1, (factor, -1)).transpose(0, 1)
    return y.contiguous()
