"""Progress on stderr."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

T = TypeVar("T")

_SECONDS_TO_FIRST_LINE = 5
_SECONDS_BETWEEN_LINES = 30
# Estimate the time left only after this share of the job, because start-up dominates before that.
_LEAST_FOR_ESTIMATE = 0.002


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Shows a bar on a terminal, and nothing elsewhere."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        yield from progress.track(items, description=description)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def time_left(elapsed: float, done: float) -> str:
    """The estimated time left in words, or an empty text while it is too early to tell."""
    if done < _LEAST_FOR_ESTIMATE:
        return ""
    hours, minutes = divmod(round(elapsed * max(1 - done, 0) / done / 60), 60)
    if hours:
        return f"about {hours} h {minutes} min left"
    return f"about {minutes} min left" if minutes else "under a minute left"


class Meter:
    """Reports a long job's phase and time left: as a bar on a terminal, and otherwise as occasional lines."""

    def __init__(self, bar: bool = True) -> None:
        columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn())
        self._bar = Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=not (bar and sys.stderr.isatty()),
        )
        self._task = self._bar.add_task("", total=1)
        self._start = time.monotonic()
        self._phase = ""
        self._text = ""
        self._done = 0.0
        self._share = 0.0
        self._phase_end = 0.0
        self._has_ended = threading.Event()
        # A thread writes the lines, since one step of a large model can take minutes.
        self._reporter = threading.Thread(target=self._write_lines, daemon=True)

    def __enter__(self) -> Self:
        self._bar.start()
        self._reporter.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._has_ended.set()
        self._reporter.join()
        self._bar.stop()

    def begin(self, phase: str, share: float) -> None:
        """Starts the next phase. ``share`` is its expected fraction of the work that remains."""
        self._phase = phase
        self._done = self._phase_end
        self._share = share * (1 - self._done)
        self._phase_end += self._share
        self.advance(0)

    def advance(self, fraction: float) -> None:
        """Marks this fraction of the current phase as done."""
        self._done += fraction * self._share
        left = time_left(time.monotonic() - self._start, self._done)
        self._text = f"{self._phase}, {left}" if left else self._phase
        self._bar.update(self._task, description=self._text, completed=self._done)

    def through(self, items: Sequence[T]) -> Iterator[T]:
        """Yields the items that make up the current phase, and advances after each."""
        for item in items:
            yield item
            self.advance(1 / len(items))

    def _write_lines(self) -> None:
        seconds = _SECONDS_TO_FIRST_LINE
        while self._bar.disable and not self._has_ended.wait(seconds):
            note(f"{self._done:.0%}: {self._text}")
            seconds = _SECONDS_BETWEEN_LINES
