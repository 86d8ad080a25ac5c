"""The inputs that recurrent layers save for a step's guesses. The next run adds those that were right."""

from collections.abc import Mapping, Sequence

import numpy as np

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.states.memory import ZeroedArrays
from catlass_ep._model.graph_names import ACCEPTED, GUESS_COUNTS, guesses_of
from catlass_ep._model.states import DeclaredState

# Slots come in multiples of this, so that their number seldom has to grow. They take memory only once used.
_SLOTS = 16


def guess_widths(runner: Runner, states: Sequence[DeclaredState]) -> dict[DeclaredState, int]:
    """How many floats each state saves for a guess. Empty for a graph that takes guesses into its states."""
    if not runner.saves_guesses:
        return {}
    return {state: runner.input_shapes[guesses_of(state.past)][-1] for state in states}


class SavedGuesses:
    """One batch's tensors. ``accepted`` has, for each sequence, the rows that each state starts with."""

    def __init__(
        self, widths: Mapping[DeclaredState, int], accepted: Sequence[Sequence[Array]], min_slots: int
    ) -> None:
        self._states = list(widths)
        self.slots = (min_slots // _SLOTS + 1) * _SLOTS
        shapes = [(len(accepted), self.slots, width) for width in widths.values()]
        self.arrays = ZeroedArrays([(shape, np.dtype(np.float32)) for shape in shapes]).arrays
        for sequence, rows_by_state in enumerate(accepted):
            for array, rows in zip(self.arrays, rows_by_state, strict=False):
                array[sequence, : len(rows)] = rows
        self.counts = np.zeros(len(accepted), np.int64)
        self._accepted = np.zeros((len(accepted), self.slots), np.int64)

    def describe_step(self, counts: Sequence[int], accepted: Sequence[Sequence[int]]) -> None:
        """For each sequence: how many of its new tokens are guesses, and which slots come before them."""
        self.counts[:] = counts
        self._accepted.fill(0)
        for sequence, slots in enumerate(accepted):
            for slot in slots:
                self._accepted[sequence, slot] = 1

    def bind(self, binding: Binding) -> None:
        binding.bind_input(GUESS_COUNTS, ort_value(self.counts))
        binding.bind_input(ACCEPTED, ort_value(self._accepted))
        for state, array in zip(self._states, self.arrays, strict=True):
            value = ort_value(array)
            binding.bind_input(guesses_of(state.past), value)
            binding.bind_output(guesses_of(state.present), value)
