"""Python functions as kernels."""

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from catlass_ep import _native
from catlass_ep._errors import InputError, check_choice
from catlass_ep._plugin import describe

_RawInput = tuple[int, list[int], bytearray]
_RawOutput = tuple[int, list[int], bytes]


def register_kernel(op: str, name: str, function: Callable[..., Any]) -> None:
    """Makes ``function`` a kernel that the options ``kernel.op.*`` and ``kernel.node.*`` can select.

    It is called as ``function(*inputs, **attributes)``: NumPy copies of the node's inputs, with None
    for those left out, and every attribute, defaults included. It returns an array, or a tuple of them, which
    are cast to the node's output types. Registering a name again affects only later sessions.
    """
    built_in = {entry["type"]: [kernel["name"] for kernel in entry["kernels"]] for entry in describe()["ops"]}
    check_choice("op", op, built_in)
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise InputError(f"the kernel's name is {name!r}, but may hold only letters, digits and underscores")
    if name in (*built_in[op], "cpu_ep"):
        raise InputError(f"'{name}' is a built-in kernel of {op}; choose another name")
    if not callable(function):
        raise InputError(f"the kernel '{name}' is a {type(function).__name__}, but must be a function")

    def run(attributes: str, inputs: list[_RawInput], output_types: list[int]) -> list[_RawOutput]:
        result = function(*(_array(*raw) for raw in inputs), **json.loads(attributes))
        results = result if isinstance(result, tuple | list) else [result]
        outputs = []
        for index, onnx_type in enumerate(output_types):
            if not onnx_type:
                continue
            if index >= len(results) or not isinstance(results[index], np.ndarray | np.generic):
                raise TypeError(f"the kernel '{name}' returned no array for output {index}")
            array = results[index].astype(_dtype(onnx_type))
            outputs.append((index, list(array.shape), array.tobytes()))
        return outputs

    _native.register_kernel(op, name, run)


def _dtype(onnx_type: int) -> np.dtype[Any]:
    import onnx

    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(onnx_type))


def _array(onnx_type: int, shape: list[int], data: bytearray) -> npt.NDArray[Any] | None:
    if not onnx_type:
        return None
    dtype = _dtype(onnx_type)
    if dtype.name not in ("int4", "uint4"):
        return np.frombuffer(data, dtype).reshape(shape)
    packed = np.frombuffer(data, np.uint8)
    return (
        np.stack([packed & 15, packed >> 4], axis=-1)
        .ravel()[: int(np.prod(shape))]
        .view(dtype)
        .reshape(shape)
    )
