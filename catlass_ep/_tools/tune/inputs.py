"""The user's inputs, on which an error is measured."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep._base.errors import InputError
from catlass_ep._tools.feeds import Feeds, checked_feeds, load_feeds


def read_inputs(session: ort.InferenceSession, given: Any) -> dict[str, Feeds]:
    """From arrays by name, an .npz file, a folder of such files, or a list of these. The keys are titles."""
    items = given if isinstance(given, list | tuple) else [given]
    found: dict[str, Mapping[str, Any]] = {}
    for index, item in enumerate(items):
        if isinstance(item, Mapping):
            found[f"feeds[{index}]" if items is given else "the given inputs"] = item
        elif isinstance(item, str | os.PathLike):
            found |= {str(path): load_feeds(path) for path in _files_at(Path(item))}
        else:
            raise InputError(f"feeds holds a {type(item).__name__}; give arrays by name, or .npz files")
    if not found:
        raise InputError("feeds is empty, but the error is measured on real inputs")
    return {title: checked_feeds(session, feeds, title) for title, feeds in found.items()}


def _files_at(path: Path) -> list[Path]:
    # macOS puts a hidden file of its own beside each one that it copies.
    files = sorted(path.glob("[!.]*.[nN][pP][zZ]")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"the folder {path} has no .npz file")
    return files


def fewer_runs(inputs: Sequence[Feeds], share: float) -> list[Feeds]:
    """About that share of the inputs, spread evenly, and at least one."""
    return list(inputs[:: math.ceil(1 / share)])


def fewer_rows(session: ort.InferenceSession, feeds: Feeds, share: float) -> Feeds:
    """About that share of a batch, if every input's first axis is called one."""
    first_axes = [value.shape[0] if value.shape else None for value in session.get_inputs()]
    if len(feeds) != len(first_axes) or not all("batch" in str(axis).lower() for axis in first_axes):
        return feeds
    return {name: array[:: math.ceil(1 / share)] for name, array in feeds.items()}
