"""Slots for each token in a graph that makes a longer copy of them in every run, as optimum's do."""

from collections.abc import Callable, Sequence

import numpy as np

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.states.kind import Place, StateKind
from catlass_ep._model.states import DeclaredState


class Growing(StateKind):
    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        self._states = states
        self._empty = [
            np.zeros(runner.cache_shape(state, 1, 0), runner.cache_type(state)) for state in states
        ]
        self._arrays: dict[Place, list[Array]] = {}

    def allocate(self, place: Place) -> None:
        self._arrays[place] = self._empty

    def roll_back(self, place: Place, length: int) -> None:
        self.share(place, place, length)

    def share(self, source: Place, place: Place, length: int) -> None:
        self._arrays[place] = [array[:, :, :length].copy() for array in self._arrays[source]]

    def free(self, place: Place) -> None:
        self._arrays.pop(place, None)

    def bind(self, binding: Binding, places: Sequence[Place]) -> None:
        (place,) = places
        for state, array in zip(self._states, self._arrays[place], strict=True):
            binding.bind_input(state.past, ort_value(array))

    def keep(self, output: Callable[[str], Array], places: Sequence[Place]) -> None:
        self._arrays[places[0]] = [output(state.present) for state in self._states]
