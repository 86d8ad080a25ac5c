"""Runs a model piece by piece on both sides, so that one piece's weights are in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from catlass_ep._base.progress import track
from catlass_ep._tools.compare.cases import Case
from catlass_ep._tools.compare.distance import is_finite, relative_error, worst_error
from catlass_ep._tools.compare.judge import Runner, Trial, Values, judge
from catlass_ep._tools.compare.pieces import FlatModel, Piece, layer_of
from catlass_ep._tools.compare.predictions import mean_divergence
from catlass_ep._tools.compare.results import Effect, NodeComparison
from catlass_ep._tools.compare.sides import Side


@dataclass
class Walk:
    """Follows each case along two streams of values: the other side's, and ours.

    With ``logits_name``, the first case also forks a stream at each layer, which runs that layer on our side
    and the rest on the other. What reaches the logits is that layer's effect.
    """

    flat: FlatModel
    ours: Side
    other: Side
    logits_name: str | None
    nodes: list[NodeComparison] = field(default_factory=list)
    output_errors: dict[str, float] = field(default_factory=dict)
    effects: list[Effect] = field(default_factory=list)
    not_finite: list[str] = field(default_factory=list)  # outputs, at the end of our stream
    divergence: float = 0.0  # of the logits at the end of the two streams, in the worst case

    def run(self, pieces: Sequence[Piece], cases: Sequence[Case]) -> None:
        self._titles = [case.title for case in cases]
        self._expected, self._found = ([dict(case.feeds) for case in cases] for _ in range(2))
        self._forks: dict[str, Values] = {}
        for piece in track(pieces, "Comparing nodes"):
            self._step(piece)
            for values in [*self._expected, *self._found, *self._forks.values()]:
                for name in piece.last_uses:
                    values.pop(name, None)
        self.effects.sort(key=lambda effect: -effect.kl)

    def _step(self, piece: Piece) -> None:
        other = Runner(self.other, piece, self.flat.piece_model(piece, self._expected[0]))
        ours = other.on(self.ours) if piece.record else other
        expected = [other(values) for values in self._expected]
        found = [ours(values) for values in self._found]
        layer = layer_of(piece.record.name) if piece.record else None
        if piece.record:
            trials = [
                Trial(title, x, ours(x), y)
                for title, x, y in zip(self._titles, self._expected, expected, strict=True)
            ]
            self.nodes.append(judge(ours, other, trials, max(map(worst_error, found, expected))))
        if layer and self.logits_name:
            self._forks.setdefault(layer, dict(self._expected[0]))
        if self._forks:
            self._advance_forks(piece, ours, other, layer, expected[0])
        outputs = [name for name in piece.outputs if name in self.flat.output_names]
        if self.logits_name and not piece.record:
            # The CPU provider may leave anything in a cache's unused slots.
            outputs = [name for name in outputs if name == self.logits_name]
        for name in outputs:
            self.output_errors[name] = max(
                relative_error(y[name], e[name]) for y, e in zip(found, expected, strict=True)
            )
            self.not_finite += [name] * (not all(is_finite(y[name]) for y in found))
            if name == self.logits_name:
                self.divergence = max(
                    mean_divergence(y[name], e[name]) for y, e in zip(found, expected, strict=True)
                )
        for values, new in zip(self._expected + self._found, expected + found, strict=True):
            values.update(new)

    def _advance_forks(
        self, piece: Piece, ours: Runner, other: Runner, layer: str | None, expected: Values
    ) -> None:
        for forked, values in self._forks.items():
            values.update((ours if forked == layer else other)(values))
            if self.logits_name and self.logits_name in expected:
                kl = mean_divergence(values[self.logits_name], expected[self.logits_name])
                self.effects.append(Effect(forked, "", kl))
            for name in piece.last_uses:
                values.pop(name, None)
