"""Facts about this machine."""

import json
import platform
from pathlib import Path

from catlass_ep import _native


def cpu_name() -> str:
    """With the family and model numbers, since a virtual machine often gives only a brand."""
    cpuinfo = Path("/proc/cpuinfo")
    first_cpu = cpuinfo.read_text().split("\n\n")[0] if cpuinfo.exists() else ""
    facts = {
        key.strip(): value.strip()
        for key, _, value in (line.partition(":") for line in first_cpu.splitlines())
    }
    if "cpu family" in facts:
        return f"{facts.get('model name')} (family {facts['cpu family']}, model {facts.get('model')})"
    return f"{platform.machine()} {facts.get('CPU implementer', '')} {facts.get('CPU part', '')}".strip()


def measure_limits(threads: int, isa: str = "auto") -> dict[str, float]:
    """The best rates of reading memory, of int8 multiply-adds and of fp32 ones."""
    limits: dict[str, float] = json.loads(_native.measure_limits(isa, threads))
    return limits
