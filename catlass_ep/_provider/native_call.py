"""The nodes that the provider hands to Python kernels. Their arrays are views, valid only during a call."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from catlass_ep import _native
from catlass_ep._base.arrays import Array

# ONNX's number for the type, the shape, and the address of the data, which is 0 if there is none.
RawTensor = tuple[int, list[int], int]


@dataclass
class NativeNode:
    """A node before it runs. Types are ONNX's numbers, with 0 for an input that is left out."""

    domain: str
    op_type: str
    attributes: dict[str, Any]
    types: list[int]
    constants: list[Array | None]


@dataclass
class NativeCall:
    """One run of a node."""

    inputs: list[Array | None]
    output_types: list[int]
    _allocate: Callable[[int, list[int]], int]

    def wants(self, index: int) -> bool:
        return index < len(self.output_types) and self.output_types[index] != 0

    def output(self, index: int, shape: Sequence[int]) -> Array:
        address = self._allocate(index, list(shape))
        return _view(self.output_types[index], shape, address, read_only=False)


class BuiltKernel(NamedTuple):
    run: Callable[[NativeCall], None]
    compute: str  # how the kernel rounds, such as "fp16"; "+" joins several ways
    device: str = ""
    copied: Sequence[int] = ()  # the constant inputs that onnxruntime may now release


def native_builder(build: Callable[[NativeNode], BuiltKernel | None]) -> Callable[..., Any]:
    """Wraps ``build`` for the native module, which passes raw tensors and JSON."""

    def build_raw(
        domain: str, op_type: str, attributes: str, inputs: list[RawTensor], output_types: list[int]
    ) -> Any:
        types = [onnx_type for onnx_type, _, _ in inputs]
        kernel = build(NativeNode(domain, op_type, json.loads(attributes), types, _arrays(inputs)))
        if kernel is None:
            return None

        def run_raw(inputs: list[RawTensor], allocate: Callable[[int, list[int]], int]) -> None:
            kernel.run(NativeCall(_arrays(inputs), output_types, allocate))

        return run_raw, kernel.device, kernel.compute, sum(1 << index for index in kernel.copied)

    return build_raw


def _arrays(tensors: list[RawTensor]) -> list[Array | None]:
    return [_view(onnx_type, shape, address) if address else None for onnx_type, shape, address in tensors]


def _view(onnx_type: int, shape: Sequence[int], address: int, read_only: bool = True) -> Array:
    import onnx

    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx_type))
    count = math.prod(shape)
    if dtype.name not in ("int4", "uint4"):
        memory = _native.memory_at(address, count * dtype.itemsize, read_only)
        return np.frombuffer(memory, dtype).reshape(shape)
    packed = np.frombuffer(_native.memory_at(address, (count + 1) // 2, read_only), np.uint8)
    codes = np.stack([packed & 15, packed >> 4], axis=-1).ravel()
    return codes[:count].view(dtype).reshape(shape)
