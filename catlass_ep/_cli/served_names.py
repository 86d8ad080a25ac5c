"""Reads the arguments of `serve` that have the form [NAME=]SOURCE."""

import os
from pathlib import Path
from typing import NamedTuple

from catlass_ep._base.errors import InputError


class Named(NamedTuple):
    name: str
    source: str


def named(text: str, placeholder: str) -> Named:
    """Without NAME=, a source on disk gives only its path's last part, which keeps the rest private."""
    if os.path.exists(text):
        return Named(Path(text).resolve().name, text)
    name, has_name, source = text.partition("=")
    if not has_name:
        return Named(text, text)
    if not (name and source):
        raise InputError(f"'{text}' must be written as {placeholder} or as NAME={placeholder}")
    # A shell leaves the ~ behind = as it is.
    return Named(name, os.path.expanduser(source))
