"""Runs a model piece by piece on both sides, so that one piece's weights are in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import track
from catlass_ep._tools.compare.cases import Case
from catlass_ep._tools.compare.control_flow import Call, possible_calls, steps_of
from catlass_ep._tools.compare.distance import is_empty, is_finite, worst_error
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep._tools.compare.judge import PieceRunner, Trial, Values, judge
from catlass_ep._tools.compare.outputs import Outputs
from catlass_ep._tools.compare.pieces import CutGraph, Piece, declaration, layer_of, piece_model
from catlass_ep._tools.compare.results import NodeComparison
from catlass_ep._tools.compare.sides import Side

_EXPECTED, _FOUND = "expected", "found"
# A loop may never end on values that it was not meant for.
_MOST_FORCED_ITERATIONS = 64


class _Key(NamedTuple):
    case: int
    role: str  # expected, found, or the one layer that runs on our side


@dataclass(frozen=True)
class _Stream:
    """The values of one run of a graph."""

    title: str
    values: Values
    is_forced: bool = False  # the model itself would not run this graph on these values


Streams = dict[_Key, _Stream]


class Walk:
    """Follows each case along two streams of values: the other side's, and ours.

    For a decoder, the first case also has a stream for each layer, which runs that layer on our side and the
    rest on the other. What reaches the logits is that layer's effect.

    A branch or a loop's body that no case reaches is forced: it runs on the values that were there.
    """

    def __init__(self, flat: FlatModel, ours: Side, other: Side, outputs: Outputs) -> None:
        self._flat = flat
        self._ours = ours
        self._other = other
        self._outputs = outputs
        self._runners: dict[Piece, dict[bytes, tuple[PieceRunner, PieceRunner]]] = {}
        self._loop_depth = 0
        self._reached: set[CutGraph] = set()  # by the other side's stream
        # By case, the values on which each subgraph could be forced.
        self._reserves: dict[CutGraph, Streams] = {}
        self.judged: dict[Piece, NodeComparison] = {}
        self.obstacles: dict[Piece, str] = {}  # why a piece could not be judged
        self.judged_rules: set[tuple[str, str]] = set()  # a side's title, and a rule's key

    def run(self, graph: CutGraph, cases: Sequence[Case]) -> None:
        layers = {layer_of(piece.name): None for piece in graph.our_pieces() if self._outputs.logits_name}
        keys = [_Key(index, role) for index in range(len(cases)) for role in (_EXPECTED, _FOUND)]
        keys += [_Key(0, layer) for layer in layers]
        streams = {key: _Stream(cases[key.case].title, dict(cases[key.case].feeds)) for key in keys}
        for piece in track(graph.pieces, "Comparing nodes"):
            results = self._advance(piece, streams)
            self._force_unreached()
            self._outputs.measure(
                piece,
                [results[key] for key in keys if key.role == _FOUND],
                [results[key] for key in keys if key.role == _EXPECTED],
                {layer: results[_Key(0, layer)] for layer in layers},
            )

    def _advance(self, piece: Piece, streams: Streams) -> dict[_Key, Values]:
        results = self._step_through(piece, streams) if piece.subgraphs else self._run_piece(piece, streams)
        for key, stream in streams.items():
            stream.values.update(results[key])
            for name in piece.last_uses:
                stream.values.pop(name, None)
        if not self._loop_depth:
            self._runners.clear()
        return results

    def _runners_for(self, piece: Piece, values: Values) -> tuple[PieceRunner, PieceRunner]:
        """Ours and the other side's. A value's rank may differ between cases, and between iterations."""
        types = b"".join(declaration(self._flat, n, values[n]).SerializeToString() for n in piece.inputs)
        runners = self._runners.setdefault(piece, {})
        if types not in runners:
            other = PieceRunner(self._other, piece, piece_model(self._flat, piece, values))
            runners[types] = (other.on(self._ours) if piece.record else other, other)
        return runners[types]

    def _run_piece(self, piece: Piece, streams: Streams) -> dict[_Key, Values]:
        results: dict[_Key, Values] = {}
        for key, stream in streams.items():
            ours, other = self._runners_for(piece, stream.values)
            if key.role == _FOUND or (piece.record and key.role == layer_of(piece.name)):
                results[key] = ours(stream.values)
            elif key.role != _EXPECTED and _have_same_inputs(piece, stream, streams.get(_Key(0, _EXPECTED))):
                # This stream has not reached its layer yet.
                results[key] = results[_Key(0, _EXPECTED)]
            else:
                results[key] = other(stream.values)
        for key, stream in streams.items():
            found = results.get(_Key(key.case, _FOUND), {})
            if key.role == _EXPECTED and piece.record:
                self._judge(piece, stream, results[key], worst_error(found, results[key]))
            if key.role == _EXPECTED:
                self._outputs.watch_shapes(found, results[key])
        return results

    def _judge(self, piece: Piece, stream: _Stream, expected: Values, accumulated: float) -> None:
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

    def _value(self, stream: _Stream, name: str) -> Any:
        if name and name not in stream.values:
            return self._flat.constant(name)
        return stream.values.get(name)

    def _step_through(self, piece: Piece, streams: Streams) -> dict[_Key, Values]:
        """All streams take their next step together, so that they share each inner piece's sessions."""
        node = piece.nodes[0]
        steps = {}
        for key, stream in streams.items():
            inputs = [self._value(stream, name) for name in node.input]
            steps[key] = steps_of(node, inputs)
            for call in possible_calls(node, inputs) if key.role == _EXPECTED else []:
                reserve = self._reserves.setdefault(piece.subgraphs[call.attribute], {})
                title = f"{stream.title}, forced into this {'branch' if call.iteration is None else 'loop'}"
                reserve.setdefault(key, _Stream(title, _inner_stream(piece, stream, call).values, True))
        results: dict[_Key, Values] = {}
        replies: dict[_Key, Any] = dict.fromkeys(streams)
        while replies:
            calls: dict[str, Streams] = {}
            for key, reply in replies.items():
                try:
                    call = steps[key].send(reply)
                except StopIteration as end:
                    results[key] = self._named_outputs(piece, streams[key], end.value)
                    continue
                if streams[key].is_forced and call.iteration == _MOST_FORCED_ITERATIONS:
                    raise InputError(f"{node.op_type} '{piece.name}' passes {call.iteration} iterations")
                calls.setdefault(call.attribute, {})[key] = _inner_stream(piece, streams[key], call)
            replies = {}
            for attribute, inner_streams in calls.items():
                replies |= self._run_graph(piece.subgraphs[attribute], inner_streams, node.op_type != "If")
        return {key: results[key] for key in streams}

    def _named_outputs(self, piece: Piece, stream: _Stream, outputs: list[Any] | None) -> Values:
        if outputs is None:
            return self._runners_for(piece, stream.values)[1](stream.values)
        named = dict(zip(piece.nodes[0].output, outputs, strict=False))
        return {name: named[name] for name in piece.outputs}

    def _run_graph(self, graph: CutGraph, streams: Streams, repeats: bool) -> dict[_Key, list[Any]]:
        """A graph that ``repeats`` keeps its sessions open for the next iteration."""
        if any(key.role == _EXPECTED for key in streams):
            self._reached.add(graph)
        self._loop_depth += repeats
        try:
            for piece in graph.pieces:
                self._advance(piece, streams)
        finally:
            self._loop_depth -= repeats
        return {key: [self._value(stream, name) for name in graph.outputs] for key, stream in streams.items()}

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


def _have_same_inputs(piece: Piece, first: _Stream, second: _Stream | None) -> bool:
    return second is not None and all(first.values[name] is second.values[name] for name in piece.inputs)


def _inner_stream(piece: Piece, outer: _Stream, call: Call) -> _Stream:
    values = {name: outer.values[name] for name in piece.inputs}
    values.update(zip(piece.subgraphs[call.attribute].inputs, call.inputs, strict=True))
    title = outer.title if call.iteration is None else f"{outer.title}, iteration {call.iteration}"
    return _Stream(title, values, outer.is_forced)
