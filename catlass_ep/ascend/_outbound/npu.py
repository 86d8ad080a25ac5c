"""The device, and the one place that calls torch_npu."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.ascend._emulation import import_torch_npu, is_emulating
from catlass_ep.ascend._table import TABLE
from catlass_ep.torch._ops import tensor_of

Shared = TypeVar("Shared")
_shared: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Npu:
    name: str  # as `explain` shows it
    device: torch.device

    @classmethod
    def found(cls) -> Self:
        if is_emulating():
            # A real torch_npu that came first has kept the device.
            is_real = "__file__" in vars(sys.modules["torch_npu"])
            return cls("emulated", torch.device("cpu" if is_real else "npu:0"))
        npu: Any = None if (missing := import_torch_npu()) else torch.get_device_module("npu")
        if missing or not npu.is_available():
            raise InputError(
                f"backend=ascend needs an NPU, but {missing or 'torch_npu finds no device'}. Install "
                "catlass-ep[ascend] and CANN where there is one, or call catlass_ep.ascend.emulate() first"
            )
        return cls("npu", torch.device("npu", npu.current_device()))

    def as_current(self) -> contextlib.AbstractContextManager[Any]:
        """Each thread has a current device, and a model's steps do not run on the thread that opened it."""
        is_npu = self.device.type == "npu"
        return torch.get_device_module("npu").device(self.device) if is_npu else contextlib.nullcontext()

    def put(self, array: Array) -> Tensor:
        """Always a copy, since most arrays are views of onnxruntime's memory."""
        return tensor_of(np.array(array, order="C")).to(self.device)

    def range(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.device)

    def shared(self, make: Callable[[], Shared], arrays: Sequence[Array], *settings: Any) -> Shared:
        """What is made from equal arrays and settings is on the device once, while anything uses it."""
        digests = (
            xxhash.xxh3_128_digest(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data) for x in arrays
        )
        key = (self.device, *digests, *((x.dtype, x.shape) for x in arrays), *settings)
        if (found := _shared.get(key)) is None:
            found = _shared[key] = make()
        return found

    def constant(self, array: Array) -> Tensor:
        return self.shared(lambda: self.put(array), [array])

    def __call__(self, op: str, **arguments: Any) -> Any:
        """Calls torch_npu with arguments that go by our names."""
        names = TABLE[op].outward
        return getattr(torch.ops.npu, op)(**{names[key]: value for key, value in arguments.items()})
