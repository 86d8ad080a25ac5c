"""States of fixed size that sum up the whole past. Single tokens cannot be removed from them.

So guesses stay out of the states where the graph allows it (saved_guesses.py). All else needs snapshots.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.states.kind import HISTORY, SavedStates, SequenceCache, StateKind
from catlass_ep._engine.states.memory import ZeroedArrays, fill_from_bytes, joined_bytes
from catlass_ep._engine.states.saved_guesses import SavedGuesses, guess_widths
from catlass_ep._engine.step import Span
from catlass_ep._model.graph_names import ACCEPTED, GUESS_COUNTS, guesses_of
from catlass_ep._model.states import DeclaredState

# The reason for a snapshot before a step with guesses, where the graph takes them into its states.
_GUESSES = "guesses"


class _Row(NamedTuple):
    """One sequence's states, among those of a batch."""

    arrays: list[Array]
    row: int = 0
    length: int = 0  # the tokens that the arrays sum up
    saved: Sequence[Array] = ()  # the batch's saved guesses
    slots: Sequence[int] = ()  # the guesses that follow those tokens, and that the next run adds

    def views(self) -> list[Array]:
        return [array[self.row : self.row + 1] for array in self.arrays]

    def guesses(self) -> list[Array]:
        """For each state, a copy of the slots in use."""
        return [array[self.row, list(self.slots)] for array in self.saved] if self.slots else []

    def copy(self) -> "_Row":
        saved = [rows[None] for rows in self.guesses()]
        return _Row([view.copy() for view in self.views()], 0, self.length, saved, range(len(self.slots)))

    def cut(self, length: int) -> "_Row":
        return self._replace(slots=self.slots[: length - self.length])

    def reach(self, length: int) -> int:
        """The most tokens, up to ``length``, that the row can be cut to. 0 if it has too many."""
        return min(length, self.length + len(self.slots)) if self.length <= length else 0


