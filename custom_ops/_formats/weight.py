"""The stored form of a weight matrix, which is MatMulNBits' own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.catalog import find_format
from catlass_ep.custom_ops._formats.format import Format, pad_last, unpack
from catlass_ep.custom_ops._formats.gguf import GgufType, find_gguf_type
from catlass_ep.custom_ops._formats.rotated import Rotated, rotate, rotate_in_steps

ACTIVATION_GROUP = 32
E8M0_VALUES = np.append(np.exp2(np.arange(-127.0, 128)), np.nan)


@dataclass(frozen=True)
class Weight:
    """The three inputs that stand for an [N, K] matrix.

    Without scales, ``values`` is the matrix itself, or its blocks as a GGUF file has them.
    """

    values: Array
    scales: Array | None = None
    zero_points: Array | None = None

    def format(self, block_size: int) -> Format:
        assert self.scales is not None
        return find_format(self.values.dtype, self.values.shape[2], block_size, self.scales.dtype)

    def gguf_type(self) -> GgufType | None:
        return find_gguf_type(self.values.dtype, self.values.shape) if self.scales is None else None

    def is_integer(self, block_size: int) -> bool:
        return self.scales is not None and self.format(block_size).is_integer

    def as_met(self, x: Array, block_size: int, compute: str) -> Array:
        """What becomes of the activations that meet this weight."""
        if gguf := self.gguf_type():
            rounds = compute == "int8_fp4" if gguf.is_e2m1 else compute != "fp32"
            return round_activations(x, ACTIVATION_GROUP) if rounds else x
        own = None if self.scales is None or compute == "fp32" else self.format(block_size)
        if own and own.is_rotated:
            rotated = rotate_in_steps(x.astype(np.float32))
            return rotate(round_activations(rotated, max(rotated.shape[-1], 1)))
        if own and (own.is_integer or (own.is_e2m1 and compute == "int8_fp4")):
            return round_activations(
                x, x.shape[-1] if compute == "int8_token" else min(block_size, ACTIVATION_GROUP)
            )
        return x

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

    def zeros(self, bits: int) -> Array | None:
        """The zero points as numbers, one for each scale."""
        if self.zero_points is None or self.zero_points.dtype != np.uint8:
            return self.zero_points
        assert self.scales is not None
        return unpack(self.zero_points, bits)[:, : self.scales.shape[1]]

    def decode(self, k: int, block_size: int, dtype: type = np.float64) -> Array:
        if gguf := self.gguf_type():
            return gguf.decode(self.values).astype(dtype)
        if self.scales is None:
            return self.values.astype(dtype)
        own, (rows, blocks, _) = self.format(block_size), self.values.shape
        if isinstance(own, Rotated):
            return np.asarray(rotate(own.integers(self.values))[:, :k] * self.steps(dtype))
        levels = unpack(self.values, own.bits)
        if not own.is_integer:
            levels = own.levels().astype(dtype)[levels]
        elif (zeros := self.zeros(own.bits)) is None:
            levels = levels - np.array(1 << own.bits - 1, dtype)
        else:
            levels = levels - zeros[..., None].astype(dtype)
        return np.asarray((levels * self.steps(dtype)[..., None]).reshape(rows, blocks * block_size)[:, :k])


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
