"""The stored form of a weight matrix, which is MatMulNBits' own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from catlass_ep.custom_ops._definition import Array

ACTIVATION_GROUP = 32
# The elements of a weight's row that share one scale, unless a checkpoint has chosen otherwise.
BLOCK_SIZE = 32
E2M1_VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
E8M0_VALUES = np.append(np.exp2(np.arange(-127.0, 128)), np.nan)


def holds_integers(values: Any, scales: Any) -> bool:
    """Of NumPy types. Bytes with scales of bytes are pairs of e2m1."""
    return bool(values == np.uint8 and scales != np.uint8)


@dataclass(frozen=True)
class Weight:
    """The three inputs that stand for an [N, K] matrix. Without scales, ``values`` is the matrix itself."""

    values: Array
    scales: Array | None = None
    zero_points: Array | None = None

    @property
    def is_integer(self) -> bool:
        return self.scales is not None and holds_integers(self.values.dtype, self.scales.dtype)

    def tables(self) -> list[Array]:
        return [table for table in (self.values, self.scales, self.zero_points) if table is not None]

    def rows(self, chosen: Array | slice) -> "Weight":
        return Weight(*(table[chosen] for table in self.tables()))

    @classmethod
    def stacked(cls, weights: Sequence["Weight"]) -> "Weight":
        return cls(*map(np.concatenate, zip(*(weight.tables() for weight in weights), strict=True)))

    def steps(self, dtype: type = np.float64) -> Array:
        """The scales as numbers."""
        assert self.scales is not None
        return (E8M0_VALUES[self.scales] if self.scales.dtype == np.uint8 else self.scales).astype(dtype)

    def decode(self, k: int, block_size: int, dtype: type = np.float64) -> Array:
        if self.scales is None:
            return self.values.astype(dtype)
        rows, blocks, block_bytes = self.values.shape
        decoded = self._levels(8 * block_bytes // block_size, dtype) * self.steps(dtype)[..., None]
        return np.asarray(decoded.reshape(rows, blocks * block_size)[:, :k])

    def _levels(self, bits: int, dtype: type) -> Array:
        assert self.scales is not None
        if not self.is_integer:
            return (E2M1_VALUES[unpack(self.values, 4)] if bits == 4 else self.values).astype(dtype)
        zero: Array = np.array(1 << (bits - 1), dtype)
        if self.zero_points is not None and self.zero_points.dtype != np.uint8:
            zero = self.zero_points[..., None].astype(dtype)
        elif self.zero_points is not None:
            zero = unpack(self.zero_points, bits)[:, : self.scales.shape[1], None].astype(dtype)
        return np.asarray(unpack(self.values, bits) - zero)


def pack(codes: Array, bits: int) -> Array:
    """Packs unsigned codes along the last axis; an even index takes the low nibble."""
    codes = codes.astype(np.uint8)
    if bits == 8:
        return codes
    codes = pad_last(codes, 2)
    return np.asarray(codes[..., 0::2] | (codes[..., 1::2] << 4))


def unpack(packed: Array, bits: int) -> Array:
    if bits == 8:
        return packed
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def pad_last(array: Array, unit: int) -> Array:
    """Pads the last axis with zeros to a multiple of ``unit``."""
    missing = -array.shape[-1] % unit
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def split_blocks(array: Array, size: int) -> Array:
    """[..., K] to [..., blocks, size], padded with zeros."""
    padded = pad_last(array, size)
    return padded.reshape(*array.shape[:-1], padded.shape[-1] // size, size)


def round_activations(x: Array, group: int) -> Array:
    """What int8 compute makes of activations. The steps are in fp32, in the kernels' order."""
    groups = split_blocks(x.astype(np.float32), group)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        ratio = np.float32(127) / largest
        rounded = np.rint(groups * ratio).astype(np.float64) * (np.float32(1) / ratio)
    flat: Array = np.where(largest < 1e-36, 0, rounded).reshape(*x.shape[:-1], groups.shape[-2] * group)
    return flat[..., : x.shape[-1]]
