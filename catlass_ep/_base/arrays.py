"""NumPy arrays of every ONNX type, to and from onnxruntime, torch and files."""

import ctypes
import os
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from catlass_ep._base.files import naming_full_disk

Array = npt.NDArray[Any]

# Types that onnxruntime cannot convert because NumPy lacks them, with ml_dtypes' names and ONNX's numbers.
_EXTRA_TYPES = {
    "tensor(bfloat16)": ("bfloat16", 16),
    "tensor(float8e4m3fn)": ("float8_e4m3fn", 17),
    "tensor(float8e5m2)": ("float8_e5m2", 19),
}
_EXTRA_NUMBERS = dict(_EXTRA_TYPES.values())
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


def _extra_dtype(name: str) -> np.dtype[Any]:
    # Importing ml_dtypes takes longer than opening a small model, and most models never need it.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def extra_number(dtype: np.dtype[Any]) -> int | None:
    """ONNX's number for bfloat16 or fp8, and None for a type that NumPy has itself."""
    return _EXTRA_NUMBERS.get(dtype.type.__name__)


def dtype_of(ort_type: str) -> np.dtype[Any] | None:
    """The dtype for an onnxruntime type such as "tensor(float)", or None if NumPy has none."""
    if ort_type in _EXTRA_TYPES:
        return _extra_dtype(_EXTRA_TYPES[ort_type][0])
    name = ort_type.removeprefix("tensor(").removesuffix(")")
    name = _NUMPY_NAMES.get(name, name)
    dtype: np.dtype[Any] = np.dtype(np.sctypeDict.get(name, np.void))
    return None if dtype.kind == "V" else dtype


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name


def ort_value(array: Array) -> ort.OrtValue:
    """Wraps an array for onnxruntime, without a copy if the array is contiguous."""
    array = np.asarray(array, order="C")
    number = extra_number(array.dtype)
    if number is None:
        return ort.OrtValue.ortvalue_from_numpy(array)
    codes = array.view(f"u{array.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(codes, number)


def run_session(session: ort.InferenceSession, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Like ``session.run``, but also handles bfloat16 and fp8, and returns every output by name."""
    outputs = session.get_outputs()
    if any(output.type in _EXTRA_TYPES for output in outputs):
        values = session.run_with_ort_values(None, {name: ort_value(x) for name, x in feeds.items()})
        results = [_array_of(value) for value in values]
    else:
        extra = {name: ort_value(x) for name, x in feeds.items() if _has_extra_type(x)}
        results = session.run(None, {**feeds, **extra})
    return {output.name: result for output, result in zip(outputs, results, strict=True)}


def _has_extra_type(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and extra_number(value.dtype) is not None


def _array_of(value: ort.OrtValue) -> Array:
    if value.data_type() not in _EXTRA_TYPES:
        return np.array(value.numpy())
    array = np.empty(value.shape(), dtype_of(value.data_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def as_array(value: Any) -> Array:
    """Converts to NumPy. An array, or a torch tensor on the CPU, is not copied."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu()
    name = str(value.dtype).removeprefix("torch.")
    if name != "bfloat16" and not name.startswith("float8"):
        return np.asarray(tensor.numpy())
    codes = tensor.view(torch.int16 if name == "bfloat16" else torch.uint8)
    return np.asarray(codes.numpy().view(_extra_dtype(name)))


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an .npz file. ``np.savez`` would mistake an array named "file" for its own argument."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with naming_full_disk(path), zipfile.ZipFile(partial, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, array.astype(np.float32) if extra_number(array.dtype) else array)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def joined(arrays: Sequence[Array]) -> Array:
    """np.concatenate, but without a copy where the arrays are consecutive rows of one."""
    first = arrays[0]
    address = first.ctypes.data
    for array in arrays:
        is_piece = array.base is not None and array.base is first.base and array.flags.c_contiguous
        if not is_piece or array.ctypes.data != address:
            return np.concatenate(arrays)
        address += array.nbytes
    shape = (sum(map(len, arrays)), *first.shape[1:])
    size = address - first.ctypes.data
    whole = np.lib.stride_tricks.as_strided(first.view(np.uint8), (size,), (1,), writeable=False)
    return whole.view(first.dtype).reshape(shape)


def bfloat16() -> np.dtype[Any]:
    # Imported late, since running a model without an adapter does not need that package.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
