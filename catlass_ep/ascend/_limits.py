"""The limits that torch_npu 2.13 documents for the Atlas A2 series, which the emulated device enforces.

Each function takes one op's arguments by torch_npu's names.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from catlass_ep._base.errors import InputError

LONGEST_AXIS = 65535
MOST_GROUPS = 1024
HEAD_UNIT, WIDEST_HEAD, MOST_HEADS, MOST_HEADS_FOR_KV, MOST_DECODE_KEYS = 16, 512, 256, 64, 262144
WIDEST_ROTARY, MOST_ROTARY_HEADS = 894, 999

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
Arguments = SimpleNamespace


def _need(holds: Any, found: str, needed: str) -> None:
    if not holds:
        raise InputError(f"{found}, but an NPU needs {needed}")


def _form(name: str, x: Tensor, types: Sequence[torch.dtype], ranks: Sequence[int]) -> None:
    _need(x.dtype in types, f"{name} is {x.dtype}", " or ".join(map(str, types)))
    _need(x.dim() in ranks, f"{name} has shape {list(x.shape)}", f"{' or '.join(map(str, ranks))} axes")
    _need(x.numel(), f"{name} has shape {list(x.shape)}", "a tensor that is not empty")


def _within(what: str, value: int, least: int, most: int, unit: int = 1) -> None:
    needed = f"{least} to {most}" + f", in steps of {unit}" * (unit > 1)
    _need(least <= value <= most and value % unit == 0, f"{what} is {value}", needed)


def _like(name: str, x: Tensor | None, other_name: str, other: Tensor) -> None:
    if x is not None:
        _need(
            (x.shape, x.dtype) == (other.shape, other.dtype),
            f"{name} is {x.dtype} {list(x.shape)}",
            f"the {other.dtype} {list(other.shape)} of {other_name}",
        )


def _values(x: Tensor) -> Tensor:
    """Reading them for a check is no transfer."""
    return getattr(x, "host", x)


def _columns(weight: Tensor, k: int) -> int:
    """An int32 holds eight int4, along N if the weight's other axis is K."""
    return weight.shape[-1] * (8 if weight.dtype == torch.int32 and weight.shape[-2] == k else 1)


def _weight_quant(c: Arguments) -> None:
    _form("x", c.x, _HALVES, [2])
    _form("weight", c.weight, (torch.int8, torch.int32), [2])
    _within("K", k := c.x.shape[1], 1, LONGEST_AXIS)
    _within("N", _columns(c.weight, k), 1, LONGEST_AXIS)
    _form("antiquant_scale", c.antiquant_scale, [c.x.dtype], [1, 2])
    _like("antiquant_offset", c.antiquant_offset, "antiquant_scale", c.antiquant_scale)
    if c.antiquant_group_size:
        _within("antiquant_group_size", c.antiquant_group_size, 32, k - 1, 32)
    if c.bias is not None:
        _form("bias", c.bias, [torch.float32 if c.x.dtype == torch.bfloat16 else c.x.dtype], [1, 2])


def _int4pack(c: Arguments) -> None:
    _form("weight", c.weight, [torch.int32], [2])
    _need(c.weight.is_contiguous(), "weight is not contiguous", "one that is")
    for extreme in _values(c.weight).aminmax():
        _within("an element of weight", int(extreme), -8, 7)


def _quant_matmul(c: Arguments) -> None:
    for name, x in (("x1", c.x1), ("x2", c.x2)):
        _form(name, x, (torch.int8, torch.int32), range(2, 7))
        _within(
            f"the last axis of {name}", x.shape[-1] * (8 if x.dtype == torch.int32 else 1), 1, LONGEST_AXIS
        )
    _form("scale", c.scale, (torch.float32, torch.bfloat16, torch.int64), [1])
    if c.pertoken_scale is not None:
        _form("pertoken_scale", c.pertoken_scale, [torch.float32], [1])
    # A type arrives as torch's number for it, or as torch_npu's.
    _need(c.output_dtype not in (torch.float32, 6, 256), "output_dtype is float32", "8 or 16 bits, or int32")


