"""What the engine may ask of any kind of state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from catlass_ep._base.arrays import Array
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.step import Span

# Why a snapshot is taken at a length.
PROMPT_END = "prompt end"  # the next turn's prompt may tokenize the answer differently
HISTORY = "history"  # the next turn's prompt has this one's tokens up to here
IMAGE_END = "image end"  # another question may follow the last image
BRANCH = "branch"  # an earlier prompt had the same tokens up to here


@dataclass(eq=False)
class SequenceCache:
    """Stands for one sequence's states in all layers."""

    capacity: int  # the most tokens that it can hold
    length: int = 0  # the tokens that it holds
    pages: list[int] = field(default_factory=list)


class SavedStates(ABC):
    """Some of a kind's states, cut into *pieces* for the disk. Each piece ends where a page does."""

    name: str  # a part of the pieces' keys, and so of the stored format
    piece_bytes: int
    # Whether a piece sums up all tokens before its end, and so exists only while the cache has that length.
    is_summary = False
    are_independent = False  # whether several threads may restore pieces at once

    @abstractmethod
    def ends_needed(self, length: int) -> range:
        """The ends of the pieces that a sequence of this many tokens needs to go on."""

    @abstractmethod
    def copy(self, cache: SequenceCache, end: int) -> Array | None:
        """A piece's bytes, or None if the cache no longer has it."""

    @abstractmethod
    def restore(self, cache: SequenceCache, end: int, data: Array) -> None:
        """Puts a piece beyond the cache's length. Unless it is a summary, ``park`` takes it out again."""


class StateKind(ABC):
    """Holds all of a model's states of one kind, for every sequence."""

    needs_snapshots = False  # whether a roll-back may need a snapshot at that length
    can_branch = False  # whether a step may add a tree of tokens, which takes ``move_tokens``
    # What ``bind`` binds besides the declared states.
    further_inputs: Sequence[str] = ()
    further_outputs: Sequence[str] = ()

    def allocate(self, cache: SequenceCache) -> None:  # noqa: B027
        """Sets up the states of a new, empty cache."""

    def grow(self, cache: SequenceCache, length: int, spare_pages: int) -> bool:
        """Makes room for ``length`` tokens. Returns False if fewer than ``spare_pages`` would stay free."""
        return True

    def snapshot(self, cache: SequenceCache, reason: str) -> None:  # noqa: B027
        """Makes sure that the cache can later be rolled back to its present length, or shared up to there.

        A snapshot replaces the earlier one with the same reason.
        """

    def park(self, cache: SequenceCache) -> None:  # noqa: B027
        """The sequence has stopped running, but is kept."""

    def reachable(self, cache: SequenceCache, length: int, to_share: bool) -> int:
        """The longest prefix, up to ``length``, that the cache can roll back to, or can share."""
        return length

    def move_tokens(self, cache: SequenceCache, moves: Mapping[int, int]) -> None:
        """Copies tokens' states from one index in the sequence to another, in the order given."""
        raise NotImplementedError

    def saved_states(self) -> list[SavedStates]:
        """For a kind that a paged graph can have."""
        raise NotImplementedError

    @abstractmethod
    def roll_back(self, cache: SequenceCache, length: int) -> None: ...

    @abstractmethod
    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        """Starts an empty cache with the first ``length`` tokens of another."""

    @abstractmethod
    def free(self, cache: SequenceCache) -> None:
        """Also called for a cache that was never allocated."""

    def before_step(self, spans: Mapping[SequenceCache, Span]) -> None:  # noqa: B027
        """Makes sure that the spans' guesses can be dropped after the step."""

    @abstractmethod
    def bind(self, binding: Binding, caches: Sequence[SequenceCache]) -> None:
        """Gives the graph its past inputs for one run."""

    def after_step(self, output: Callable[[str], Array], caches: Sequence[SequenceCache]) -> None:  # noqa: B027
        """The caches have their new lengths by now. ``output`` gives a graph's output by its name."""
