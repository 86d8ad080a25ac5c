"""How far the model's outputs are apart at the end of a walk's streams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from catlass_ep._tools.compare.distance import is_finite, overall_error, relative_error
from catlass_ep._tools.compare.pieces import Piece
from catlass_ep._tools.compare.predictions import mean_divergence
from catlass_ep._tools.compare.results import Effect, ShapeDifference
from catlass_ep._tools.compare.runner import Values


@dataclass
class Outputs:
    names: Sequence[str]
    logits_name: str | None  # for a decoder
    whole_runs: Sequence[Values] = ()  # for each case, our outputs when the model runs in one piece
    errors: dict[str, float] = field(default_factory=dict)  # of our stream, against the other side's
    whole_errors: dict[str, float] = field(default_factory=dict)  # of the whole runs, against our stream
    # Of the whole runs, against the other side's stream, and over all of an output's elements.
    overall_errors: dict[str, float] = field(default_factory=dict)
    shape_differences: list[ShapeDifference] = field(default_factory=list)
    not_finite: list[str] = field(default_factory=list)  # in our stream
    effects: list[Effect] = field(default_factory=list)
    divergence: float = 0.0  # of the two streams' logits, in the worst case
    _first_other_shape: str = ""

    def watch_shapes(self, found: Values, expected: Values) -> None:
        """Remembers the first value whose shape differs between the two streams."""
        differing = (name for name in found if _shape(found[name]) != _shape(expected[name]))
        self._first_other_shape = self._first_other_shape or next(differing, "")

    def measure(
        self,
        piece: Piece,
        found: Sequence[Values],
        expected: Sequence[Values],
        by_layer: Mapping[str, Values],
    ) -> None:
        """Takes a piece's results in each case, and in the first case with only one layer on our side."""
        names = [name for name in piece.outputs if name in self.names]
        if self.logits_name and not piece.record:
            # The CPU provider may leave anything in a cache's unused slots.
            names = [name for name in names if name == self.logits_name]
        for name in names:
            pairs = [(y[name], e[name]) for y, e in zip(found, expected, strict=True)]
            self.errors[name] = max(relative_error(y, e) for y, e in pairs)
            if self.whole_runs:
                wholes = [run[name] for run in self.whole_runs]
                self.whole_errors[name] = max(map(relative_error, wholes, (y for y, _ in pairs)))
                self.overall_errors[name] = max(map(overall_error, wholes, (e for _, e in pairs)))
            if not all(is_finite(y) for y, _ in pairs):
                self.not_finite.append(name)
            if shapes := [(_shape(y), _shape(e)) for y, e in pairs if _shape(y) != _shape(e)]:
                self.shape_differences.append(
                    ShapeDifference(name, *shapes[0], self._first_other_shape or name)
                )
            if name == self.logits_name:
                self.divergence = max(mean_divergence(y, e) for y, e in pairs)
                effects = [
                    Effect(layer, "", mean_divergence(values[name], expected[0][name]))
                    for layer, values in by_layer.items()
                ]
                self.effects = sorted(effects, key=lambda effect: -effect.kl)


def _shape(value: Any) -> list[int]:
    """A sequence's shape is its length."""
    return [len(value)] if isinstance(value, list) else list(np.shape(value))
