"""The KV cache of a graph that returns a longer copy of it in every run, as optimum's graphs do."""

from collections.abc import Callable, Sequence

import numpy as np

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.states.kind import SequenceCache, StateKind
from catlass_ep._model.states import DeclaredState


class GrowingCache(StateKind):
    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        self._states = states
        self._empty = [
            np.zeros(runner.cache_shape(state, 1, 0), runner.cache_type(state)) for state in states
        ]
        self._arrays: dict[SequenceCache, list[Array]] = {}

    def allocate(self, cache: SequenceCache) -> None:
        self._arrays[cache] = self._empty

    def roll_back(self, cache: SequenceCache, length: int) -> None:
        self.share(cache, cache, length)

    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        self._arrays[cache] = [array[:, :, :length].copy() for array in self._arrays[source]]

    def free(self, cache: SequenceCache) -> None:
        self._arrays.pop(cache, None)

    def bind(self, binding: Binding, caches: Sequence[SequenceCache]) -> None:
        (cache,) = caches
        for state, array in zip(self._states, self._arrays[cache], strict=True):
            binding.bind_input(state.past, ort_value(array))

    def after_step(self, output: Callable[[str], Array], caches: Sequence[SequenceCache]) -> None:
        self._arrays[caches[0]] = [output(state.present) for state in self._states]
