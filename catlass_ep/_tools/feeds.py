"""Inputs for any model: read from a file, or generated."""

import difflib
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, as_array, dtype_of
from catlass_ep._base.errors import InputError

Feeds = dict[str, Array]

DEFAULT_SIZE = 128


def load_feeds(path: str | os.PathLike[str]) -> Feeds:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path} as an .npz file of arrays: {error}") from None


def checked_feeds(session: ort.InferenceSession, given: Mapping[str, Any], origin: str) -> Feeds:
    """Names the first input whose name, type or shape is wrong."""
    try:
        return _all_checked(session, given)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _all_checked(session: ort.InferenceSession, given: Mapping[str, Any]) -> Feeds:
    declared = {v.name: v for v in [*session.get_inputs(), *session.get_overridable_initializers()]}
    for name in given:
        if name not in declared:
            near = difflib.get_close_matches(str(name), declared, n=1)
            names = ", ".join(map(repr, list(declared)[:6])) + ", ..." * (len(declared) > 6)
            hint = f"did you mean '{near[0]}'?" if near else f"it has {names}"
            raise InputError(f"the model has no input '{name}'; {hint}")
    for value in session.get_inputs():
        if value.name not in given and not value.type.startswith("optional"):
            raise InputError(f"input '{value.name}' is missing; it needs {value.type} {value.shape}")
    return {name: _checked(declared[name], feed) for name, feed in given.items()}


def _checked(value: Any, feed: Any) -> Any:
    dtype = dtype_of(value.type)
    if dtype is None or dtype.hasobject:
        return feed
    array = as_array(feed)
    # An .npz file keeps bfloat16 and the like only as raw bytes.
    if array.dtype.name.startswith("void") and dtype.kind == "V" and array.itemsize == dtype.itemsize:
        array = array.view(dtype)
    if array.dtype != dtype:
        raise InputError(f"input '{value.name}' is {array.dtype}, but must be {dtype}")
    # onnxruntime reports an unknown rank as [].
    fits = not value.shape or (
        array.ndim == len(value.shape)
        and all(
            found == size
            for found, size in zip(array.shape, value.shape, strict=True)
            if isinstance(size, int)
        )
    )
    if not fits:
        raise InputError(f"input '{value.name}' has shape {list(array.shape)}, but needs {value.shape}")
    return array


def generate_feeds(
    session: ort.InferenceSession, sizes: Mapping[str, int], batch: int = 1, length: int = DEFAULT_SIZE
) -> Feeds:
    """Floats are normal, masks are ones, and other integers 0 or 1, which any table of two rows accepts.

    A dynamic size that ``sizes`` leaves out is ``batch`` on the first of several axes, and else ``length``.
    """
    known = {size for value in session.get_inputs() for size in value.shape if isinstance(size, str)}
    if unknown := set(sizes) - known:
        raise InputError(
            f"the model has no dynamic size '{min(unknown)}'; it has {', '.join(sorted(known)) or 'none'}"
        )
    random, feeds = np.random.default_rng(0), {}
    for value in session.get_inputs():
        shape = [
            size
            if isinstance(size, int)
            else sizes.get(size, _default_size(size, batch if axis == 0 < len(value.shape) - 1 else length))
            for axis, size in enumerate(value.shape)
        ]
        dtype = dtype_of(value.type)
        if dtype is not None and "float" in dtype.name:
            feeds[value.name] = np.asarray(random.standard_normal(shape)).astype(dtype)
        elif dtype is not None and dtype.kind in "biu":
            low, high = (0, 1) if value.name == "use_cache_branch" else (int("mask" in value.name), 2)
            feeds[value.name] = np.asarray(random.integers(low, high, shape)).astype(dtype)
        else:
            raise InputError(f"cannot generate input '{value.name}', a {value.type}; give --inputs")
    return feeds


def _default_size(name: str | None, usual: int) -> int:
    # With an empty past, a decoder's mask is as long as its tokens.
    if name and name.startswith("past") and "+" not in name:
        return 0
    return usual
