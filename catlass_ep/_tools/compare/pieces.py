"""Cuts a model into pieces that run alone: each of our nodes, and the stretches between them."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from catlass_ep._base.arrays import dtype_of
from catlass_ep._base.graph_files import nested_graphs, nested_nodes, subgraphs_of
from catlass_ep._provider.records import NodeRecord
from catlass_ep._tools.compare.control_flow import can_step_through
from catlass_ep._tools.compare.flat_model import FlatModel

_LAYER = re.compile(r"(?<![A-Za-z])(?:layers?|h|blocks?)[./_](\d+)")
OUTSIDE_LAYERS = "outside"


def layer_of(name: str) -> str:
    found = _LAYER.search(name)
    return found[1] if found else OUTSIDE_LAYERS


class EmptySequence(list[Any]):
    """Keeps the type of its elements, which a plain empty list would lose."""

    def __init__(self, ort_type: str) -> None:
        self.dtype = dtype_of(ort_type.removeprefix("seq(").removesuffix(")"))


@dataclass(eq=False)
class Piece:
    nodes: list[onnx.NodeProto]
    record: NodeRecord | None = None  # of the node whose kernel runs it; None on the CPU provider
    node_count: int = 0  # of the nodes whose work that kernel does
    place: str = ""  # that of its graph
    # For an If, a Loop or a Scan with our nodes inside, by attribute.
    subgraphs: "dict[str, CutGraph]" = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    last_uses: list[str] = field(default_factory=list)  # values that no later piece reads

    @property
    def name(self) -> str:
        if self.record:
            return self.record.label
        return str(self.nodes[0].name or self.nodes[0].output[0])


@dataclass(eq=False)
class CutGraph:
    """The main graph or a subgraph, as pieces in the order in which they run."""

    inputs: list[str]
    outputs: list[str]
    pieces: list[Piece]

    def our_pieces(self) -> list[Piece]:
        """Those that a kernel of ours runs, in subgraphs too."""
        found = []
        for piece in self.pieces:
            found += [piece] if piece.record else []
            found += [inner for graph in piece.subgraphs.values() for inner in graph.our_pieces()]
        return found


class Cutter:
    def __init__(self, flat: FlatModel, records: Sequence[NodeRecord]) -> None:
        self._flat = flat
        self._records = {record.output: record for record in records}
        # Nodes that onnxruntime adds to both branches may share a record, which `explain` counts once.
        self._counted: set[str] = set()
        # Our nodes that cannot be judged alone, each with the reason.
        self.left_out: list[tuple[Piece, str]] = []

    def cut(self, fed: Collection[str]) -> CutGraph:
        graph = self._cut(self._flat.proto.graph, set(fed), "")
        known = {piece.record for piece in [*graph.our_pieces(), *(piece for piece, _ in self.left_out)]}
        for record in self._records.values():
            if record.kernel and record not in known:
                self.left_out.append((Piece([], record, 1), "the CPU provider has no such node"))
        return graph

    def _cut(self, graph: onnx.GraphProto, available: set[str], place: str) -> CutGraph:
        pieces = self._grouped(list(graph.node), place)
        for piece in pieces:
            piece.inputs = [name for name in _names_read(piece.nodes) if name in available]
            if not piece.record:
                self._cut_subgraphs(piece)
            available.update(name for node in piece.nodes for name in node.output if name)
        outputs = [value.name for value in graph.output]
        # The main graph's outputs are measured at once and dropped, but a subgraph must hand its own over.
        needed = set(outputs if place else [])
        for piece in reversed(pieces):
            made = [name for node in piece.nodes for name in node.output]
            piece.outputs = [name for name in made if name in needed or name in outputs]
            if piece.outputs:
                piece.last_uses = [name for name in piece.inputs + piece.outputs if name not in needed]
                needed.update(piece.inputs)
            else:
                self._leave_out(CutGraph([], [], [piece]), "nothing reads its result")
        inputs = [value.name for value in graph.input]
        return CutGraph(inputs, outputs, [piece for piece in pieces if piece.outputs])

    def _cut_subgraphs(self, piece: Piece) -> None:
        node = piece.nodes[0]
        if not self._holds_our_nodes(node):
            return
        for attribute, graph in subgraphs_of(node).items():
            place = f"the {attribute.replace('_', ' ')} of {node.op_type} '{piece.name}'"
            place += f" in {piece.place}" if piece.place else ""
            inner = self._cut(graph, {*piece.inputs, *(value.name for value in graph.input)}, place)
            if can_step_through(node):
                piece.subgraphs[attribute] = inner
            else:
                self._leave_out(inner, f"compare cannot step through this {node.op_type}")

    def _leave_out(self, graph: CutGraph, reason: str) -> None:
        self.left_out += [(piece, reason) for piece in graph.our_pieces()]

    def _record_of(self, node: onnx.NodeProto) -> NodeRecord | None:
        return self._records.get(node.output[0]) if node.output else None

    def _holds_our_nodes(self, node: onnx.NodeProto) -> bool:
        inner_nodes = (inner for graph in nested_graphs(node) for inner in graph.node)
        return any(record and record.kernel for record in map(self._record_of, inner_nodes))

    def _owners(self, nodes: list[onnx.NodeProto]) -> list[NodeRecord | None]:
        """For each node, the record of the node whose kernel does its work."""
        records = [self._record_of(node) for node in nodes]
        mains = {record.label: record for record in records if record and record.kernel}
        return [record and (record if record.kernel else mains.get(record.fused_into)) for record in records]

    def _grouped(self, nodes: list[onnx.NodeProto], place: str) -> list[Piece]:
        owners = self._owners(nodes)
        last = {owner: index for index, owner in enumerate(owners)}
        groups = {owner: Piece([], owner, place=place) for owner in last if owner}
        # A node that only asks for the shape of a value inside a fused group must run with that group.
        inside: dict[str, NodeRecord] = {}
        pieces: list[Piece] = []
        stretch = None
        for index, node in enumerate(nodes):
            open_groups = (
                inside[name] for name in node.input if name in inside and last[inside[name]] > index
            )
            if owner := owners[index] or next(open_groups, None):
                inside |= dict.fromkeys(filter(None, node.output), owner)
                groups[owner].nodes.append(node)
                if owners[index] and node.output[0] not in self._counted:
                    self._counted.add(node.output[0])
                    groups[owner].node_count += 1
                if index == last[owner]:
                    pieces.append(groups[owner])
            elif self._holds_our_nodes(node):
                pieces.append(Piece([node], place=place))
            elif pieces and pieces[-1] is stretch:
                pieces[-1].nodes.append(node)
            else:
                stretch = Piece([node], place=place)
                pieces.append(stretch)
        return pieces


def _names_read(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    names = []
    for node in nested_nodes(*nodes):
        names += [*node.input, *(value.name for attribute in node.attribute for value in attribute.g.output)]
    return list(dict.fromkeys(names))


def piece_model(flat: FlatModel, piece: Piece, values: Mapping[str, Any]) -> onnx.ModelProto:
    """Inputs take their types and ranks from ``values``."""
    graph = onnx.GraphProto(name="piece", node=piece.nodes)
    graph.input.extend(declaration(flat, name, values[name]) for name in piece.inputs)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in piece.outputs)
    present = {
        *piece.inputs,
        *(tensor.name for inner in nested_graphs(*piece.nodes) for tensor in inner.initializer),
    }
    used = [name for name in _names_read(piece.nodes) if name not in present]
    graph.initializer.extend(flat.constants[name] for name in used if name in flat.constants)
    calls = {(node.op_type, node.overload) for node in nested_nodes(*piece.nodes)}
    functions = [function for function in flat.proto.functions if (function.name, function.overload) in calls]
    # From version 4 on, an initializer need not be an input too.
    version = max(flat.proto.ir_version, 4)
    return onnx.ModelProto(
        ir_version=version, opset_import=flat.proto.opset_import, graph=graph, functions=functions
    )


def declaration(flat: FlatModel, name: str, value: Any) -> onnx.ValueInfoProto:
    if name in flat.input_types:
        return flat.input_types[name]
    is_sequence = isinstance(value, list)
    if isinstance(value, EmptySequence):
        example = np.empty(0, value.dtype)
    else:
        example = np.asarray(value[0] if is_sequence and value else value)
    kind = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    if is_sequence:
        return onnx.helper.make_tensor_sequence_value_info(name, kind, None)
    # We take some nodes only if the length of an input's rows is known.
    is_fixed = example.ndim and flat.row_lengths.get(name) == example.shape[-1]
    dims = [*[None] * (example.ndim - 1), example.shape[-1]] if is_fixed else [None] * example.ndim
    return onnx.helper.make_tensor_value_info(name, kind, dims)
