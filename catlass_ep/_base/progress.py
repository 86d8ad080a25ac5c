"""Progress on stderr."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 30


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Shows a bar on a terminal, and nothing elsewhere."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        yield from progress.track(items, description=description)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class Meter:
    """A long job in phases, with the time left: a bar on a terminal, and elsewhere a line now and then."""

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
        self._start = self._last_line = time.monotonic()
        self._phase, self._share = "", 0.0
        self._done, self._left = 0.0, 1.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._bar.stop()

    def begin(self, phase: str, share: float) -> None:
        """``share`` is the phase's expected part of what is still to do."""
        self._phase, self._share = phase, share * self._left
        self._bar.update(self._task, description=phase)

    def advance(self, fraction: float) -> None:
        """By a fraction of the phase."""
        self._done += fraction * self._share
        self._left, now = max(1 - self._done, 0), time.monotonic()
        seconds = round((now - self._start) * self._left / self._done)
        text = f"{self._phase}, about {seconds // 60}:{seconds % 60:02} left"
        self._bar.update(self._task, description=text, completed=self._done)
        if self._bar.disable and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            note(f"{self._done:.0%}: {text}")
