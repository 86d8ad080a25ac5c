"""The text of an answer, as its tokens arrive."""

from collections.abc import Collection, Sequence
from functools import partial

from catlass_ep._model.replies.stops import StopStrings
from catlass_ep._model.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Detokenizer:
    """A token's text can depend on the one before it, and a character can span tokens.

    The text therefore grows by what new tokens add to the text of those just before them.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], shown: Collection[str]) -> None:
        """Of the special tokens, only those that are ``shown`` appear in the text."""
        self._decode = partial(tokenizer.decode, shown=shown)
        ends = (list(prompt[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        self._before = next((end for end in ends if not self._decode(end).endswith(_INCOMPLETE)), [])
        self._pending: list[int] = []
        self._unfinished = ""  # the text of the pending tokens

    def add(self, token: int) -> str:
        self._pending.append(token)
        piece = self._decode(self._before + self._pending)[len(self._decode(self._before)) :]
        if not piece or piece.endswith(_INCOMPLETE):
            self._unfinished = piece
            return ""
        self._before = self._pending
        self._pending = []
        self._unfinished = ""
        return piece

    def finish(self) -> str:
        """The text of an incomplete character at the end."""
        rest = self._unfinished
        self._unfinished = ""
        return rest


class Answer:
    """Plain text, which ends before the first stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        # An answer shows no special token, but one that a stop string names must be seen until it is matched.
        named = tokenizer.special_tokens_in(stops)
        self._detokenizer = Detokenizer(tokenizer, prompt, named)
        self._stops = StopStrings(stops, named)
        self._certain = ""

    def add(self, token: int) -> bool:
        """Returns whether a stop string has ended the text."""
        self._certain += self._stops.add(self._detokenizer.add(token))
        return self._stops.is_found

    def take(self, last: bool = False) -> str:
        """The text that has become certain since the call before."""
        text = self._certain
        self._certain = ""
        return text + self._stops.add(self._detokenizer.finish(), last=True) if last else text
