"""How far apart two results are, and how far they may be."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array, is_float
from catlass_ep._tools.compare.results import UNBOUNDED
from catlass_ep.custom_ops._formats.rotated import ROTATION, rotate

_BY_COMPUTE = {"int8": 0.08, "int8_fp4": 0.08, "int8_rotated": 0.08, "int8_token": 0.5}
# Against a referee that rounds alike. A last bit still flips a few codes, and more in a chain of products.
_BY_ROUNDING = {
    "int8_rotated": 5e-3,
    "int8_chained": 1e-2,
    "int8_attention": 1e-2,
    "bf16_chained": 2e-3,
}
# What the option `weights` may cost a node whose inputs have no outliers.
_BY_PRECISION = {"bf16": 0.03, "int8": 0.08, "int4": 0.5}
_FP32 = 1e-4
# By the narrowest type that a node reads or writes.
_BY_TYPE = {"float16": 4e-3, "bfloat16": 3e-2}
_CODES = 3e-2  # for an output of one byte, in which a last-bit difference can flip a code
# Integers of these types are pixels, sound or codes. Wider ones are indices or counts.
_SAMPLE_TYPES = ("int8", "uint8", "int16", "uint16")
_RUN = 16
_ELEMENTS_AT_ONCE = 1 << 16


def relative_error(found: Any, expected: Any, by_columns: bool = False) -> float:
    """That of the worst row, so that a massive row hides nothing. No row counts as shorter than the median.

    In a wide row, one wrong column hardly shows. With ``by_columns``, the columns of floats count as well,
    each against its own length, or against that of an average column if that is more.
    """
    if isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        return max(
            (relative_error(*pair, by_columns) for pair in zip(found, expected, strict=True)), default=0.0
        )
    if not isinstance(expected, np.ndarray) or expected.dtype.kind in "OUS":
        return 0.0 if isinstance(expected, dict) or np.array_equal(found, expected) else UNBOUNDED
    if np.shape(found) != expected.shape:
        return UNBOUNDED
    if found is expected or expected.size == 0:
        return 0.0
    y, e = (np.reshape(x, (-1, expected.shape[-1] if expected.ndim else 1)) for x in (found, expected))
    step = max(_ELEMENTS_AT_ONCE // e.shape[1], 1)
    blocks = [slice(first, first + step) for first in range(0, len(e), step)]
    lengths = np.sqrt(np.concatenate([np.vecdot(x := _finite_part(e[rows]), x) for rows in blocks]))
    weights = np.maximum(lengths, np.median(lengths[lengths > 0]) if lengths.any() else 1e-30) ** -2
    worst, column_errors, column_sizes = 0.0, np.zeros(e.shape[1]), np.zeros(e.shape[1])
    for rows in blocks:
        wanted, errors = _finite_part(e[rows]), y[rows].astype(np.float64)
        if not (finite := np.isfinite(e[rows]) & np.isfinite(y[rows])).all():
            if not np.array_equal(errors[~finite], e[rows][~finite].astype(np.float64), equal_nan=True):
                return UNBOUNDED
            errors[~finite] = 0
        errors -= wanted
        worst = max(worst, (np.vecdot(errors, errors) * weights[rows]).max())
        if by_columns:
            column_errors += np.einsum("r,rc,rc->c", weights[rows], errors, errors)
            column_sizes += np.einsum("r,rc,rc->c", weights[rows], wanted, wanted)
    if column_sizes.any() and is_float(expected) and expected.itemsize > 1:
        worst = max(worst, (column_errors / np.maximum(column_sizes, column_sizes.mean())).max())
    return min(float(np.sqrt(worst)), UNBOUNDED)


def _finite_part(x: Array) -> Array:
    wide = x.astype(np.float64)
    return wide if np.isfinite(x).all() else np.nan_to_num(wide, posinf=0, neginf=0)


def worst_error(found: Mapping[str, Any], expected: Mapping[str, Any], by_columns: bool = False) -> float:
    return max((relative_error(found[name], expected[name], by_columns) for name in found), default=0.0)


def overall_error(found: Any, expected: Any) -> float:
    """norm(found - expected) / norm(expected) over a whole output. Indices, flags and texts must be equal."""
    if isinstance(expected, dict):
        return overall_error(np.array(list(found.values())), np.array(list(expected.values())))
    if isinstance(expected, list):
        return (
            max(map(overall_error, found, expected), default=0.0)
            if len(found) == len(expected)
            else UNBOUNDED
        )
    is_number = isinstance(expected, np.ndarray) and (
        is_float(expected) or expected.dtype.name in _SAMPLE_TYPES
    )
    if not is_number or found.shape != expected.shape:
        return 0.0 if np.array_equal(found, expected) else UNBOUNDED
    return relative_error(found.reshape(-1), expected.reshape(-1))


def is_finite(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(is_finite, value))
    return not isinstance(value, np.ndarray) or not is_float(value) or bool(np.isfinite(value).all())


def is_empty(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 0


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
    if "bf16" in computes:
        return _BY_TYPE["bfloat16"]
    return _BY_TYPE["float16"] if computes & {"fp16", "fp8"} else 0.0


def tolerance_of_compute(compute: str) -> float:
    return _BY_COMPUTE.get(compute, 0.0)


def tolerance_of_rounding(compute: str) -> float:
    return _BY_ROUNDING.get(compute, 0.0)


def tolerance_of_precision(precision: str) -> float:
    return _BY_PRECISION[precision]


def signs_of(value: Any) -> Any:
    """Of an array of floats. Any other value stays as it is."""
    return np.asarray(np.sign(value)) if isinstance(value, np.ndarray) and is_float(value) else value


def nudged(value: Any) -> Any:
    """An fp32 array with each element moved to one of its two neighbours, and any other value as it is."""
    if not isinstance(value, np.ndarray) or value.dtype != np.float32:
        return value
    directions = np.random.default_rng(0).choice(np.array([-np.inf, np.inf], np.float32), value.shape)
    # Masks hold zeros, infinities and the lowest float, none of which is a rounded result.
    is_exact = (value == 0) | ~(np.abs(value) < np.finfo(np.float32).max)
    return np.asarray(np.nextafter(value, np.where(is_exact, value, directions)))


def exact_in_int8(x: Array) -> Array:
    """Like x in its signs and sizes, but lossless under any grouping: each run of 16 reaches the top code."""
    rows = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    padded = np.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _RUN)])
    runs = padded.reshape(*x.shape[:-1], -1, _RUN)
    largest = np.abs(runs).max(axis=-1, keepdims=True)
    codes = np.rint(runs * 127 / np.where(largest > 0, largest, 1)).reshape(padded.shape)[..., : x.shape[-1]]
    step = np.exp2(np.frexp(np.median(largest, axis=-2))[1].clip(-7, 14) - 7.0)
    return np.asarray((codes * step).astype(x.dtype))


def exact_when_rotated(x: Array) -> Array:
    """The signs of x, which rotate to small integers. A row's first lifts the largest to the top code."""
    signs = np.sign(np.nan_to_num(x.astype(np.float32)))
    signs[..., 0] = 0
    signs[..., 0] = 127 - 8 * rotate(signs[..., :ROTATION]).max(axis=-1)
    return np.asarray((signs / 16).astype(x.dtype))
