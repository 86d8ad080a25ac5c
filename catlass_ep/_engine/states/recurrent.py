"""A state of fixed size that sums up the whole past. It cannot be cut short, so it goes back to snapshots."""

from collections.abc import Callable, Sequence

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.states.kind import Place, StateKind
from catlass_ep._model.states import DeclaredState

# Enough for the end of a prompt, and for the point before the latest guesses.
_SNAPSHOTS = 2


class Recurrent(StateKind):
    """Each run makes new arrays, so a snapshot or a shared prefix costs no copy."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        self._states, self._empty = states, [runner.empty_state(state, 1) for state in states]
        self._current: dict[Place, list[Array]] = {}
        self._snapshots: dict[Place, dict[int, list[Array]]] = {}

    def allocate(self, place: Place, length: int) -> bool:
        self._current[place], self._snapshots[place] = self._empty, {}
        return True

    def snapshot(self, place: Place) -> None:
        known = self._snapshots[place] | {place.length: self._current[place]}
        self._snapshots[place] = dict(sorted(known.items())[-_SNAPSHOTS:])

    def _known(self, place: Place) -> dict[int, list[Array]]:
        return {0: self._empty, **self._snapshots[place], place.length: self._current[place]}

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        return max(known for known in self._known(place) if known <= length)

    def roll_back(self, place: Place, length: int) -> None:
        self._current[place] = self._known(place)[length]
        self._snapshots[place] = {at: kept for at, kept in self._snapshots[place].items() if at <= length}

    def share(self, source: Place, place: Place, length: int) -> None:
        self._current[place] = self._known(source)[length]

    def free(self, place: Place) -> None:
        self._current.pop(place, None)
        self._snapshots.pop(place, None)

    def bind(self, binding: ort.IOBinding, places: Sequence[Place]) -> None:
        # The binding does not keep its inputs alive.
        self._bound = [
            np.concatenate(rows) for rows in zip(*map(self._current.__getitem__, places), strict=True)
        ]
        for state, array in zip(self._states, self._bound, strict=True):
            binding.bind_ortvalue_input(state.past, ort_value(array))
            binding.bind_output(state.present)

    def keep(self, output: Callable[[str], Array], places: Sequence[Place]) -> None:
        arrays = [output(state.present) for state in self._states]
        for row, place in enumerate(places):
            self._current[place] = [array[row : row + 1].copy() for array in arrays]
