"""Tensors in safetensors files."""

import json
import math
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError

_TYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"},
    **{"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8"},
}


class StoredTensor(NamedTuple):
    name: str
    path: Path
    offset: int
    dtype: str
    shape: list[int]

    def read(self) -> Array:
        # Not through safetensors: a file kept open there grows to the whole model in memory, opening it for
        # each tensor takes quadratic time, and it cannot hand fp8 to NumPy.
        element = np.dtype(getattr(ml_dtypes, self.dtype, self.dtype))
        values = np.fromfile(self.path, element, math.prod(self.shape), offset=self.offset)
        if values.size < math.prod(self.shape):
            raise InputError(f"{self.path} was cut short while it was being read, at '{self.name}'")
        return values.reshape(self.shape)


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
        dtype = header.get_dtype()
        stored[name] = StoredTensor(name, path, offset, _TYPES.get(dtype, dtype), header.get_shape())
    return stored
