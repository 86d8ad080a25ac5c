"""A position in a text that is still being written.

A reader is a generator that yields whenever it needs more text. That lets it be written like an ordinary
recursive parser, and still read each character about once.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Match = regex.Match[str]


class Malformed(Exception):
    """The text is not what the reader expects."""


@functools.lru_cache(512)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)


class Cursor:
    """Patterns are regular expressions. None may end in an optional part of several characters."""

    def __init__(self, text: str = "", is_complete: bool = False) -> None:
        self.text = text
        self.is_complete = is_complete
        self.position = 0

    def peek(self, pattern: str) -> Reading[Match | None]:
        while self._may_change(found := self._find(_compiled(pattern).match)):
            yield
        return found

    def take(self, pattern: str) -> Reading[Match | None]:
        found = yield from self.peek(pattern)
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: str) -> Reading[Match]:
        found = yield from self.take(pattern)
        if found is None:
            raise Malformed
        return found

    def pass_until(self, pattern: str, write: Callable[[str], object]) -> Reading[Match | None]:
        """Hands on the text before the next match as it comes, and stops at the start of that match."""
        while True:
            found = self._find(_compiled(pattern).search)
            end = found.start() if found else len(self.text)
            if end > self.position:
                write(self.text[self.position : end])
                self.position = end
            if self.is_complete or (found and not self._may_change(found)):
                return found
            yield

    def _find(self, search: Callable[..., Match | None]) -> Match | None:
        # Letting go of the interpreter's lock would cost more than the search.
        return search(self.text, self.position, partial=not self.is_complete, concurrent=False)

    def _may_change(self, found: Match | None) -> bool:
        return found is not None and not self.is_complete and found.end() == len(self.text)