def _grouped_matmul(c: Arguments) -> None:
    _within("the number of weights", len(c.weight), 1, 128)
    _need(c.group_type in (None, -1, 0), f"group_type is {c.group_type}", "-1 or 0")
    for x in c.x:
        _form("x", x, (*_FLOATS, torch.int8), range(2, 7) if not c.split_item else [2])
        _within("K", x.shape[-1], 1, LONGEST_AXIS)
    x = c.x[0]
    for index, weight in enumerate(c.weight):
        is_weight_only = x.dtype in _HALVES and not weight.is_floating_point()
        _form("weight", weight, (torch.int8, torch.int32) if is_weight_only else [x.dtype], [2, 3])
        _within("N", _columns(weight, c.x[min(index, len(c.x) - 1)].shape[-1]), 1, LONGEST_AXIS)
        if is_weight_only and c.antiquant_scale:
            scale = c.antiquant_scale[index]
            _form("antiquant_scale", scale, [x.dtype], [weight.dim() - 1, weight.dim()])
            is_legal = weight.dtype == torch.int32 or scale.dim() < weight.dim()
            _need(is_legal, "an int8 weight has scales by group", "one for each channel, or an int4 weight")
    if x.dtype == torch.int8:
        is_narrow = c.output_dtype not in (torch.float32, torch.int32, 3, 6, 256, 259)
        _need(is_narrow, "output_dtype has 32 bits", "int8, float16 or bfloat16 for an int8 x")
    _need(not c.act_type or c.per_token_scale, f"act_type is {c.act_type}", "0 without per_token_scale")
    if c.group_list is not None:
        groups = _values(torch.as_tensor(c.group_list))
        _form("group_list", groups, [torch.int64], [1])
        is_single_legal = isinstance(c.group_list, Tensor) and not c.group_list_type
        _within("the number of groups", len(groups), 1 if is_single_legal else 2, MOST_GROUPS)
        counts = groups if c.group_list_type else groups.diff(prepend=groups.new_zeros(1))
        rows = sum(len(x) for x in c.x)
        is_whole = counts.min() >= 0 and counts.sum() == rows
        _need(is_whole, f"group_list gives counts of {counts.tolist()}", f"ones that add up to {rows} rows")


def _transpose_batchmatmul(c: Arguments) -> None:
    _form("input", c.input, _FLOATS, [3])
    _form("weight", c.weight, [c.input.dtype], [3])
    for size in c.weight.shape[1:]:
        _within("K or N", size, 16, LONGEST_AXIS, 16)


def _dynamic_quant(c: Arguments) -> None:
    _form("input", c.input, _HALVES, range(2, 9))


def _rms_norm(x: Tensor, gamma: Tensor) -> None:
    _form("the input", x, _FLOATS, range(2, 9))
    _form("gamma", gamma, [x.dtype], range(1, x.dim() + 1))


def _add_rms_norm(c: Arguments) -> None:
    _rms_norm(c.x1, c.gamma)
    _like("x2", c.x2, "x1", c.x1)


def _rotary(c: Arguments) -> None:
    _form("input", c.input, _FLOATS, [4])
    _form("r1", c.r1, [c.input.dtype], [4])
    _like("r2", c.r2, "r1", c.r1)
    _within("D", c.input.shape[3], 2, WIDEST_ROTARY, 2)
    # Of the first three axes, the tables vary along the tokens' one.
    tokens = max(range(3), key=lambda axis: (c.r1.shape[axis], c.input.shape[axis]))
    batch, heads = (c.input.shape[axis] for axis in range(3) if axis != tokens)
    is_interleaved = c.rotary_mode == "interleave"
    _within(
        "B * N" if is_interleaved else "B or N",
        batch * heads if is_interleaved else max(batch, heads),
        1,
        MOST_ROTARY_HEADS,
    )
    is_shared = c.r1.shape[:3].numel() == c.r1.shape[tokens]
    _need(is_shared or not is_interleaved, f"r1 has shape {list(c.r1.shape)}", "one table for all of B and N")
    for name, table in (("r1", c.r1), ("r2", c.r2)):
        largest = float(_values(table).abs().max())
        _need(not largest > 1, f"{name} reaches {largest}", "values within -1 and 1")


