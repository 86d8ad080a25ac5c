"""Guesses the next tokens from what followed the same ones earlier in the text."""

from collections.abc import Iterable

# Shorter repeats are mostly chance, and a wrong guess costs time.
_SHORTEST_REPEAT = 3
# A few more rows cost little beside reading the weights. A longer repeat is likelier to go on.
FEW_GUESSES, _MANY = 3, 11


class Lookup:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._latest_end: dict[tuple[int, ...], int] = {}
        self._source = self._repeated = 0  # where an earlier copy of the text's end ends, and its length
        for token in tokens:
            self.add(token)

    def add(self, token: int) -> None:
        goes_on = self._repeated and self._tokens[self._source] == token
        self._tokens.append(token)
        ending = tuple(self._tokens[-_SHORTEST_REPEAT:])
        if goes_on:
            self._source, self._repeated = self._source + 1, self._repeated + 1
        else:
            self._source = self._latest_end.get(ending, 0)
            self._repeated = _SHORTEST_REPEAT if self._source else 0
        self._latest_end[ending] = len(self._tokens)

    def guess(self, most: int) -> list[int]:
        count = (
            _MANY
            if self._repeated > _MANY
            else FEW_GUESSES
            if self._repeated > _SHORTEST_REPEAT
            else min(self._repeated, 1)
        )
        return self._tokens[self._source : self._source + min(count, most)]
