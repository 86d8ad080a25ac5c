"""The basis of our streaming parsers: a position in a text that is still growing.

Each parsing function is a generator that yields whenever it needs more text, and is called with
``yield from``. It can thus be written like an ordinary recursive parser, yet reads each character about once.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
Match = regex.Match[str]


class Malformed(Exception):
    """The text is not what the parser expects."""


@functools.lru_cache(512)
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)


class Cursor:
    """Matches regular expressions at the position, and waits while more text could change the match.

    No pattern may end in an optional part of several characters, as a(bc)? does: given "ab", it would
    match "a" without waiting for the "c".
    """

    def __init__(self, text: str = "", is_complete: bool = False) -> None:
        self.text = text
        self.is_complete = is_complete
        self.position = 0

    def sees(self, pattern: str) -> bool:
        """Whether the pattern matches in the text so far, without waiting for more."""
        return _compiled(pattern).match(self.text, self.position, concurrent=False) is not None

    def peek(self, pattern: str) -> Reading[Match | None]:
        while True:
            found = self._find(_compiled(pattern).match)
            if not self._may_change(found):
                return found
            yield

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
        """Streams text to ``write`` until the pattern matches, and stops at the start of the match."""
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
        # concurrent=False keeps the GIL, since releasing it would cost more than this short search.
        return search(self.text, self.position, partial=not self.is_complete, concurrent=False)

    def _may_change(self, found: Match | None) -> bool:
        return found is not None and not self.is_complete and found.end() == len(self.text)
