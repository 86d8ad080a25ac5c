"""Facts about this machine."""

import contextlib
import json
import os
from pathlib import Path

from catlass_ep import _native
from catlass_ep._plugin import describe

_MOST_THREADS = 1024


def cpu_name() -> str:
    return str(describe()["cpu"])


def usable_cpus() -> int:
    """Asked anew each time, since a worker may pin itself after its parent has used the library."""
    return min(len(os.sched_getaffinity(0)), _MOST_THREADS)


def measure_limits(threads: int, isa: str = "auto") -> dict[str, float]:
    """The best rates of reading memory, of int8 multiply-adds and of fp32 ones."""
    limits: dict[str, float] = json.loads(_native.measure_limits(isa, threads))
    return limits


def memory_bytes() -> int:
    """Of the machine, or of this process's container if that has less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
