"""Times rivals in turns, so that the machine's drifts reach them all."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

import catlass_ep
from catlass_ep._provider.session import node_records, quiet_session_options

# An idle onnxruntime pool spins for about 50 ms, which would take a core from the other session.
PAUSE_SECONDS = 0.08
TURN_SECONDS = 0.08


@dataclass(frozen=True)
class Timing:
    stock_seconds: float
    our_seconds: float
    ratio: float  # the median over pairs of turns, which cancels the machine's slow drifts


def time_in_turns(runs: Sequence[Callable[[], object]], turns: int) -> list[list[float]]:
    """For each function, the median seconds of a call in each turn."""
    seconds: list[list[float]] = [[] for _ in runs]
    for turn in range(turns):
        for run, own in list(zip(runs, seconds, strict=True))[:: -1 if turn % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            marks = [time.perf_counter()]
            while len(marks) < 3 or marks[-1] - marks[0] < TURN_SECONDS:
                run()
                marks.append(time.perf_counter())
            own.append(float(np.median(np.diff(marks)[1:])))
    return seconds


def median_ratio(theirs: Sequence[float], ours: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def stock_session(model: str | bytes, threads: int) -> ort.InferenceSession:
    sess_options = quiet_session_options()
    sess_options.intra_op_num_threads = threads
    return ort.InferenceSession(model, sess_options, providers=["CPUExecutionProvider"])


class Rivals:
    def __init__(self, model: str | bytes, options: dict[str, str]) -> None:
        self.stock = stock_session(model, int(options["threads"]))
        self.ours = catlass_ep.create_session(model, options, quiet_session_options())
        self.claimed = sum(bool(node.kernel) for node in node_records(self.ours))

    def time(self, feeds: dict[str, Any], turns: int) -> Timing:
        runs = [partial(session.run, None, feeds) for session in (self.stock, self.ours)]
        stock, ours = time_in_turns(runs, turns)
        ratio = median_ratio(stock, ours)
        return Timing(statistics.median(stock), statistics.median(ours), ratio)
