"""States of fixed size that sum up the whole past. Single tokens cannot be removed, so they use snapshots."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.states.kind import GUESSES, HISTORY, SequenceCache, StateKind
from catlass_ep._engine.states.memory import ZeroedArrays
from catlass_ep._model.states import DeclaredState


class _Row(NamedTuple):
    """One sequence's states, among those of a batch."""

    arrays: list[Array]
    row: int = 0

    def views(self) -> list[Array]:
        return [array[self.row : self.row + 1] for array in self.arrays]

    def copy(self) -> "_Row":
        return _Row([view.copy() for view in self.views()])


class Recurrent(StateKind):
    """Recurrent states, stacked for a batch. They are copied only when the batch changes or rolls back."""

    needs_snapshots = True

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        self._states = states
        self._empty = _Row([runner.empty_state(state, 1) for state in states])
        self._current: dict[SequenceCache, _Row] = {}
        self._snapshots: dict[SequenceCache, dict[str, tuple[int, _Row]]] = {}
        self._batch: Sequence[SequenceCache] = []
        # Two sets of tensors, or one if the graph works in place. It reads the first and writes the last.
        self._arrays: list[list[Array]] = []
        self._values: list[list[ort.OrtValue]] = []
        self._is_in_place = all(state.in_place for state in states)
        self._bound_to: weakref.WeakSet[Binding] = weakref.WeakSet()

    def allocate(self, cache: SequenceCache) -> None:
        self._current[cache] = self._empty
        self._snapshots[cache] = {}

    def snapshot(self, cache: SequenceCache, reason: str) -> None:
        self._snapshots[cache][reason] = cache.length, self._current[cache].copy()

    def park(self, cache: SequenceCache) -> None:
        """Copies the sequence's row, which would otherwise keep its whole batch's states in memory."""
        self._current[cache] = self._current[cache].copy()
        self._batch = []
        self._snapshots[cache].pop(GUESSES, None)

    def _states_by_length(self, cache: SequenceCache) -> dict[int, _Row]:
        return {cache.length: self._current[cache], **dict(self._snapshots[cache].values()), 0: self._empty}

    def reachable(self, cache: SequenceCache, length: int, to_share: bool) -> int:
        return max(reached for reached in self._states_by_length(cache) if reached <= length)

    def roll_back(self, cache: SequenceCache, length: int) -> None:
        self._current[cache] = self._states_by_length(cache)[length]
        self._batch = []
        self._snapshots[cache] = {
            key: kept for key, kept in self._snapshots[cache].items() if kept[0] <= length
        }

    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        self._current[cache] = self._states_by_length(source)[length].copy() if length else self._empty
        # All turns of a tool loop start from one history, so each passes its snapshot on to the next.
        history = self._snapshots[source].get(HISTORY)
        if history and history[0] <= length:
            self._snapshots[cache][HISTORY] = history

    def free(self, cache: SequenceCache) -> None:
        self._current.pop(cache, None)
        self._snapshots.pop(cache, None)

    def bind(self, binding: Binding, caches: Sequence[SequenceCache]) -> None:
        if caches != self._batch:
            self._gather(caches)
        if binding not in self._bound_to or not self._is_in_place:
            for state, past, present in zip(self._states, self._values[0], self._values[-1], strict=True):
                binding.bind_input(state.past, past)
                binding.bind_output(state.present, present)
            self._bound_to.add(binding)

    def _gather(self, caches: Sequence[SequenceCache]) -> None:
        """Stacks the batch's rows in new arrays. The old ones still hold sequences that skip this step."""
        specs = [((len(caches), *array.shape[1:]), array.dtype) for array in self._empty.arrays]
        self._arrays = [ZeroedArrays(specs).arrays for _ in range(1 if self._is_in_place else 2)]
        for past, *rows in zip(
            self._arrays[0], *(self._current[cache].views() for cache in caches), strict=True
        ):
            np.concatenate(rows, out=past)
        self._values = [list(map(ort_value, arrays)) for arrays in self._arrays]
        self._batch = caches
        self._bound_to.clear()

    def after_step(self, output: Callable[[str], Array], caches: Sequence[SequenceCache]) -> None:
        self._arrays.reverse()
        self._values.reverse()
        self._current.update((cache, _Row(self._arrays[0], row)) for row, cache in enumerate(caches))
