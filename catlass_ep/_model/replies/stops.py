"""Cuts a growing text before its first stop string."""

from collections.abc import Collection, Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], hidden: Collection[str] = ()) -> None:
        """``hidden`` lists special tokens that stop strings may match, but that the output omits."""
        self._stops = stops
        self._hidden = hidden
        self._held = ""  # the end of the text so far, held back because it may begin a stop string
        self.found = ""  # the stop string that has ended the text

    @property
    def is_found(self) -> bool:
        return bool(self.found)

    def add(self, piece: str, last: bool = False) -> str:
        """Takes the next piece of text, and returns what can no longer be part of a stop string."""
        if self.is_found:
            return ""
        if not self._stops and not self._hidden:
            return piece
        text = self._held + piece
        if matches := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.found = min(matches)
        else:
            end = len(text) if last else self._first_possible_start(text)
        self._held = text[end:]
        released = text[:end]
        for token in self._hidden:
            released = released.replace(token, "")
        return released

    def _first_possible_start(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
