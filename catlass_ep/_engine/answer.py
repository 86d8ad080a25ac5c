"""The text of an answer, as its tokens arrive."""

from collections.abc import Sequence
from functools import partial

from catlass_ep._model.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Answer:
    """A token's text can depend on the one before it, and a character can span tokens.

    So the text grows by what new tokens add to the text of those just before them.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], markers: Sequence[str] = ()
    ) -> None:
        """The special tokens in ``markers`` stay in the text, for a reader that knows them."""
        self._stops = stops
        # An answer shows no special token, but one that a stop string names must be seen until it is matched.
        shown = tokenizer.special_tokens_in([*stops, *markers])
        self._watched = [token for token in shown if not any(token in marker for marker in markers)]
        self._decode = partial(tokenizer.decode, shown=shown)
        ends = (list(prompt[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        self._before = next((end for end in ends if not self._decode(end).endswith(_INCOMPLETE)), [])
        self._pending: list[int] = []
        self._unfinished = ""  # the text of the pending tokens
        self._held = ""  # what may be the start of a stop string
        self._certain: list[str] = []

    def add(self, token: int) -> bool:
        """Returns whether a stop string has ended the text."""
        self._pending.append(token)
        piece = self._decode(self._before + self._pending)[len(self._decode(self._before)) :]
        if not piece or piece.endswith(_INCOMPLETE):
            self._unfinished = piece
            return False
        self._before, self._pending, self._unfinished = self._pending, [], ""
        return self._extend(piece)

    def take(self, last: bool = False) -> str:
        """The text that has become certain since the call before."""
        if last:
            self._extend(self._unfinished)
            self._certain.append(self._held)
            self._held = self._unfinished = ""
        text, self._certain = "".join(self._certain), []
        for token in self._watched:
            text = text.replace(token, "")
        return text

    def _extend(self, piece: str) -> bool:
        text = self._held + piece
        found = [text.index(stop) for stop in self._stops if stop in text]
        beginnings = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        end = min(found) if found else next(beginnings, len(text))
        self._certain.append(text[:end])
        self._held = "" if found else text[end:]
        return bool(found)
