"""Times our nodes inside whole runs of a model, where caches are as cold as in real use."""

import time
from dataclasses import dataclass

import numpy as np
import onnxruntime as ort

from catlass_ep._provider.session import node_records
from catlass_ep._tools.workload import Phases


@dataclass(frozen=True)
class PhaseProfile:
    """Medians for one run. The lists follow the session's node records."""

    seconds: float
    node_seconds: list[float]
    operations: list[int]
    bytes_read: list[int]


def profile(session: ort.InferenceSession, phases: Phases, repeats: int) -> dict[str, PhaseProfile]:
    """Runs the phases ``repeats`` times, after once more to warm up."""

    def totals() -> np.ndarray:
        counters = [(node.nanoseconds, node.operations, node.bytes_read) for node in node_records(session)]
        return np.array(counters, np.float64).reshape(-1, 3)

    walls: dict[str, list[float]] = {name: [] for name in phases}
    changes: dict[str, list[np.ndarray]] = {name: [] for name in phases}
    before = totals()
    for _ in range(repeats + 1):
        for name, run in phases.items():
            start = time.perf_counter()
            run()
            walls[name].append(time.perf_counter() - start)
            after = totals()
            changes[name].append(after - before)
            before = after
    profiles = {}
    for name in phases:
        nanoseconds, operations, bytes_read = np.median(changes[name][1:], axis=0).T
        profiles[name] = PhaseProfile(
            float(np.median(walls[name][1:])),
            (nanoseconds / 1e9).tolist(),
            operations.astype(int).tolist(),
            bytes_read.astype(int).tolist(),
        )
    return profiles
