"""Memory and locks, which Python has in no form that serves every operating system."""

import contextlib
import enum
import os
import time
from collections.abc import Iterator
from pathlib import Path

from catlass_ep import _native
from catlass_ep._base.errors import InputError

Mapping = _native.Mapping
_HELD_ELSEWHERE = -1


class PageSize(enum.IntEnum):
    DEFAULT = 0
    SMALL = 1
    HUGE = 2


@contextlib.contextmanager
def locked(path: Path, waits: bool) -> Iterator[None]:
    """Of a file or a folder. It stops only other such locks, and ends with the process."""
    try:
        while (lock := _native.try_lock(os.fsencode(path))) == _HELD_ELSEWHERE and waits:
            time.sleep(0.05)
    except ValueError as error:
        raise InputError(f"cannot lock {path}: {error}") from None
    if lock == _HELD_ELSEWHERE:
        raise InputError(f"another job is writing to {path}")
    try:
        yield
    finally:
        _native.unlock(lock)
