"""Progress on stderr."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Shows a bar on a terminal, and nothing elsewhere."""
    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        yield from progress.track(items, description=description)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
