"""A constant weight on the device, in about the bytes that it has in the file."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from catlass_ep._base.arrays import Array
from catlass_ep.ascend._outbound.matmuls import grouped_product, in_fp16_range, in_tiles, joined, tiles
from catlass_ep.ascend._outbound.node import expect_shape
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.planes import COLUMN_UNIT, Plane, bias_of
from catlass_ep.custom_ops._formats.format import pack, pad_last, unpack
from catlass_ep.custom_ops._formats.gguf import GgufType
from catlass_ep.custom_ops._formats.rotated import HADAMARD, ROTATION, Rotated
from catlass_ep.custom_ops._formats.weight import E8M0_VALUES, Weight

_BLOCK_UNIT = 32


class DeviceWeight(ABC):
    def __init__(self, npu: Npu, weight: Weight, k: int, experts: int) -> None:
        self._npu, self._k, self._experts = npu, k, experts
        self.columns = len(weight.values) // max(experts, 1)

    def times(self, x: Tensor, ends: Tensor | None = None, by_token: bool = False) -> Tensor:
        """fp32 rows times the weight. With experts, the rows are sorted by expert, and ``ends`` says how."""
        expect_shape("the matrix of activations", x.shape, [len(x), self._k])
        return (
            self._times(x, ends, by_token)
            if x.numel() and self.columns
            else x.new_zeros(len(x), self.columns)
        )

    @abstractmethod
    def _times(self, x: Tensor, ends: Tensor | None, by_token: bool) -> Tensor: ...

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """[ids, K], in fp32."""


def device_weight(npu: Npu, weight: Weight, k: int, block_size: int, experts: int = 0) -> DeviceWeight:
    """An embedding and its tied output layer get the same one."""
    if gguf := weight.gguf_type():
        weight = _as_integers(gguf, weight.values)
        block_size = gguf.sub_block
    is_native = False
    if weight.scales is not None and weight.values.size:
        own = weight.format(block_size)
        suits_blocks = weight.scales.shape[1] == 1 or block_size % _BLOCK_UNIT == 0
        is_native = own.is_rotated or (own.is_integer and suits_blocks)
    make = partial(_Integers if is_native else _Decoded, npu, weight, k, block_size, experts)
    return npu.shared(make, weight.tables(), k, block_size, experts)


def _as_integers(gguf: GgufType, blocks: Array) -> Weight:
    """The same weight as codes of 4 or 8 bits, with a scale and any zero point for each sub-block."""
    levels, scales, minimums = gguf.sub_blocks(blocks)
    bits = 4 if np.ptp(gguf.levels.values.astype(int)) < 16 else 8
    middle = 1 << bits - 1
    if minimums is None:
        return Weight(pack(levels + middle, bits), scales[..., 0])
    # Where a scale is 0, every weight equals the minimum, which then serves as the scale of level 1.
    is_flat = scales == 0
    zeros = np.divide(-minimums, scales, out=np.zeros_like(scales), where=~is_flat)
    # The device subtracts zero points in fp16, which is most exact near the middle code.
    raised = middle if bits == 8 else 0
    codes = np.where(is_flat, 1, levels) + raised
    return Weight(pack(codes, bits), np.where(is_flat, minimums, scales)[..., 0], zeros[..., 0] + raised)


@dataclass(frozen=True)
class _Codes:
    """A weight is ``(code - zero) * scale * its row's factor``."""

    codes: Array  # uint8 [N, K, padded to whole blocks]
    widths: list[int]  # of its planes, from the lowest bits up
    zeros: Array | float
    scales: Array  # [N, blocks]
    factors: Array | float


def _codes_of(weight: Weight, block_size: int, has_experts: bool) -> _Codes:
    own, steps = weight.format(block_size), weight.steps(np.float32)
    if isinstance(own, Rotated):
        codes, subs = own.codes(weight.values)
        subs = subs[:, :1] if own.bits == 8 else subs
        # With the narrow plane lowest, its product is small, and little cancels between the two.
        widths = [width for _, width in reversed(own.planes())]
        return _Codes(codes, widths, own.centre / own.step, subs.astype(np.int8), steps * own.step)
    given = weight.zeros(own.bits)
    zeros = float(1 << own.bits - 1) if given is None else given.astype(np.float32)
    # A grouped product has no scales by block for int8.
    widths = [4, 4] if own.bits == 8 and has_experts and steps.shape[1] > 1 else [own.bits]
    # A power of two that brings the scales to about 1, where fp16 is safe from both its ends.
    factor = float(np.exp2(np.frexp(np.abs(steps).max())[1]))
    codes = unpack(weight.values, own.bits).reshape(len(steps), -1)
    return _Codes(codes, widths, zeros, (steps / factor).astype(np.float16), factor)


