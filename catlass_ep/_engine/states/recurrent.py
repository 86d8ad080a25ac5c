"""A state of fixed size that sums up the whole past. It cannot be cut short, so it goes back to snapshots."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.states.kind import GUESSES, HISTORY, Place, StateKind
from catlass_ep._engine.states.memory import Zeros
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
    """The states of a batch stay where they are, until a sequence joins it, leaves it or goes back."""

    needs_snapshots = True

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        self._states = states
        self._empty = _Row([runner.empty_state(state, 1) for state in states])
        self._current: dict[Place, _Row] = {}
        self._snapshots: dict[Place, dict[str, tuple[int, _Row]]] = {}
        self._batch: Sequence[Place] = []
        # The graph reads the first of each pair and writes the second. Then they change places.
        self._arrays: list[list[Array]] = []
        self._values: list[list[ort.OrtValue]] = []
        self._is_in_place = all(state.in_place for state in states)
        self._bound_to: weakref.WeakSet[Binding] = weakref.WeakSet()

    def allocate(self, place: Place) -> None:
        self._current[place] = self._empty
        self._snapshots[place] = {}

    def snapshot(self, place: Place, reason: str) -> None:
        self._snapshots[place][reason] = place.length, self._current[place].copy()

    def park(self, place: Place) -> None:
        """Its row would keep the states of its whole batch in memory."""
        self._current[place] = self._current[place].copy()
        self._batch = []
        self._snapshots[place].pop(GUESSES, None)

    def _known(self, place: Place) -> dict[int, _Row]:
        return {place.length: self._current[place], **dict(self._snapshots[place].values()), 0: self._empty}

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        return max(known for known in self._known(place) if known <= length)

    def roll_back(self, place: Place, length: int) -> None:
        self._current[place] = self._known(place)[length]
        self._batch = []
        self._snapshots[place] = {
            key: kept for key, kept in self._snapshots[place].items() if kept[0] <= length
        }

    def share(self, source: Place, place: Place, length: int) -> None:
        self._current[place] = self._known(source)[length].copy() if length else self._empty
        # The turns of a tool loop have one history, which must outlast the first of them.
        if (history := self._snapshots[source].get(HISTORY)) and history[0] <= length:
            self._snapshots[place][HISTORY] = history

    def free(self, place: Place) -> None:
        self._current.pop(place, None)
        self._snapshots.pop(place, None)

    def bind(self, binding: Binding, places: Sequence[Place]) -> None:
        if places != self._batch:
            self._gather(places)
        if binding not in self._bound_to or not self._is_in_place:
            for state, past, present in zip(self._states, self._values[0], self._values[-1], strict=True):
                binding.bind_input(state.past, past)
                binding.bind_output(state.present, present)
            self._bound_to.add(binding)

    def _gather(self, places: Sequence[Place]) -> None:
        """Into new arrays, since a sequence that sits this run out still has its row in the old ones."""
        forms = [((len(places), *array.shape[1:]), array.dtype) for array in self._empty.arrays]
        self._arrays = [Zeros(forms).arrays for _ in range(1 if self._is_in_place else 2)]
        for past, *rows in zip(
            self._arrays[0], *(self._current[place].views() for place in places), strict=True
        ):
            np.concatenate(rows, out=past)
        self._values = [list(map(ort_value, arrays)) for arrays in self._arrays]
        self._batch = places
        self._bound_to.clear()

    def keep(self, output: Callable[[str], Array], places: Sequence[Place]) -> None:
        self._arrays.reverse()
        self._values.reverse()
        self._current.update((place, _Row(self._arrays[0], row)) for row, place in enumerate(places))
