"""Times rivals in turns, so that the machine's drifts reach them all."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnxruntime as ort
from clock import time_turn

import catlass_ep
from catlass_ep._provider.session import node_records, quiet_session_options

# An idle onnxruntime pool spins for about 50 ms, which would take a core from the other session.
PAUSE_SECONDS = 0.08


@dataclass(frozen=True)
class Timing:
    stock_seconds: float
    our_seconds: float
    ratio: float  # the median over pairs of turns, which cancels the machine's slow drifts


def take_turns(timers: Sequence[Callable[[], float]], turns: int) -> list[list[float]]:
    """For each timer, the seconds that it gave in each turn."""
    seconds: list[list[float]] = [[] for _ in timers]
    for turn in range(turns):
        for timer, results in list(zip(timers, seconds, strict=True))[:: -1 if turn % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            results.append(timer())
    return seconds


def time_in_turns(runs: Sequence[Callable[[], object]], turns: int) -> list[list[float]]:
    """For each function, the median seconds of a call in each turn."""
    return take_turns([partial(time_turn, run) for run in runs], turns)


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
