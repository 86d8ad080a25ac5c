"""Decodes an answer's tokens into text, one token at a time."""

from collections.abc import Collection, Sequence
from functools import partial

from catlass_ep._model.replies.reader import ReplyReader
from catlass_ep._model.replies.stops import StopStrings
from catlass_ep._model.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # a UTF-8 character has at most 4 bytes, so it spans at most 4 tokens


class Detokenizer:
    """Decodes incrementally. A token's text can depend on the token before, and a character can span tokens.

    New tokens are therefore decoded together with the previous ones, whose text is then cut off again.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], shown: Collection[str]) -> None:
        """Special tokens are left out of the text, except for those listed in ``shown``."""
        self._decode = partial(tokenizer.decode, shown=shown)
        # Start from the shortest end of the prompt that decodes to whole characters.
        ends = (list(prompt[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        self._previous = next((end for end in ends if not self._decode(end).endswith(_INCOMPLETE)), [])
        self._pending: list[int] = []
        self._unfinished = ""  # the text of the pending tokens

    def add(self, token: int) -> str:
        self._pending.append(token)
        piece = self._decode(self._previous + self._pending)[len(self._decode(self._previous)) :]
        if not piece or piece.endswith(_INCOMPLETE):
            self._unfinished = piece
            return ""
        self._previous = self._pending
        self._pending = []
        self._unfinished = ""
        return piece

    def finish(self) -> str:
        """Returns the text that was held back because its last character is incomplete."""
        rest = self._unfinished
        self._unfinished = ""
        return rest


class Answer:
    """Collects an answer's text on the engine's thread, and tells when the answer must end."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        shown: frozenset[str] = frozenset(),
        reader: ReplyReader | None = None,
    ) -> None:
        """The text ends before any of ``stops``, and keeps the special tokens that are listed in ``shown``.

        A chat reply gives a ``reader`` instead of ``stops``, since those apply only to a part of its text.
        """
        # Decode the special tokens of stop strings too, so that they can match. StopStrings hides them again.
        stop_tokens = tokenizer.special_tokens_in(stops)
        self._detokenizer = Detokenizer(tokenizer, prompt, {*shown, *stop_tokens})
        self._stops = StopStrings(stops, stop_tokens)
        self._reader = reader
        self._untaken = ""

    def add(self, token: int) -> bool:
        """Returns whether the answer ends with this token."""
        piece = self._detokenizer.add(token)
        self._untaken += self._stops.add(piece)
        if self._reader is None:
            return self._stops.is_found
        self._reader.add(piece)
        return self._reader.is_over

    def take(self, last: bool = False) -> str:
        """Returns the new text since the previous call, except what may still become a stop string."""
        text = self._untaken
        self._untaken = ""
        if last:
            text += self._stops.add(self._detokenizer.finish(), last=True)
        return text
