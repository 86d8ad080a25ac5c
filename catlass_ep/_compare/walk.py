"""Runs a model piece by piece on both sides, so that one piece's weights are in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from catlass_ep._compare.distance import relative_error, worst_error
from catlass_ep._compare.judge import Runner, Trial, Values, judge
from catlass_ep._compare.pieces import FlatModel, Piece, layer_of
from catlass_ep._compare.results import Effect, NodeComparison, bounded
from catlass_ep._compare.sides import Side
from catlass_ep._divergence import divergences, log_softmax
from catlass_ep._progress import track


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

    def run(self, pieces: Sequence[Piece], cases: Sequence[Values]) -> None:
        self._expected, self._found = [dict(case) for case in cases], [dict(case) for case in cases]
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
            trials = [Trial(x, ours(x), y) for x, y in zip(self._expected, expected, strict=True)]
            self.nodes.append(judge(ours, other, trials, max(map(worst_error, found, expected))))
        if layer and self.logits_name:
            self._forks.setdefault(layer, dict(self._expected[0]))
        if self._forks:
            self._advance_forks(piece, ours, other, layer, expected[0])
        for name in (name for name in piece.outputs if name in self.flat.output_names):
            self.output_errors[name] = max(
                relative_error(y[name], e[name]) for y, e in zip(found, expected, strict=True)
            )
        for values, new in zip(self._expected + self._found, expected + found, strict=True):
            values.update(new)

    def _advance_forks(
        self, piece: Piece, ours: Runner, other: Runner, layer: str | None, expected: Values
    ) -> None:
        truth = log_softmax(expected[self.logits_name]) if self.logits_name in expected else None
        for forked, values in self._forks.items():
            values.update((ours if forked == layer else other)(values))
            if truth is not None and self.logits_name:
                kl = divergences(truth, log_softmax(values[self.logits_name])).mean()
                self.effects.append(Effect(forked, "", bounded(kl)))
            for name in piece.last_uses:
                values.pop(name, None)
