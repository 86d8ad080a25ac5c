"""Facts about this machine."""

import json

from catlass_ep import _native
from catlass_ep._plugin import describe


def cpu_name() -> str:
    return str(describe()["cpu"])


def measure_limits(threads: int, isa: str = "auto") -> dict[str, float]:
    """The best rates of reading memory, of int8 multiply-adds and of fp32 ones."""
    limits: dict[str, float] = json.loads(_native.measure_limits(isa, threads))
    return limits
