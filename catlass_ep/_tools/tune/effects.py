"""What each part's rounding alone costs the model's outputs."""

from collections.abc import Sequence

from catlass_ep._base.progress import track
from catlass_ep._tools.compare.distance import overall_error
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep._tools.compare.pieces import CutGraph, Piece
from catlass_ep._tools.compare.sides import Side
from catlass_ep._tools.compare.streams import EXPECTED, Key, Stream, StreamWalk
from catlass_ep._tools.feeds import Feeds
from catlass_ep._tools.tune.parts import Part


class EffectWalk(StreamWalk):
    """Has a stream for each part. That costs half a run, where a session for each would cost an opening."""

    def __init__(self, flat: FlatModel, rounded: Side, stored: Side, parts: Sequence[Part]) -> None:
        super().__init__(flat, rounded, stored)
        self._parts = {str(index): part for index, part in enumerate(parts)}
        self._roles = {label: role for role, part in self._parts.items() for label in part.members}

    def _part_of(self, piece: Piece) -> str:
        return self._roles.get(piece.name, "")

    def run(self, graph: CutGraph, inputs: Sequence[Feeds]) -> dict[Part, float]:
        """The error of the worst output, on the worst of the inputs."""
        streams = {
            Key(case, role): Stream("the given inputs", dict(feeds))
            for case, feeds in enumerate(inputs)
            for role in (EXPECTED, *self._parts)
        }
        effects = dict.fromkeys(self._parts.values(), 0.0)
        for piece in track(graph.pieces, f"Trying {self._ours.title}"):
            results = self._advance(piece, streams)
            names = [name for name in piece.outputs if name in self._flat.output_names]
            for key, values in results.items():
                if key.role == EXPECTED:
                    continue
                expected = results[Key(key.case, EXPECTED)]
                errors = [overall_error(values[name], expected[name]) for name in names]
                part = self._parts[key.role]
                effects[part] = max([effects[part], *errors])
        return effects
