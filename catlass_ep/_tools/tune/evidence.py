"""Tells a real gain from timing noise."""

import hashlib
import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

# How often noise alone may look like a gain.
_FALSE_ALARMS = 0.01
FEWEST_ROUNDS = math.ceil(-math.log2(_FALSE_ALARMS))
_PROBE_SECONDS, _LEAST_SHARE = 0.02, 0.85


def speed_up(before: Sequence[float], after: Sequence[float]) -> float:
    """Of times that were taken in pairs."""
    return statistics.median(old / max(new, 1e-9) for old, new in zip(before, after, strict=True))


def is_faster(before: Sequence[float], after: Sequence[float], least: float) -> bool:
    """By at least this factor, and in more of the pairs than chance would give: a sign test."""
    wins, pairs = sum(new < old for old, new in zip(before, after, strict=True)), len(before)
    chance = sum(math.comb(pairs, count) for count in range(wins, pairs + 1)) / 2**pairs
    return chance <= _FALSE_ALARMS and speed_up(before, after) >= least


def is_busy(threads: int) -> bool:
    """Whether other programs take CPU time from this many threads just now."""
    block = bytes(1 << 16)

    def next_tick() -> tuple[float, float]:
        """Windows counts a thread's time in steps of 16 ms, so a probe starts and ends on one."""
        before = time.thread_time()
        while True:
            # Hashing lets go of the interpreter's lock.
            hashlib.sha512(block)
            if (used := time.thread_time()) > before:
                return time.perf_counter(), used

    def spin(_: int) -> float:
        now, used = start, used_before = next_tick()
        while now - start < _PROBE_SECONDS:
            now, used = next_tick()
        return (used - used_before) / (now - start)

    with ThreadPoolExecutor(threads) as pool:
        return statistics.mean(pool.map(spin, range(threads))) < _LEAST_SHARE
