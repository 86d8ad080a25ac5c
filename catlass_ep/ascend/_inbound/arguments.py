"""Reads torch_npu's arguments: its type numbers, packed scales and packed weights."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from catlass_ep.ascend._schemas import TYPE_NUMBERS

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

# A type arrives as torch_npu's number for it, or as torch's own if a dtype was passed for an integer.
_TYPES = {number: getattr(torch, name) for name, number in TYPE_NUMBERS.items()}
_TYPES |= {torch.ops.prim.dtype(torch.empty(0, dtype=dtype)): dtype for dtype in _TYPES.values()}


class Unimplemented(Exception):
    """Its arguments are our name for the op's argument, what was found, and what is needed."""


def require(holds: Any, argument: str, found: str, needed: str) -> None:
    if not holds:
        raise Unimplemented(argument, found, needed)


def one_of(argument: str, value: Any, valid: Collection[Any]) -> Any:
    require(value in valid, argument, f"as {value!r}", f"choose from {', '.join(map(str, valid))}")
    return value


def absent(why: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        require(value is None, name, why, "leave it out")


def of_rank(argument: str, tensor: Tensor, *ranks: int) -> Tensor:
    needed = f"give it {' or '.join(map(str, ranks))} axes"
    require(tensor.dim() in ranks, argument, f"with shape {list(tensor.shape)}", needed)
    return tensor


def dtype_of(argument: str, given: Any, default: torch.dtype, valid: Collection[torch.dtype]) -> torch.dtype:
    dtype: torch.dtype = one_of(argument, default if given is None else _TYPES.get(given, given), valid)
    return dtype


def vector_of(numbers: Sequence[int]) -> Tensor:
    """Like torch.tensor, but traceable, even with symbolic numbers."""
    return torch.cat([torch.full((1,), number, dtype=torch.int64) for number in numbers])


def _field(words: Tensor, first: int, bits: int) -> Tensor:
    return torch.bitwise_right_shift(words, torch.full((), first)) & torch.full((), (1 << bits) - 1)


def scale_and_offset(scale: Tensor) -> tuple[Tensor, Tensor | None]:
    """An int64 holds an fp32's upper 19 bits, and in bits 37 to 45 the offset of an int8 result."""
    if scale.dtype != torch.int64:
        return scale.float(), None
    sign, exponent, mantissa = (_field(scale, *place) for place in ((31, 1), (23, 8), (13, 10)))
    digits = (1 - 2 * sign) * (mantissa + 1024 * exponent.clamp(max=1))
    value = digits.double() * torch.pow(2.0, exponent.clamp(min=1).double() - 137)
    return value.float(), (_field(scale, 37, 8) - 256 * _field(scale, 45, 1)).float()


def to_int8(y: Tensor, *offsets: Tensor | None) -> Tensor:
    for offset in offsets:
        y = y if offset is None else y + offset
    return y.round().clamp(-128, 127).to(torch.int8)


def bytes_of(words: Tensor) -> Tensor:
    """Splits each int32 into its four bytes by shifts, since ONNX cannot view one type as another."""
    parts = [_field(words.long(), first, 8) for first in (0, 8, 16, 24)]
    return torch.stack(parts, -1).flatten(-2).to(torch.uint8)


def is_eager(x: Tensor) -> bool:
    """False during an export, which traces with subclasses of Tensor."""
    return type(x) is Tensor


def require_values(holds: Tensor, argument: str, found: str, needed: str) -> None:
    """A trace has no values to check, so export also runs its example."""
    require(not is_eager(holds) or holds.all(), argument, found, needed)


def int4_values(words: Tensor) -> Tensor:
    if is_eager(words):
        pairs = words.contiguous().view(torch.uint8).short()
        spread = ((pairs | pairs << 4) & 0x0F0F ^ 0x0808).view(torch.int8)
        return spread.sub_(8)
    codes = torch.stack([_field(words.long(), first, 4) for first in range(0, 32, 4)], -1).flatten(-2)
    return ((codes + 8).remainder(16) - 8).to(torch.int8)


def widened(b: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    """The tables have a row for each weight, or for each of its equal blocks along K."""
    blocks = scale.shape[-2] if scale.dim() == b.dim() else 1
    require(b.shape[-2] % blocks == 0, "scale", f"with {blocks} blocks", "give a number that divides K")
    shape = (*b.shape[:-2], blocks, 1, b.shape[-1])
    levels: Tensor = b.float().unflatten(-2, (blocks, -1))
    levels = levels if offset is None else levels + offset.float().reshape(shape)
    return (levels * scale.float().reshape(shape)).flatten(-3, -2)