class _Tile:
    """As much of a weight as one call may take."""

    def __init__(self, npu: Npu, whole: _Codes, experts: int, k: slice, n: slice) -> None:
        self._npu, self.k, self.n = npu, k, n
        size = whole.codes.shape[1] // whole.scales.shape[1]
        blocks = slice(k.start // size, -(-k.stop // size))
        self._block_size = size if blocks.stop - blocks.start > 1 else 0

        def cut(table: Array, along_k: slice) -> Array:
            """[N, x] becomes [experts?, x, N]."""
            by_expert = table.reshape(experts, -1, table.shape[1]) if experts else table
            return pad_last(by_expert[..., n, along_k].swapaxes(-1, -2), COLUMN_UNIT)

        codes, firsts = cut(whole.codes, k), np.cumsum([0, *whole.widths[:-1]]).tolist()
        fields = list(zip(firsts, whole.widths, strict=True))
        self._planes = [(Plane(npu, codes >> f & (1 << w) - 1, w), float(1 << f)) for f, w in fields]
        self._scales = npu.put(cut(whole.scales, blocks))
        # A lower plane is centred on 0. The top one's offset makes up for that, and has the zero point.
        self._offsets: list[Tensor | float] = [bias_of(w) - ((1 << w) - 1) / 2 for w in whole.widths[:-1]]
        top = bias_of(whole.widths[-1]) + (((1 << firsts[-1]) - 1) / 2 - whole.zeros) / (1 << firsts[-1])
        self._offsets.append(
            npu.put(cut(top.astype(np.float16), blocks)) if isinstance(top, np.ndarray) else top
        )
        # Keeps a weight within 1, so that fp16 holds a sum of them.
        self._shrink = 1 / 128 if whole.scales.dtype == np.int8 or whole.widths == [8] else 1 / 8

    def times(self, half: Tensor, ends: Tensor | None) -> Tensor:
        npu, scale = self._npu, self._scales.half() * self._shrink
        total: Tensor | None = None
        along_k = slice(None) if self._block_size else 0
        for (plane, worth), own in zip(self._planes, self._offsets, strict=True):
            offset = own if isinstance(own, Tensor) else torch.full_like(scale, own)
            tables = {"scale": scale[..., along_k, :], "offset": offset[..., along_k, :]}
            if ends is None:
                y = npu(
                    "npu_weight_quant_batchmatmul",
                    a=half,
                    b=plane.operand(),
                    block_size=self._block_size,
                    **tables,
                )
            else:
                y = grouped_product(npu, half, plane.operand(), ends, **tables)
            y = y.float() * (worth / self._shrink)
            total = y if total is None else total + y
        assert total is not None
        return total[:, : self.n.stop - self.n.start]

    def times_int8(self, codes: Tensor, steps: Tensor, ends: Tensor | None) -> Tensor:
        """The weight has 8 bits, a scale for each row, and no zero points."""
        b, scale = self._planes[0][0].operand(), self._scales[..., 0, :].float() * self._shrink
        tables = {"a_scale": steps, "b_scale": scale, "out_dtype": torch.float16}
        npu = self._npu
        y = (
            npu("npu_quant_matmul", a=codes, b=b, **tables)
            if ends is None
            else grouped_product(npu, codes, b, ends, **tables)
        )
        return y.float()[:, : self.n.stop - self.n.start] / self._shrink

    def columns(self, chosen: Tensor) -> Tensor:
        scales, parts = self._scales[:, None, chosen].float(), []
        for (plane, worth), own in zip(self._planes, self._offsets, strict=True):
            offset = own[:, None, chosen].float() if isinstance(own, Tensor) else own
            parts.append((plane.columns(chosen).unflatten(0, (len(scales), -1)) + offset) * worth)
        return (torch.stack(parts).sum(0) * scales).flatten(0, 1)


class _Integers(DeviceWeight):
    """The device multiplies by the codes as they are stored."""

    def __init__(self, npu: Npu, weight: Weight, k: int, block_size: int, experts: int) -> None:
        super().__init__(npu, weight, k, experts)
        whole, is_rotated = _codes_of(weight, block_size, experts > 0), weight.format(block_size).is_rotated
        self._depth, self._rotation = whole.codes.shape[1], npu.constant(HADAMARD) if is_rotated else None
        self._tiles = [
            [_Tile(npu, whole, experts, k, n) for k in tiles(self._depth)] for n in tiles(self.columns)
        ]
        factors = whole.factors
        self._factors = (
            npu.put(factors.reshape(-1, self.columns)) if isinstance(factors, np.ndarray) else factors
        )

    def _rotated(self, x: Tensor) -> Tensor:
        return x if self._rotation is None else (x.reshape(-1, ROTATION) @ self._rotation).reshape(x.shape)

    def _times(self, x: Tensor, ends: Tensor | None, by_token: bool) -> Tensor:
        half, largest = in_fp16_range(
            self._rotated(pad(x, (0, self._depth - self._k)) if self._depth > self._k else x)
        )
        if by_token and self._rotation is None:
            half, steps = self._npu("npu_dynamic_quant", x=half)
            product = partial(_Tile.times_int8, steps=steps, ends=ends)
        else:
            product = partial(_Tile.times, ends=ends)
        columns = []
        for stack in self._tiles:
            first, *rest = (product(tile, half[:, tile.k].contiguous()) for tile in stack)
            columns.append(sum(rest, first))
        factors = self._factors
        if ends is not None and isinstance(factors, Tensor):
            factors = factors[(self._npu.range(len(x))[:, None] >= ends).sum(1)]
        return joined(columns) * largest * factors

    def rows(self, ids: Tensor) -> Tensor:
        y = ids.new_zeros(self._depth, len(ids), dtype=torch.float32)
        for stack in self._tiles:
            n = stack[0].n
            own = ids.clamp(n.start, n.stop - 1)
            y = torch.where(own == ids, joined([tile.columns(own - n.start) for tile in stack], 0), y)
        y = y * (self._factors[:, ids] if isinstance(self._factors, Tensor) else self._factors)
        return self._rotated(y.t())[:, : self._k]


class _Decoded(DeviceWeight):
    """Floats, and formats that the device has no product for. Each use decodes them to fp32."""

    def __init__(self, npu: Npu, weight: Weight, k: int, block_size: int, experts: int) -> None:
        super().__init__(npu, weight, k, experts)
        self._scales = self._zeros = None
        if weight.scales is None or not weight.values.size:
            self._values = npu.put(
                weight.values if weight.scales is None else weight.decode(k, block_size, np.float32)
            )
            return
        own = weight.format(block_size)
        # What each of the 256 bytes stands for.
        codes = unpack(np.arange(256, dtype=np.uint8)[:, None], own.bits)
        self._levels = npu.constant(own.levels().astype(np.float32)[codes])
        self._values = npu.put(weight.values.view(np.uint8))
        self._scales = npu.put(weight.scales)
        self._powers = npu.constant(E8M0_VALUES.astype(np.float32)) if own.has_e8m0_scales else None
        if (zeros := weight.zeros(own.bits)) is not None:
            self._zeros, self._middle = npu.put(zeros), 1 << own.bits - 1

    def rows(self, ids: Tensor | slice) -> Tensor:
        if self._scales is None:
            return self._values[ids].float()
        levels, scales = self._levels[self._values[ids].int()].flatten(2), self._scales[ids]
        if self._zeros is not None:
            levels = levels + (self._middle - self._zeros[ids].float())[..., None]
        scales = scales.float() if self._powers is None else self._powers[scales.int()]
        return (levels * scales[..., None]).flatten(1)[:, : self._k]

    def _times(self, x: Tensor, ends: Tensor | None, by_token: bool) -> Tensor:
        matrix = self.rows(slice(None))
        if ends is None:
            return x @ matrix.t()
        by_expert = matrix.unflatten(0, (self._experts, -1)).mT
        return in_tiles(x, by_expert, lambda a, b, _: grouped_product(self._npu, a, b, ends))
