"""What every weight format has: how its codes stand for numbers, and how an exporter chooses them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array

# The elements of a weight's row that share one scale, unless a checkpoint has chosen otherwise.
BLOCK_SIZE = 32


@dataclass(frozen=True)
class Format(ABC):
    """A node's tensors tell its format, so two formats must differ in their bits or in a class variable."""

    name: ClassVar[str]
    code_type: ClassVar[str] = "uint8"  # of the tensor that holds the codes; int8 is free for a new format
    has_e8m0_scales: ClassVar[bool] = False  # bytes that stand for powers of two, and not floats
    is_integer: ClassVar[bool] = False  # if so, it may have zero points, and meet int8 activations
    is_e2m1: ClassVar[bool] = False  # if so, it meets int8 activations under the compute type int8_fp4
    is_rotated: ClassVar[bool] = False

    bits: int

    @abstractmethod
    def levels(self) -> Array:
        """The number that each code stands for, in fp32."""

    @abstractmethod
    def snap(self, x: Array) -> Array:
        """The nearest level to each element of x, which is already divided by its scale. x may change."""

    @abstractmethod
    def stored_bytes(self, rows: int, k: int) -> tuple[int, int]:
        """Of the codes and of the scales that an exporter writes."""


@dataclass(frozen=True)
class BlockFormat(Format):
    """A weight is ``levels[code] * scale``, in 2, 4 or 8 bits. The elements of a block share one scale."""

    per_channel: bool = False  # whether an exporter gives a whole row one scale

    def stored_bytes(self, rows: int, k: int) -> tuple[int, int]:
        blocks = rows * -(-k // BLOCK_SIZE)
        return blocks * BLOCK_SIZE * self.bits // 8, 2 * (rows if self.per_channel else blocks)

    @abstractmethod
    def scale(self, name: str, extremes: Array) -> Array:
        """An fp32 scale for each block, from its element of the largest size. ``name`` is for errors."""

    @abstractmethod
    def store(self, levels: Array, scales: Array) -> tuple[Array, Array]:
        """A node's two tensors, from levels [N, blocks, block size] and scales [N, blocks]."""

    def row_scale(self, name: str, largest: Array) -> Array:
        return self.scale(name, largest)

    def candidates(self, name: str, extremes: Array, count: int) -> Array:
        """Up to ``count`` scales for calibration to try, along a new first axis."""
        return self.scale(name, extremes)[None]


def narrow_scales(name: str, extremes: Array, divisor: Array | int) -> Array:
    """``extremes / divisor`` in fp16, which must be able to hold it."""
    with np.errstate(over="ignore", invalid="ignore"):
        scales: Array = (extremes / divisor).astype(np.float16)
    if not np.isfinite(scales).all():
        found = np.broadcast_to(extremes, scales.shape)[~np.isfinite(scales)][0]
        limit = np.abs(divisor).min() * 65504
        raise InputError(f"weight '{name}' holds {found}, but only values below {limit:.0f} can be quantized")
    return scales


def pack(codes: Array, bits: int) -> Array:
    """Packs unsigned codes along the last axis into uint8, filling each byte from its low bits up."""
    in_byte = 8 // bits
    codes = pad_last(codes.astype(np.uint8), in_byte)
    return np.asarray(sum(codes[..., i::in_byte] << i * bits for i in range(in_byte)))


def unpack(packed: Array, bits: int) -> Array:
    if bits == 8:
        return packed.view(np.uint8)
    fields = [packed.view(np.uint8) >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*packed.shape[:-1], len(fields) * packed.shape[-1])


def pad_last(array: Array, unit: int) -> Array:
    """Pads the last axis with zeros to a multiple of ``unit``."""
    missing = -array.shape[-1] % unit
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array
