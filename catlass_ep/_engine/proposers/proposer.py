"""The interface of whatever guesses tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from catlass_ep._engine.sequence import TokenSequence


class Guess(NamedTuple):
    token: int
    parent: int  # the index of the guess that this one follows, or ROOT to follow the sequence's last token
    confidence: float  # from 0 to 1: the chance that the token is right, if its parent is


class Proposer(ABC):
    """A source of guesses. One instance serves all sequences of an engine, on the engine's thread."""

    # The step's outputs, such as HIDDEN_STATES, that ``propose`` reads from ``sequence.last_outputs``.
    outputs: tuple[str, ...] = ()
    # A proposer that costs next to nothing also runs in a large batch, for a request with speculate=True.
    is_free = False

    @abstractmethod
    def propose(self, sequence: TokenSequence) -> Iterator[Guess]:
        """Yields guesses of what follows ``sequence.tokens``, the likeliest paths first.

        The caller stops reading when guesses no longer pay, so compute each one only when it is asked for.
        """
