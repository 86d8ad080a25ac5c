"""One run of a node that the provider hands to Python. Its arrays are views, valid only during the run."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array

# ONNX's number for the type or 0, the shape, and the bytes if they are at hand.
RawTensor = tuple[int, list[int], memoryview | None]


class NativeCall:
    def __init__(
        self,
        attributes: str,
        inputs: list[RawTensor],
        output_types: list[int],
        allocate: Callable[[int, Sequence[int]], memoryview],
    ) -> None:
        self._attributes, self._allocate = attributes, allocate
        self.inputs = [array_of(raw) for raw in inputs]
        self.output_types = output_types

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return dict(json.loads(self._attributes))

    def wants(self, index: int) -> bool:
        return index < len(self.output_types) and self.output_types[index] != 0

    def output(self, index: int, shape: Sequence[int]) -> Array:
        return np.frombuffer(self._allocate(index, list(shape)), _dtype(self.output_types[index])).reshape(
            shape
        )


def array_of(raw: RawTensor) -> Array | None:
    onnx_type, shape, data = raw
    if data is None:
        return None
    dtype = _dtype(onnx_type)
    if dtype.name not in ("int4", "uint4"):
        return np.frombuffer(data, dtype).reshape(shape)
    packed = np.frombuffer(data, np.uint8)
    codes = np.stack([packed & 15, packed >> 4], axis=-1).ravel()
    return codes[: int(np.prod(shape))].view(dtype).reshape(shape)


def _dtype(onnx_type: int) -> np.dtype[Any]:
    import onnx

    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx_type))
