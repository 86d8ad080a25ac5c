"""Runs a model piece by piece, so that one piece's weights are in memory at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from catlass_ep._base.errors import InputError
from catlass_ep._tools.compare.control_flow import Call, steps_of
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep._tools.compare.pieces import CutGraph, Piece, declaration, piece_model
from catlass_ep._tools.compare.runner import PieceRunner, Values
from catlass_ep._tools.compare.sides import Side

EXPECTED = "expected"
FOUND = "found"
# A loop may never end on values that it was not meant for.
_MOST_FORCED_ITERATIONS = 64


class Key(NamedTuple):
    case: int
    role: str  # expected, found, or the one part of the model that runs on our side


@dataclass(frozen=True)
class Stream:
    """The values of one run of a graph."""

    title: str
    values: Values
    is_forced: bool = False  # the model itself would not run this graph on these values


Streams = dict[Key, Stream]


class StreamWalk(ABC):
    """Takes several streams through a model together, so that they share each piece's sessions.

    The expected stream runs on the other side, and the found one on ours. Any other stream runs one part of
    the model on our side and the rest on the other. What reaches its outputs is that part's effect.
    """

    def __init__(self, flat: FlatModel, ours: Side, other: Side) -> None:
        self._flat = flat
        self._ours = ours
        self._other = other
        self._runners: dict[Piece, dict[bytes, tuple[PieceRunner, PieceRunner]]] = {}
        self._loop_depth = 0

    @abstractmethod
    def _part_of(self, piece: Piece) -> str:
        """The role of the stream that runs this piece on our side."""

    def _advance(self, piece: Piece, streams: Streams) -> dict[Key, Values]:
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

    def _run_piece(self, piece: Piece, streams: Streams) -> dict[Key, Values]:
        results: dict[Key, Values] = {}
        for key, stream in streams.items():
            ours, other = self._runners_for(piece, stream.values)
            expected = Key(key.case, EXPECTED)
            if key.role == FOUND or (piece.record and key.role == self._part_of(piece)):
                results[key] = ours(stream.values)
            elif key.role != EXPECTED and _have_same_inputs(piece, stream, streams.get(expected)):
                # This stream has not reached its part yet.
                results[key] = results[expected]
            else:
                results[key] = other(stream.values)
        return results

    def _value(self, stream: Stream, name: str) -> Any:
        if name and name not in stream.values:
            return self._flat.constant(name)
        return stream.values.get(name)

    def _inputs_of(self, piece: Piece, stream: Stream) -> list[Any]:
        return [self._value(stream, name) for name in piece.nodes[0].input]

    def _step_through(self, piece: Piece, streams: Streams) -> dict[Key, Values]:
        """Runs an If, a Loop or a Scan. All streams take their next step together."""
        node = piece.nodes[0]
        steps = {key: steps_of(node, self._inputs_of(piece, stream)) for key, stream in streams.items()}
        results: dict[Key, Values] = {}
        replies: dict[Key, Any] = dict.fromkeys(streams)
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
                calls.setdefault(call.attribute, {})[key] = inner_stream(piece, streams[key], call)
            replies = {}
            for attribute, inner_streams in calls.items():
                replies |= self._run_graph(piece.subgraphs[attribute], inner_streams, node.op_type != "If")
        return {key: results[key] for key in streams}

    def _named_outputs(self, piece: Piece, stream: Stream, outputs: list[Any] | None) -> Values:
        if outputs is None:
            return self._runners_for(piece, stream.values)[1](stream.values)
        named = dict(zip(piece.nodes[0].output, outputs, strict=False))
        return {name: named[name] for name in piece.outputs}

    def _run_graph(self, graph: CutGraph, streams: Streams, repeats: bool) -> dict[Key, list[Any]]:
        """A graph that ``repeats`` keeps its sessions open for the next iteration."""
        self._loop_depth += repeats
        try:
            for piece in graph.pieces:
                self._advance(piece, streams)
        finally:
            self._loop_depth -= repeats
        return {key: [self._value(stream, name) for name in graph.outputs] for key, stream in streams.items()}


def _have_same_inputs(piece: Piece, first: Stream, second: Stream | None) -> bool:
    return second is not None and all(first.values[name] is second.values[name] for name in piece.inputs)


def inner_stream(piece: Piece, outer: Stream, call: Call) -> Stream:
    values = {name: outer.values[name] for name in piece.inputs}
    values.update(zip(piece.subgraphs[call.attribute].inputs, call.inputs, strict=True))
    title = outer.title if call.iteration is None else f"{outer.title}, iteration {call.iteration}"
    return Stream(title, values, outer.is_forced)
