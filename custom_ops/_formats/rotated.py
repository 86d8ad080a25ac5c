"""Rotated weights. csrc/formats/rotated.h describes their layout, and docs/formats.md their mathematics."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import Format, pad_last

ROTATION, SUB_BLOCK = 64, 32


def rotate_in_steps(x: Array) -> Array:
    """Pads the last axis, and rotates it. In fp32 this rounds exactly as the kernels do."""
    x = pad_last(x, ROTATION) * x.dtype.type(0.125)
    for distance in (1, 2, 4, 8, 16, 32):
        pairs = x.reshape(-1, 2, distance)
        x = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1).reshape(x.shape)
    return x


# It is symmetric, and its own inverse.
HADAMARD = rotate_in_steps(np.eye(ROTATION, dtype=np.float32))


def rotate(x: Array) -> Array:
    """The same, but faster."""
    padded = pad_last(x, ROTATION)
    return np.asarray(padded.reshape(-1, ROTATION) @ HADAMARD).reshape(padded.shape)


@dataclass(frozen=True)
class Rotated(Format):
    """A weight is ``levels[code] * sub_scales[the block's code] * the row's scale``, after the rotation."""

    is_rotated = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"rotated{self.bits}"

    @property
    def step(self) -> int:
        return 2 if self.bits <= 3 else 1

    @property
    def centre(self) -> int:
        return (1 << self.bits) - 1 if self.bits <= 3 else 1 << self.bits - 1

    def levels(self) -> Array:
        return np.arange(1 << self.bits, dtype=np.float32) * self.step - self.centre

    def sub_scales(self) -> Array:
        codes = np.arange(16)
        by_bits = {8: codes * 0 + 1, 6: codes % 8 - 3, 5: codes - 7}
        return by_bits.get(self.bits, (codes + 1) * (codes % 2 * 2 - 1)).astype(np.float32)

    def snap(self, x: Array) -> Array:
        x = np.rint(x, out=x) if self.step == 1 else np.floor(x * 0.5) * 2 + 1
        return x.clip(np.float32(-self.centre), np.float32(self.centre + self.step - 2), out=x)

    def stored_bytes(self, rows: int, k: int) -> tuple[int, int]:
        return rows * -(-k // ROTATION) * (8 * self.bits + 1), 4 * rows

    def planes(self) -> list[tuple[int, int]]:
        """The first bit and the width of each. A plane of 32 codes has as many words as it is wide."""
        low = 8 if self.bits == 8 else 4 if self.bits >= 4 else 2
        return [(0, low), (low, self.bits - low)][: 1 + (low < self.bits)]

    def store(self, levels: Array, sub_scales: Array) -> Array:
        """The tensor of codes, from levels [N, blocks, 32] and sub-scales [N, blocks]."""
        known, their_codes = np.unique(self.sub_scales(), return_index=True)
        sub_codes = their_codes[known.searchsorted(sub_scales)]
        codes, planes = ((levels + self.centre) / self.step).astype(np.uint8), []
        for first, width in self.planes():
            fields = (codes >> first & (1 << width) - 1).reshape(-1, width, 8 // width, 4)
            # The four bytes of a word move together.
            words = fields.view(np.uint32)[..., 0]
            planes.append(sum(words[..., f] << f * width for f in range(8 // width)))
        shape = (len(levels), levels.shape[1] // 2)
        stored = np.concatenate(planes, axis=-1).view(np.uint8).reshape(*shape, 8 * self.bits)
        subs = (sub_codes[:, 0::2] | sub_codes[:, 1::2] << 4).astype(np.uint8)
        return np.concatenate([stored, subs[..., None]], axis=-1)

    def codes(self, values: Array) -> tuple[Array, Array]:
        """uint8 codes [N, K] and sub-scales [N, blocks]. Rows are padded to whole groups of 64."""
        # With the blocks last, NumPy's inner loops are long.
        words = np.ascontiguousarray(values[..., :-1]).view(np.uint32).reshape(-1, self.bits).T.copy()
        codes = np.zeros((SUB_BLOCK // 4, words.shape[1]), np.uint32)
        for first, width in self.planes():
            fields = words[first : first + width, None] >> np.arange(0, 8, width, dtype=np.uint32)[:, None]
            codes |= (fields.reshape(codes.shape) & ((1 << width) - 1) * 0x01010101) << first
        rows, groups, _ = values.shape
        sub_codes = np.stack([values[..., -1] & 15, values[..., -1] >> 4], axis=-1).reshape(rows, 2 * groups)
        return codes.T.copy().view(np.uint8).reshape(rows, groups * ROTATION), self.sub_scales()[sub_codes]

    def integers(self, values: Array) -> Array:
        """Each level times its sub-scale, in fp32."""
        codes, subs = self.codes(values)
        levels = (codes * np.uint8(self.step) - np.uint8(self.centre)).view(np.int8)
        return np.asarray((levels.reshape(-1, SUB_BLOCK) * subs.reshape(-1, 1)).reshape(codes.shape))

    def emit_blocks(self, g: Builder, values: ir.Value, groups: int) -> tuple[ir.Value, ir.Value]:
        """In a function body: the levels plus 128 as uint8 [N, blocks, 32], and sub-scales [N, blocks]."""
        words = g("Reshape", g.slice(values, 2, [0], [8 * self.bits]), [0, 2 * groups, self.bits, 1, 4])
        raised: ir.Value | np.uint8 = np.uint8(128 - self.centre)
        for first, width in self.planes():
            plane = g.bit_fields(g.slice(words, 2, [first], [first + width]), width, [-1, 1])
            plane = g("Reshape", plane, [0, 2 * groups, SUB_BLOCK])
            raised = g("Add", g("Mul", plane, np.uint8(self.step << first)), raised)
        subs = g("Reshape", g.bit_fields(g.slice(values, 2, [-1]), 4, [-1]), [0, 2 * groups])
        assert isinstance(raised, ir.Value)
        return raised, g("Gather", self.sub_scales(), g.cast(subs, ir.DataType.INT32))


def emit_rotation(g: Builder, x: ir.Value, k: int) -> ir.Value:
    """Of a last axis of k elements, which it pads."""
    padded = g.pad_to(x, -1, ROTATION) if k % ROTATION else x
    groups = g("Reshape", padded, [-1, ROTATION])
    # As the Kronecker product of its own corner, the matrix adds little to each body.
    corner = HADAMARD[:8, :8]
    matrix = g("Reshape", g("Mul", 8 * corner[:, None, :, None], corner[:, None, :]), [ROTATION, ROTATION])
    return g("Reshape", g("MatMul", groups, matrix), g("Shape", padded), allowzero=1)
