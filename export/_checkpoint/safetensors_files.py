"""Tensors in safetensors files."""

import json
import math
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.base import StoredTensor

_TYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"},
    **{"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8"},
}


def _read(path: Path, name: str, offset: int, dtype: str, shape: list[int]) -> Array:
    # Not through safetensors: a file kept open there grows to the whole model in memory, opening it for
    # each tensor takes quadratic time, and it cannot hand fp8 to NumPy.
    element = np.dtype(getattr(ml_dtypes, dtype, dtype))
    values = np.fromfile(path, element, math.prod(shape), offset=offset)
    if values.size < math.prod(shape):
        raise InputError(f"{path} was cut short while it was being read, at '{name}'")
    return values.reshape(shape)


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        checked = safe_open(path, framework="numpy")
        with path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            offsets = {name: file.tell() + entries[name]["data_offsets"][0] for name in checked.offset_keys()}
    except (SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or is no safetensors file: {error}") from None
    stored = {}
    for name, offset in offsets.items():
        header = checked.get_slice(name)
        dtype = _TYPES.get(header.get_dtype(), header.get_dtype())
        shape = header.get_shape()
        stored[name] = StoredTensor(dtype, shape, partial(_read, path, name, offset, dtype, shape))
    return stored
