"""Judges each piece of a model on its way through it."""

from collections.abc import Sequence
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import track
from catlass_ep._tools.compare.cases import Case
from catlass_ep._tools.compare.control_flow import possible_calls
from catlass_ep._tools.compare.distance import is_empty, is_finite, worst_error
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep._tools.compare.judge import judge
from catlass_ep._tools.compare.outputs import Outputs
from catlass_ep._tools.compare.pieces import CutGraph, Piece, layer_of
from catlass_ep._tools.compare.results import NodeComparison
from catlass_ep._tools.compare.runner import Trial, Values
from catlass_ep._tools.compare.sides import Side
from catlass_ep._tools.compare.streams import EXPECTED, FOUND, Key, Stream, Streams, StreamWalk, inner_stream


class Walk(StreamWalk):
    """Follows each case along the expected and the found stream.

    For a decoder, the first case also has a stream for each layer.

    A branch or a loop's body that no case reaches is forced: it runs on the values that were there.
    """

    def __init__(self, flat: FlatModel, ours: Side, other: Side, outputs: Outputs) -> None:
        super().__init__(flat, ours, other)
        self._outputs = outputs
        self._reached: set[CutGraph] = set()  # by the other side's stream
        # By case, the values on which each subgraph could be forced.
        self._reserves: dict[CutGraph, Streams] = {}
        self.judged: dict[Piece, NodeComparison] = {}
        self.obstacles: dict[Piece, str] = {}  # why a piece could not be judged
        self.judged_rules: set[tuple[str, str]] = set()  # a side's title, and a rule's key

    def run(self, graph: CutGraph, cases: Sequence[Case]) -> None:
        layers = {layer_of(piece.name): None for piece in graph.our_pieces() if self._outputs.logits_name}
        keys = [Key(index, role) for index in range(len(cases)) for role in (EXPECTED, FOUND)]
        keys += [Key(0, layer) for layer in layers]
        streams = {key: Stream(cases[key.case].title, dict(cases[key.case].feeds)) for key in keys}
        for piece in track(graph.pieces, "Comparing nodes"):
            results = self._advance(piece, streams)
            self._force_unreached()
            self._outputs.measure(
                piece,
                [results[key] for key in keys if key.role == FOUND],
                [results[key] for key in keys if key.role == EXPECTED],
                {layer: results[Key(0, layer)] for layer in layers},
            )

    def _part_of(self, piece: Piece) -> str:
        return layer_of(piece.name)

    def _run_piece(self, piece: Piece, streams: Streams) -> dict[Key, Values]:
        results = super()._run_piece(piece, streams)
        for key, stream in streams.items():
            found = results.get(Key(key.case, FOUND), {})
            if key.role == EXPECTED and piece.record:
                self._judge(piece, stream, results[key], worst_error(found, results[key]))
            if key.role == EXPECTED:
                self._outputs.watch_shapes(found, results[key])
        return results

    def _judge(self, piece: Piece, stream: Stream, expected: Values, accumulated: float) -> None:
        ours, other = self._runners_for(piece, stream.values)
        if ours.refusal:
            self.obstacles[piece] = ours.refusal
            return
        if stream.is_forced and not all(map(is_finite, expected.values())):
            self.obstacles[piece] = "no input reaches it, and when it is forced, its result is not finite"
            return
        trial = Trial(stream.title, stream.values, ours(stream.values), expected)
        if all(map(is_empty, [*trial.found.values(), *expected.values()])):
            self.obstacles[piece] = "its results were empty"
            return
        result = judge(ours, other, trial, accumulated)
        self.judged[piece] = self.judged[piece].joined(result) if piece in self.judged else result
        self.judged_rules |= {
            (runner.side.title, key) for runner in (ours, other) for key in runner.obeyed_rules
        }

    def _step_through(self, piece: Piece, streams: Streams) -> dict[Key, Values]:
        expected = {key: stream for key, stream in streams.items() if key.role == EXPECTED}
        for key, stream in expected.items():
            for call in possible_calls(piece.nodes[0], self._inputs_of(piece, stream)):
                reserve = self._reserves.setdefault(piece.subgraphs[call.attribute], {})
                title = f"{stream.title}, forced into this {'branch' if call.iteration is None else 'loop'}"
                reserve.setdefault(key, Stream(title, inner_stream(piece, stream, call).values, True))
        return super()._step_through(piece, streams)

    def _run_graph(self, graph: CutGraph, streams: Streams, repeats: bool) -> dict[Key, list[Any]]:
        if any(key.role == EXPECTED for key in streams):
            self._reached.add(graph)
        return super()._run_graph(graph, streams, repeats)

    def _force_unreached(self) -> None:
        """Outer graphs come first, since forcing one may reach the graphs inside it."""
        while self._reserves:
            graph = next(iter(self._reserves))
            streams = self._reserves.pop(graph)
            if graph in self._reached:
                continue
            for key, stream in streams.items():
                try:
                    self._run_graph(graph, {key: stream}, repeats=False)
                except InputError as error:
                    for piece in graph.our_pieces():
                        self.obstacles.setdefault(
                            piece, f"no input reaches it, and forcing it fails: {error}"
                        )
