"""Times one turn of a rival. It imports nothing of ours, so that it also runs in a peer's venv."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

TURN_SECONDS = 0.08


def time_turn(run: Callable[[], object]) -> float:
    """The median seconds of a call. The first call only warms the caches."""
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[0] < TURN_SECONDS:
        run()
        marks.append(time.perf_counter())
    return statistics.median(end - start for start, end in pairwise(marks[1:]))
