"""Facts about this machine."""

import json
import os

from catlass_ep import _native
from catlass_ep._provider.plugin import describe

_MOST_THREADS = 1024


def cpu_name() -> str:
    return str(describe()["cpu"])


def usable_cpus(root: str = "") -> int:
    """Those that the process may run on, within its container's quota. ``root`` holds /proc and /sys."""
    return min(int(json.loads(_native.resources(root))["cpus"]), _MOST_THREADS)


def memory_bytes(root: str = "") -> int:
    """Of the machine, or of this process's container if that has less."""
    allowed = int(json.loads(_native.resources(root))["memory_limit"])
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), allowed)


def measure_limits(threads: int, isa: str = "auto") -> dict[str, float]:
    """The best rates of reading memory, of int8 multiply-adds and of fp32 ones."""
    limits: dict[str, float] = json.loads(_native.measure_limits(isa, threads))
    return limits
