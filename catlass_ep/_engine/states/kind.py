"""What the engine may ask of any kind of state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from catlass_ep._base.arrays import Array
from catlass_ep._engine.bindings import Binding

# The reasons for a snapshot.
GUESSES = "guesses"  # follow, and may be wrong
PROMPT_END = "prompt end"  # the next turn may spell the answer differently
HISTORY = "history"  # the next turn's prompt parts from this one here
BRANCH = "branch"  # another sequence went a different way here


@dataclass(eq=False)
class Place:
    """One sequence's part of a cache."""

    room: int  # the most tokens that it can hold
    length: int = 0  # the tokens that it holds
    pages: list[int] = field(default_factory=list)


class StateKind(ABC):
    """Holds all of a model's states of one kind, for every sequence."""

    needs_snapshots = False  # it may be unable to go back to a length that has none

    def allocate(self, place: Place) -> None:  # noqa: B027
        """The place is new and empty."""

    def grow(self, place: Place, length: int, spare_pages: int) -> bool:
        """Makes room for ``length`` tokens. If that would leave fewer pages free, it only returns False."""
        return True

    def snapshot(self, place: Place, reason: str) -> None:  # noqa: B027
        """The sequence may be rolled back to its present length, or be shared up to there.

        Only the latest for each reason counts.
        """

    def park(self, place: Place) -> None:  # noqa: B027
        """The sequence has stopped running, but is kept."""

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        """The longest prefix, up to ``length``, that it can roll back to, or that it can share."""
        return length

    @abstractmethod
    def roll_back(self, place: Place, length: int) -> None: ...

    @abstractmethod
    def share(self, source: Place, place: Place, length: int) -> None:
        """Starts an empty place with the first ``length`` tokens of another."""

    @abstractmethod
    def free(self, place: Place) -> None:
        """Also called for a place that was never allocated."""

    @abstractmethod
    def bind(self, binding: Binding, places: Sequence[Place]) -> None:
        """Gives the graph its past inputs for one run."""

    def keep(self, output: Callable[[str], Array], places: Sequence[Place]) -> None:  # noqa: B027
        """Called after that run, when the places have their new lengths. ``output`` gives a present state."""
