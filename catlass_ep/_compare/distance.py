"""How far apart two results are, and how far they may be."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from catlass_ep._arrays import Array
from catlass_ep._compare.results import UNBOUNDED

_BY_COMPUTE = {"int8": 0.08, "int8_token": 0.5}
_FP32 = 1e-4
# By the narrowest type that a node reads or writes.
_BY_TYPE = {"float16": 4e-3, "bfloat16": 3e-2}
_CODES = 3e-2  # for an output of one byte, in which a last-bit difference can flip a code
_RUN = 16


def relative_error(found: Any, expected: Any) -> float:
    """Row by row, so that a massive row hides nothing. No row counts as shorter than the median one."""
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return max(map(relative_error, found, expected), default=0.0)
    if not isinstance(expected, np.ndarray) or expected.dtype.kind in "OUS":
        return 0.0 if isinstance(expected, dict) or np.array_equal(found, expected) else UNBOUNDED
    if np.shape(found) != expected.shape:
        return UNBOUNDED
    if found is expected or expected.size == 0:
        return 0.0
    y, e = (np.atleast_2d(x).astype(np.float64) for x in (found, expected))
    if not (finite := np.isfinite(e) & np.isfinite(y)).all():
        if not np.array_equal(y[~finite], e[~finite], equal_nan=True):
            return UNBOUNDED
        y[~finite] = e[~finite] = 0
    y -= e
    distances, lengths = np.sqrt(np.vecdot(y, y)), np.sqrt(np.vecdot(e, e))
    floor = np.median(lengths[lengths > 0]) if lengths.any() else 1e-30
    return min(float((distances / np.maximum(lengths, floor)).max()), UNBOUNDED)


def worst_error(found: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    return max((relative_error(found[name], expected[name]) for name in found), default=0.0)


def tolerance_of_types(inputs: Iterable[Any], outputs: Iterable[Any]) -> float:
    read, written = ([x.dtype for x in arrays if isinstance(x, np.ndarray)] for arrays in (inputs, outputs))
    if all(dtype.kind in "iu" and dtype.itemsize >= 4 for dtype in written):
        return 0.0
    narrow = [_BY_TYPE.get(dtype.name, _FP32) for dtype in read + written]
    return max(narrow + [_CODES for dtype in written if dtype.itemsize == 1], default=_FP32)


def tolerance_of_op(op_type: str, computes: set[str]) -> float:
    """AttentionPost rounds its own intermediate result to int8, where no choice of inputs keeps it exact."""
    if op_type == "AttentionPost" and "int8" in computes:
        return _CODES
    return _BY_TYPE["float16"] if "fp16" in computes else 0.0


def tolerance_of_compute(compute: str) -> float:
    return _BY_COMPUTE.get(compute, 0.0)


def exact_in_int8(x: Array) -> Array:
    """Like x in its signs and sizes, but lossless under any grouping: each run of 16 reaches the top code."""
    rows = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    padded = np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _RUN)])
    runs = padded.reshape(*x.shape[:-1], -1, _RUN)
    largest = np.abs(runs).max(axis=-1, keepdims=True)
    codes = np.rint(runs * 127 / np.where(largest > 0, largest, 1)).reshape(padded.shape)[..., : x.shape[-1]]
    step = np.exp2(np.frexp(np.median(largest, axis=-2))[1].clip(-7, 14) - 7.0)
    return np.asarray((codes * step).astype(x.dtype))
