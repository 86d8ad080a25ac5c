"""Cuts a growing text before its first stop string."""

from collections.abc import Collection, Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], hidden: Collection[str] = ()) -> None:
        """``hidden`` are special tokens that are in the text only so that a stop string can match them."""
        self._stops = stops
        self._hidden = hidden
        self._held = ""  # what may be the start of a stop string
        self.is_found = False

    def add(self, piece: str, last: bool = False) -> str:
        """The text that has become certain."""
        if self.is_found:
            return ""
        text = self._held + piece
        places = [text.index(stop) for stop in self._stops if stop in text]
        self.is_found = bool(places)
        end = min(places, default=len(text) if last else self._first_possible_start(text))
        self._held = text[end:]
        certain = text[:end]
        for token in self._hidden:
            certain = certain.replace(token, "")
        return certain

    def _first_possible_start(self, text: str) -> int:
        longest = max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
