"""The time to open a float file, and the memory that its session holds after a run, each in a new process."""

import multiprocessing
import os
import time
from pathlib import Path

from onnx_feeds import Feeds
from onnx_subjects import FLOAT, INT8, STOCK_FLOAT, Subject, Way
from report import Targets, print_markdown

MOST_EXTRA_SECONDS = 1  # for each 100 million weights

_COLUMNS = {STOCK_FLOAT: "CPU EP", FLOAT: "Ours", INT8: "`weights=int8`"}


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _seconds_and_bytes(way: Way, path: Path, threads: int, feeds: Feeds) -> tuple[float, int]:
    before = _resident_bytes()
    start = time.perf_counter()
    session = way.open(path, threads)
    seconds = time.perf_counter() - start
    session.run(None, feeds)
    return seconds, _resident_bytes() - before


class OpeningReport:
    def __init__(self, targets: Targets, threads: int) -> None:
        self._targets = targets
        self._threads = threads
        self._rows: list[list[str]] = []

    def measure(self, subject: Subject, path: Path, feeds: Feeds) -> None:
        seconds = {}
        held = {}
        for way in _COLUMNS:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds[way], held[way] = pool.apply(_seconds_and_bytes, (way, path, self._threads, feeds))
        weights = path.stat().st_size / 4
        cells = [f"{seconds[way]:.2f} s, {held[way] / 1e6:.0f} MB" for way in _COLUMNS]
        self._rows.append([subject.name, f"{weights / 1e6:.0f}", *cells])
        extra = (seconds[INT8] - seconds[STOCK_FLOAT]) / (weights / 1e8)
        self._targets.at_most(f"{subject.name}: more seconds to open 100M weights", extra, MOST_EXTRA_SECONDS)
        self._targets.at_most(f"{subject.name}: memory over the CPU EP's", held[INT8] / held[STOCK_FLOAT], 1)

    def print(self) -> None:
        print("\nThe time to open the float file, and the memory that the session holds after a run.")
        print_markdown(["Model", "Million weights", *_COLUMNS.values()], self._rows)
