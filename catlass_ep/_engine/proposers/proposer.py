"""The interface of whatever guesses tokens."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.sequence import TokenSequence


class Budget(NamedTuple):
    """What the coming step can use, and what a guess is worth to it."""

    max_guesses: int  # the step checks at most this many nodes
    min_chance: float  # a node that is less likely than this does not pay for its row
    token_seconds: float  # the time that one more right guess saves
    can_branch: bool  # otherwise the step checks only the best branch


class Proposer(ABC):
    """A source of guesses. One instance serves all sequences of an engine, on the engine's thread."""

    # The step's outputs, such as HIDDEN_STATES, that ``propose`` reads from ``sequence.picked_from``.
    outputs: tuple[str, ...] = ()
    # The proposer rests in a step with more sequences than this.
    max_batch = 4
    # A proposer that costs next to nothing runs in any batch for a request with speculate=True.
    is_free = False
    # The time that ``propose`` last spent on getting ready, as on reading a prompt. Guessing is not blamed.
    setup_seconds = 0.0

    @abstractmethod
    def propose(self, sequence: TokenSequence, tree: GuessTree, budget: Budget) -> None:
        """Adds guesses of what follows ``sequence.tokens`` to the tree, or corrects their confidences.

        The tree holds the earlier proposers' guesses. It may grow past the budget, since only its likeliest
        nodes are checked.
        """
