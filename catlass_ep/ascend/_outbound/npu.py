"""The device, and the one place that calls torch_npu."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.ascend._emulation import import_torch_npu, is_emulating
from catlass_ep.ascend._table import TABLE
from catlass_ep.torch._ops import tensor_of


@dataclass(frozen=True)
class Npu:
    name: str  # as `explain` shows it
    device: torch.device

    @classmethod
    def found(cls) -> Self:
        if is_emulating():
            return cls("emulated", torch.device("cpu"))
        npu: Any = None if (missing := import_torch_npu()) else getattr(torch, "npu")  # noqa: B009
        if missing or not npu.is_available():
            raise InputError(
                f"backend=ascend needs an NPU, but {missing or 'torch_npu finds no device'}. Install "
                "catlass-ep[ascend] and CANN where there is one, or call catlass_ep.ascend.emulate() first"
            )
        return cls("npu", torch.device("npu", npu.current_device()))

    def put(self, array: Array) -> Tensor:
        """Always a copy, since most arrays are views of onnxruntime's memory."""
        return tensor_of(np.array(array, order="C")).to(self.device)

    def __call__(self, op: str, **arguments: Any) -> Any:
        """Calls torch_npu with arguments that go by our names."""
        names = TABLE[op].outward
        return getattr(torch.ops.npu, op)(**{names[key]: value for key, value in arguments.items()})