def _attention(c: Arguments) -> None:
    _form("query", c.query, _HALVES, [3, 4])
    _form("key", c.key, [c.query.dtype], [3, 4])
    _like("value", c.value, "key", c.key)
    for name in ("query", "key", "value", "atten_mask"):
        x = getattr(c, name)
        _need(x is None or x.is_contiguous(), f"{name} is not contiguous", "one that is")
    heads, kv_heads, layout = c.num_heads, c.num_key_value_heads or c.num_heads, c.input_layout
    _within("num_heads", heads, kv_heads, min(MOST_HEADS, MOST_HEADS_FOR_KV * kv_heads), kv_heads)
    axis = 2 if layout.startswith("BNSD") else 0 if layout == "TND" else 1
    queries, size = c.query.shape[axis], c.query.shape[-1] // (heads if layout == "BSH" else 1)
    is_decode = queries == 1
    _within("D", size, 1, WIDEST_HEAD, 1 if is_decode else HEAD_UNIT)
    keys = c.key.shape[axis] if c.block_table is None else _paged_keys(c, is_decode)
    if is_decode:
        _within("the number of keys", keys, 1, MOST_DECODE_KEYS)
        _within("inner_precise", c.inner_precise, 0, 1)
    if c.atten_mask is not None:
        _form("atten_mask", c.atten_mask, (torch.bool, torch.int8, torch.uint8), [2, 3, 4])
        found = f"atten_mask has shape {list(c.atten_mask.shape)}"
        if c.sparse_mode in (2, 3, 4) and not is_decode:
            _need(c.atten_mask.shape[-2:] == (2048, 2048), found, "[2048, 2048] in this sparse_mode")
        else:
            _need(c.atten_mask.shape[-1] >= keys, found, f"room for {keys} keys")
    if c.query_rope is not None:
        found = f"{heads} heads of {size} and {c.query_rope.shape[-1]}"
        is_legal = heads in (32, 64, 128) and size == 512 and c.query_rope.shape[-1] in (64, 64 * heads)
        _need(is_legal, f"latent attention has {found}", "32, 64 or 128 heads of 512 and 64")
        _need(c.block_table is not None, "latent attention has no block_table", "one")
        if layout != "TND":
            _within("the number of queries in latent attention", queries, 1, 16)


def _paged_keys(c: Arguments, is_decode: bool) -> int:
    _form("block_table", c.block_table, [torch.int32], [2])
    _within("block_size", c.block_size, 16 if is_decode else 128, 512, 16 if is_decode else 128)
    _need(c.actual_seq_lengths_kv, "actual_seq_lengths_kv is missing", "it with a block_table")
    is_by_head = c.input_layout in ("BNSD", "BNSD_BSND", "TND")
    _need(c.key.dim() == 3 or is_by_head, f"a pool of 4 axes meets {c.input_layout}", "BNSD or TND")
    pages = sum(-(-length // c.block_size) for length in c.actual_seq_lengths_kv)
    _need(pages <= len(c.key), f"the pool has {len(c.key)} pages", f"the {pages} that the lengths add up to")
    return int(c.block_table.shape[1] * c.block_size)


_CHECKS: dict[str, Callable[[Arguments], None]] = {
    "npu_weight_quant_batchmatmul": _weight_quant,
    "npu_convert_weight_to_int4pack": _int4pack,
    "npu_quant_matmul": _quant_matmul,
    "npu_grouped_matmul": _grouped_matmul,
    "npu_transpose_batchmatmul": _transpose_batchmatmul,
    "npu_dynamic_quant": _dynamic_quant,
    "npu_rms_norm": lambda c: _rms_norm(c.input, c.gamma),
    "npu_add_rms_norm": _add_rms_norm,
    "npu_rotary_mul": _rotary,
    "npu_fused_infer_attention_score": _attention,
}


def check_call(overload: Any, positional: Sequence[Any], named: dict[str, Any]) -> None:
    schema = overload._schema
    if check := _CHECKS.get(name := schema.name.removeprefix("npu::")):
        defaults = {argument.name: argument.default_value for argument in schema.arguments}
        try:
            check(Arguments(**defaults | dict(zip(defaults, positional, strict=False)) | named))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
