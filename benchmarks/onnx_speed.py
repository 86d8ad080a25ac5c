"""The speed of each way to run a graph, over the CPU provider's on the same file, and over OpenVINO's."""

import contextlib
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
import prepare
from clock import time_turn
from onnx_feeds import Feeds
from onnx_subjects import BF16, DYNAMIC, FLOAT, INT4, INT8, QDQ, STOCK_FLOAT, Inputs, Sessions, Subject, Way
from report import Targets, print_markdown
from turns import median_ratio, take_turns

from catlass_ep._base.progress import note
from catlass_ep._provider.machine import measure_limits
from catlass_ep._provider.session import node_records

FLOAT_TARGET = 1.15
DYNAMIC_TARGET = 1.25
QDQ_TARGET = 1.0
OPENVINO_TARGET = 1.4
# "No slower", with room for the noise of timing.
NO_LOSS_TARGET = 0.95

OPENVINO = Way("float", "OpenVINO's")
_COLUMNS = {FLOAT: "Float", INT8: "`weights=int8`", DYNAMIC: "Dynamic int8", QDQ: "QDQ"}
_BRIEF_COLUMNS = {BF16: "`weights=bf16`", INT4: "`weights=int4`"}
Seconds = dict[Way, list[float]]  # in each turn


@contextlib.contextmanager
def _openvino(path: Path, threads: int, work: Path) -> Iterator[Callable[[Feeds], float]]:
    """Gives a function that times one turn, and returns when OpenVINO's threads are idle again."""
    command: list[str | Path] = [
        prepare.openvino_python(work),
        Path(__file__).with_name("onnx_openvino.py"),
        path,
        str(threads),
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
    ):

        def turn(feeds: Feeds) -> float:
            assert process.stdin is not None and process.stdout is not None
            np.savez(f"{folder}/feeds.npz", **feeds)
            print(f"{folder}/feeds.npz", file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"OpenVINO ended with status {process.wait()} on {path}")
            return float(line)

        yield turn


def _speedup(seconds: Seconds, way: Way) -> float:
    return median_ratio(seconds[Way(way.file)], seconds[way])


def _totals(session: ort.InferenceSession) -> np.ndarray:
    return np.asarray(np.sum([(node.operations, node.bytes_read) for node in node_records(session)], axis=0))


class SpeedReport:
    def __init__(self, targets: Targets, threads: int, turns: int, work: Path) -> None:
        self._targets = targets
        self._threads = threads
        self._turns = turns
        self._work = work
        self._limits = measure_limits(threads)
        self._ratios: list[list[str]] = []
        self._brief_ratios: list[list[str]] = []
        self._shares: list[list[str]] = []

    def measure(self, subject: Subject, float_file: Path, sessions: Sessions, inputs: Inputs) -> None:
        peer = _openvino(float_file, self._threads, self._work) if subject.is_raced_with_openvino else None
        with peer or contextlib.nullcontext() as openvino_turn:
            for index, (name, feeds) in enumerate(inputs.timed.items()):
                timers: dict[Way, Callable[[], float]] = {
                    way: partial(time_turn, partial(session.run, None, feeds))
                    for way, session in sessions.items()
                    if index == 0 or way not in _BRIEF_COLUMNS
                }
                if openvino_turn:
                    timers[OPENVINO] = partial(openvino_turn, feeds)
                    # OpenVINO compiles while we would time the others, so wait for its first answer.
                    openvino_turn(feeds)
                seconds = dict(zip(timers, take_turns(list(timers.values()), self._turns), strict=True))
                self._add_ratios(subject, name, seconds)
                if subject.int8_target:
                    shares = [
                        self._share(way, sessions[way], feeds, seconds) for way in (FLOAT, INT8, DYNAMIC)
                    ]
                    self._shares.append([subject.name, name, *shares])

    def _add_ratios(self, subject: Subject, name: str, seconds: Seconds) -> None:
        targets = {FLOAT: FLOAT_TARGET, INT8: subject.int8_target, DYNAMIC: DYNAMIC_TARGET, QDQ: QDQ_TARGET}
        cells = [subject.name, name, f"{1e3 * statistics.median(seconds[STOCK_FLOAT]):.1f}"]
        for way, column in _COLUMNS.items():
            if way not in seconds:
                cells.append("")
                continue
            cells.append(f"{_speedup(seconds, way):.2f}")
            target = (subject.int8_target and targets[way]) or NO_LOSS_TARGET
            self._targets.at_least(f"{subject.name}, {name}: {column}", _speedup(seconds, way), target)
        cells.append("")
        if OPENVINO in seconds:
            ratio = median_ratio(seconds[OPENVINO], seconds[INT8])
            cells[-1] = f"{ratio:.2f}"
            self._targets.at_least(f"{subject.name}, {name}: over OpenVINO", ratio, OPENVINO_TARGET)
        self._ratios.append(cells)
        note("  ".join(cells[1:]))
        if BF16 in seconds:
            self._brief_ratios.append(
                [*cells[:2], *(f"{_speedup(seconds, way):.2f}" for way in _BRIEF_COLUMNS)]
            )

    def _share(self, way: Way, session: ort.InferenceSession, feeds: Feeds, seconds: Seconds) -> str:
        """Of the peak rate of products, or of memory's bandwidth where that is the tighter limit."""
        before = _totals(session)
        session.run(None, feeds)
        operations, bytes_read = (_totals(session) - before) / statistics.median(seconds[way]) / 1e9
        of_peak = operations / self._limits["fp32_gflop_per_s" if way == FLOAT else "int8_gop_per_s"]
        of_memory = bytes_read / self._limits["read_gb_per_s"]
        return f"{of_peak:.0%}" if of_peak >= of_memory else f"{of_memory:.0%} of memory's"

    def print(self) -> None:
        print(
            "\nSpeed over the CPU provider on the same file. The milliseconds are its own, on the float file."
        )
        header = ["Model", "Input", "CPU EP, ms", *_COLUMNS.values(), "`weights=int8` over OpenVINO"]
        print_markdown(header, self._ratios)
        print_markdown(["Model", "Input", *_BRIEF_COLUMNS.values()], self._brief_ratios)
        fp32 = f"{self._limits['fp32_gflop_per_s']:,.0f} GFLOP/s in fp32"
        int8 = f"{self._limits['int8_gop_per_s']:,.0f} GOP/s in int8"
        memory = f"{self._limits['read_gb_per_s']:.0f} GB/s"
        print(f"\nOur share of the peak, which is {fp32} and {int8}. Memory gives {memory}.")
        print_markdown(["Model", "Input", *(_COLUMNS[way] for way in (FLOAT, INT8, DYNAMIC))], self._shares)
