"""Ends a model's reasoning after a number of tokens, so that it has room left to answer."""

from catlass_ep._engine.sampling import TokenFilter
from catlass_ep._model.replies.reader import ReplyReader


class ReasoningBudget:
    """A TokenFilter that forces the tokens of ``closing``, and otherwise leaves all to the ``grammar``."""

    def __init__(
        self,
        budget: int,
        reader: ReplyReader,
        closing: list[int],
        vocabulary: int,
        grammar: TokenFilter | None,
    ) -> None:
        """``reader`` parses the same reply on the engine's thread."""
        self._tokens_left = budget
        self._reader = reader
        self._closing = closing
        self._unwritten = list(closing)  # the part of the closing that is still to be forced
        self._vocabulary = vocabulary
        self._grammar = grammar
        self._is_closing = False

    def allowed(self) -> bytes:
        allowed = self._grammar.allowed() if self._grammar else b""
        if self._tokens_left > 0:
            return allowed
        if not self._reader.is_reasoning:
            # The model may start to reason again.
            self._unwritten = list(self._closing)
            return allowed
        if not self._unwritten:
            return allowed
        index, bit = divmod(self._unwritten[0], 8)
        # In the middle of a character, a grammar does not allow the closing yet.
        if allowed and not allowed[index] & (1 << bit):
            return allowed
        self._is_closing = True
        mask = bytearray(self._vocabulary // 8 + 1)
        mask[index] = 1 << bit
        return bytes(mask)

    def forced(self) -> list[int]:
        return self._grammar.forced() if self._grammar else []

    def add(self, token: int) -> None:
        self._tokens_left -= 1
        if self._is_closing:
            self._unwritten.pop(0)
            self._is_closing = False
        if self._grammar:
            self._grammar.add(token)