class Recurrent(StateKind, SavedStates):
    """Recurrent states, stacked for a batch. They are copied only when the batch changes or rolls back."""

    needs_snapshots = True
    name = "recurrent"
    is_summary = True

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        self._states = states
        self._empty = _Row([runner.empty_state(state, 1) for state in states])
        self.piece_bytes = sum(array.nbytes for array in self._empty.arrays)
        self._current: dict[SequenceCache, _Row] = {}
        self._snapshots: dict[SequenceCache, dict[str, _Row]] = {}
        self._batch: Sequence[SequenceCache] = []
        # Two sets of tensors, or one if the graph works in place. It reads the first and writes the last.
        self._arrays: list[list[Array]] = []
        self._values: list[list[ort.OrtValue]] = []
        self._is_in_place = all(state.in_place for state in states)
        self._bound_to: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._guess_widths = guess_widths(runner, states)
        self._guesses: SavedGuesses | None = None
        if self._guess_widths:
            self.can_branch = True
            self.further_inputs = [GUESS_COUNTS, ACCEPTED, *(guesses_of(state.past) for state in states)]
            self.further_outputs = [guesses_of(state.present) for state in states]

    def allocate(self, cache: SequenceCache) -> None:
        self._current[cache] = self._empty
        self._snapshots[cache] = {}

    def snapshot(self, cache: SequenceCache, reason: str) -> None:
        self._snapshots[cache][reason] = self._current[cache].copy()

    def park(self, cache: SequenceCache) -> None:
        """Copies the sequence's row, which would otherwise keep its whole batch's states in memory."""
        self._current[cache] = self._current[cache].copy()
        self._batch = []
        self._snapshots[cache].pop(_GUESSES, None)

    def _best_row(self, cache: SequenceCache, length: int) -> _Row:
        rows = [self._empty, self._current[cache], *self._snapshots[cache].values()]
        return max(rows, key=lambda row: row.reach(length))

    def reachable(self, cache: SequenceCache, length: int, to_share: bool) -> int:
        return self._best_row(cache, length).reach(length)

    def move_tokens(self, cache: SequenceCache, moves: Mapping[int, int]) -> None:
        row = self._current[cache]
        slots = list(row.slots)
        for source, target in moves.items():
            slots[target - row.length] = slots[source - row.length]
        self._current[cache] = row._replace(slots=slots)

    def roll_back(self, cache: SequenceCache, length: int) -> None:
        row = self._best_row(cache, length)
        drops_only_guesses = row is self._current[cache] and row.slots
        if not drops_only_guesses:
            self._batch = []
        self._current[cache] = row.cut(length)
        self._snapshots[cache] = {
            reason: kept.cut(length)
            for reason, kept in self._snapshots[cache].items()
            if kept.length <= length
        }

    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        self._current[cache] = self._best_row(source, length).cut(length).copy() if length else self._empty
        # All turns of a tool loop start from one history, so each passes its snapshot on to the next.
        history = self._snapshots[source].get(HISTORY)
        if history and history.length <= length:
            self._snapshots[cache][HISTORY] = history.cut(length)

    def free(self, cache: SequenceCache) -> None:
        self._current.pop(cache, None)
        self._snapshots.pop(cache, None)

    def saved_states(self) -> list[SavedStates]:
        return [self]

    def ends_needed(self, length: int) -> range:
        return range(length, length + 1)

    def copy(self, cache: SequenceCache, end: int) -> Array | None:
        row = self._current[cache]
        return joined_bytes(row.views()) if row.length == end else None

    def restore(self, cache: SequenceCache, end: int, data: Array) -> None:
        arrays = [np.empty_like(array) for array in self._empty.arrays]
        fill_from_bytes(arrays, data)
        self._current[cache] = _Row(arrays, 0, end)
        self._batch = []

    def before_step(self, spans: Mapping[SequenceCache, Span]) -> None:
        counts = [span.guesses for span in spans.values()]
        lacks_slots = self._guesses is not None and max(counts) > self._guesses.slots
        if list(spans) != self._batch or lacks_slots:
            self._gather(list(spans), max(counts))
        if self._guesses is None:
            for cache, span in spans.items():
                if span.guesses:
                    self.snapshot(cache, _GUESSES)
            return
        self._guesses.describe_step(counts, [self._current[cache].slots for cache in spans])
        for cache in spans:
            # The run adds the accepted guesses, so even one that fails leaves no way back among them.
            self._current[cache] = self._current[cache]._replace(length=cache.length, slots=())

    def bind(self, binding: Binding, caches: Sequence[SequenceCache]) -> None:
        is_bound = binding in self._bound_to
        if not is_bound or not self._is_in_place:
            for state, past, present in zip(self._states, self._values[0], self._values[-1], strict=True):
                binding.bind_input(state.past, past)
                binding.bind_output(state.present, present)
        if not is_bound and self._guesses:
            self._guesses.bind(binding)
        self._bound_to.add(binding)

    def _gather(self, caches: Sequence[SequenceCache], guesses: int) -> None:
        """Stacks the batch's rows in new arrays. The old ones still hold sequences that skip this step."""
        rows = [self._current[cache] for cache in caches]
        specs = [((len(caches), *array.shape[1:]), array.dtype) for array in self._empty.arrays]
        self._arrays = [ZeroedArrays(specs).arrays for _ in range(1 if self._is_in_place else 2)]
        for past, *views in zip(self._arrays[0], *(row.views() for row in rows), strict=True):
            np.concatenate(views, out=past)
        self._values = [list(map(ort_value, arrays)) for arrays in self._arrays]
        if self._guess_widths:
            slots = max(guesses, *(len(row.slots) for row in rows))
            self._guesses = SavedGuesses(self._guess_widths, [row.guesses() for row in rows], slots)
            for index, (cache, row) in enumerate(zip(caches, rows, strict=True)):
                self._current[cache] = self._row_in_batch(index, row.length, len(row.slots))
        self._batch = caches
        self._bound_to.clear()

    def _row_in_batch(self, index: int, length: int, guesses: int) -> _Row:
        saved = self._guesses.arrays if self._guesses else ()
        return _Row(self._arrays[0], index, length, saved, range(guesses))

    def after_step(self, output: Callable[[str], Array], caches: Sequence[SequenceCache]) -> None:
        self._arrays.reverse()
        self._values.reverse()
        for index, cache in enumerate(caches):
            guesses = int(self._guesses.counts[index]) if self._guesses else 0
            self._current[cache] = self._row_in_batch(index, cache.length - guesses, guesses)
