"""A constant weight on the device, in a form that torch_npu multiplies by."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from catlass_ep._base.arrays import Array
from catlass_ep.ascend._outbound.node import expect_shape
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.custom_ops._formats.format import unpack
from catlass_ep.custom_ops._formats.rotated import HADAMARD, ROTATION, Rotated
from catlass_ep.custom_ops._formats.weight import Weight

_BLOCK_UNIT = 32
_SPLITS_M, _UNGROUPED, _ONE_RESULT, _COUNTS = 0, -1, 2, 1


def grouped_product(npu: Npu, a: Tensor, b: Tensor, counts: Tensor | None, **more: Any) -> Tensor:
    """Tensors among ``more`` become lists of one. Rows past the counts' total are left undefined."""
    lists = {key: [x] if isinstance(x, Tensor) else x for key, x in more.items() if x is not None}
    groups = (
        {"group_type": _UNGROUPED}
        if counts is None
        else {
            "group_list": counts,
            "group_type": _SPLITS_M,
            "split_item": _ONE_RESULT,
            "group_list_type": _COUNTS,
        }
    )
    y: Tensor = npu("npu_grouped_matmul", a=[a], b=[b], **groups, **lists)[0]
    return y


def in_fp16_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of at most 1, and their factors. A decoder's largest activations are near the end of fp16."""
    largest = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return (x / largest).half(), largest


class DeviceWeight:
    """Integer codes become int8. Forms that torch_npu has no product for are decoded to fp32."""

    def __init__(
        self, npu: Npu, weight: Weight, k: int, block_size: int, by_token: bool = False, experts: int = 0
    ) -> None:
        self._npu, self._k, self._experts, self._by_token = npu, k, experts, by_token
        self.columns = len(weight.values) // max(experts, 1)
        self._scale = self._offset = None
        self._rotation = None
        if weight.scales is not None and isinstance(grid := weight.format(block_size), Rotated):
            # Once the activations are rotated too, this is a matrix of 8 bits with a scale for each row.
            codes = (grid.integers(weight.values) + 128).astype(np.uint8)
            k, block_size, self._rotation = codes.shape[1], ROTATION, npu.put(HADAMARD)
            weight = Weight(codes.reshape(*weight.values.shape[:2], ROTATION), weight.scales)
        if not self._is_quantizable(weight, block_size):
            self._by_token, self._values = False, self._put(weight.decode(k, block_size, np.float32))
            return
        assert weight.scales is not None
        bits = weight.format(block_size).bits
        middle, blocks = 1 << bits - 1, weight.scales.shape[1]
        codes = unpack(weight.values, bits).reshape(len(weight.values), -1)[:, :k]
        self._values = self._put((codes - np.uint8(middle)).view(np.int8))
        self._block_size = block_size if blocks > 1 else 0
        scales = weight.scales.astype(np.float32)
        # A power of two that brings the weights to about 1, where fp16 is safe from both its ends.
        self._factor = float(np.exp2(np.frexp(np.abs(scales).max() * middle)[1]))
        self._scale = self._put(
            (scales / self._factor).astype(np.float32 if by_token else np.float16), blocks
        )
        if (zeros := weight.zero_points) is not None:
            zeros = unpack(zeros, bits)[:, :blocks] if zeros.dtype == np.uint8 else zeros
            self._offset = self._put((middle - zeros.astype(np.float32)).astype(np.float16), blocks)

    def _is_quantizable(self, weight: Weight, block_size: int) -> bool:
        if not weight.is_integer(block_size) or weight.scales is None or not weight.values.size:
            return False
        is_ragged = self._experts > 0 and self._k % block_size != 0
        return weight.scales.shape[1] == 1 or (block_size % _BLOCK_UNIT == 0 and not is_ragged)

    def _put(self, table: Array, blocks: int = 0) -> Tensor:
        """[N, x] becomes [experts?, x, N], and a table of one block loses that axis."""
        shape = (self._experts, self.columns) if self._experts else (self.columns,)
        stored = table.reshape(*shape, table.shape[1]).swapaxes(-1, -2)
        return self._npu.put(stored[..., 0, :] if blocks == 1 else stored)

    def times(self, x: Tensor, counts: Tensor | None = None) -> Tensor:
        """fp32 rows times the weight. With experts, the rows are sorted by expert and ``counts`` says how."""
        npu = self._npu
        expect_shape("the matrix of activations", x.shape, [len(x), self._k])
        if not x.numel() or not self.columns:
            return x.new_zeros(len(x), self.columns)
        if self._rotation is not None:
            groups = torch.nn.functional.pad(x, (0, -self._k % ROTATION)).reshape(-1, ROTATION)
            x = (groups @ self._rotation).reshape(len(x), -1)
        if self._scale is None:
            return grouped_product(npu, x, self._values, counts)
        half, largest = in_fp16_range(x)
        if self._by_token:
            half, a_scale = npu("npu_dynamic_quant", x=half)
            tables = {"a_scale": a_scale, "b_scale": self._scale, "out_dtype": torch.float16}
        else:
            tables = {"scale": self._scale, "offset": self._offset}
        if counts is not None:
            y = grouped_product(npu, half, self._values, counts, **tables)
        elif self._by_token:
            y = npu("npu_quant_matmul", a=half, b=self._values, **tables)
        else:
            y = npu(
                "npu_weight_quant_batchmatmul", a=half, b=self._values, block_size=self._block_size, **tables
            )
        return y.float() * (largest * self._factor)
