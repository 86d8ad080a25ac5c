"""Facts about this machine."""

import json

from catlass_ep import _native
from catlass_ep._provider.plugin import describe


def cpu_name() -> str:
    return str(describe()["cpu"])


def default_threads(root: str = "") -> int:
    """One for each CPU that the process may use, or for each fast core. ``root`` holds /proc and /sys."""
    return int(json.loads(_native.resources(root))["threads"])


def memory_bytes(root: str = "") -> int:
    """Of the machine, or of this process's container if that has less."""
    return int(json.loads(_native.resources(root))["memory"])


def measure_limits(threads: int, isa: str = "auto") -> dict[str, float]:
    """The best rates of reading memory, of int8 multiply-adds and of fp32 ones."""
    limits: dict[str, float] = json.loads(_native.measure_limits(isa, threads))
    return limits
