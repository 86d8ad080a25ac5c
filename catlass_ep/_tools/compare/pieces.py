"""Cuts a model into pieces that run alone: each of our nodes, and the stretches between them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from catlass_ep._base.errors import InputError
from catlass_ep._base.graph_files import load_graph
from catlass_ep._provider.session import NodeRecord, create_session, quiet_session_options
from catlass_ep.custom_ops import DOMAIN

_LAYER = re.compile(r"(?<![A-Za-z])(?:layers?|h|blocks?)[./_](\d+)")
OUTSIDE_LAYERS = "outside"


def layer_of(name: str) -> str:
    found = _LAYER.search(name)
    return found[1] if found else OUTSIDE_LAYERS


@dataclass
class Piece:
    nodes: list[onnx.NodeProto]
    record: NodeRecord | None = None  # of the node whose kernel runs it; None on the CPU provider
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    last_uses: list[str] = field(default_factory=list)  # values that no later piece reads


def _inner_nodes(*nodes: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The nodes, and all in their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in [attribute.g, *attribute.graphs]:
                yield from _inner_nodes(*graph.node)


def _our_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in _inner_nodes(*model.graph.node) if node.domain == DOMAIN]


def _drop_repeated_constants(model: onnx.ModelProto) -> None:
    """onnxruntime 1.25 saves a subgraph's constants twice, and then refuses its own file."""
    for node in _inner_nodes(*model.graph.node):
        for constants in (attribute.g.initializer for attribute in node.attribute if attribute.HasField("g")):
            del constants[: len(constants) - len({tensor.name for tensor in constants})]


def _names_read(nodes: Sequence[onnx.NodeProto]) -> list[str]:
    names = []
    for node in _inner_nodes(*nodes):
        names += [*node.input, *(value.name for attribute in node.attribute for value in attribute.g.output)]
    return list(dict.fromkeys(names))


class FlatModel:
    """A model as the provider sees it, after onnxruntime's basic optimizations, with its weights on disk."""

    def __init__(self, source: str | bytes, scratch: Path) -> None:
        self.folder = scratch
        sess_options = quiet_session_options()
        sess_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        sess_options.optimized_model_filepath = str(scratch / "flat.onnx")
        sess_options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "flat.data"
        )
        sess_options.add_session_config_entry("session.disable_prepacking", "1")
        # Without this provider, our own nodes would be inlined and half-precision ones wrapped in casts.
        create_session(source, None, sess_options)
        self.proto = onnx.load(scratch / "flat.onnx", load_external_data=False)
        _drop_repeated_constants(self.proto)
        self._restore_bodies(source)
        self.constants = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        self.output_names = [value.name for value in self.proto.graph.output]
        self._types: dict[str, onnx.ValueInfoProto] = {value.name: value for value in self.proto.graph.input}
        shapes = {value.name: value.type.tensor_type.shape.dim for value in self.proto.graph.value_info}
        self._row_lengths = {name: dims[-1].dim_value for name, dims in shapes.items() if dims}

    def _restore_bodies(self, source: str | bytes) -> None:
        """onnxruntime drops the functions of ops that it has kernels for, and an old one their overloads."""
        if not (nodes := _our_nodes(self.proto)):
            return
        original = load_graph(source)
        del self.proto.functions[:]
        self.proto.functions.extend(original.functions)
        originals = _our_nodes(original)
        by_output = {node.output[0]: node.overload for node in originals}
        by_name = {node.name: node.overload for node in originals if node.name}
        for node in nodes:
            node.overload = node.overload or by_output.get(node.output[0], by_name.get(node.name, ""))

    def cut(self, records: Sequence[NodeRecord], fed: set[str]) -> list[Piece]:
        ran = {record.output: record for record in records if record.runs}
        mains = {record.name or record.output: record for record in ran.values()}
        owners = {
            record.output: mains.get(record.fused_into) for record in records if record.fused_into
        } | ran
        nodes = list(self.proto.graph.node)
        # An If or a Loop counts as ours, whole, if one of our kernels ran inside it.
        owner_of = [
            next(filter(None, (owners.get(n.output[0]) for n in _inner_nodes(node) if n.output)), None)
            for node in nodes
        ]
        members: dict[NodeRecord | None, list[onnx.NodeProto]] = {}
        last = {owner: index for index, owner in enumerate(owner_of)}
        # A node that only asks for the shape of a value inside a fused group must run with that group.
        inside: dict[str, NodeRecord] = {}
        for index, node in enumerate(nodes):
            open_groups = (
                inside[name] for name in node.input if name in inside and last[inside[name]] > index
            )
            if owner := owner_of[index] or next(open_groups, None):
                owner_of[index] = owner
                inside |= dict.fromkeys(filter(None, node.output), owner)
        made = {name for node in _inner_nodes(*nodes) for name in node.output}
        if lost := [record for record in ran.values() if record.output not in made]:
            raise InputError(
                f"cannot compare {lost[0].op_type} '{lost[0].name}': the CPU provider has no such node"
            )
        pieces: list[Piece] = []
        for index, (node, owner) in enumerate(zip(nodes, owner_of, strict=True)):
            if owner:
                members.setdefault(owner, []).append(node)
                if index == last[owner]:
                    pieces.append(Piece(members[owner], owner))
            elif pieces and pieces[-1].record is None:
                pieces[-1].nodes.append(node)
            else:
                pieces.append(Piece([node]))
        self._connect(pieces, fed)
        return [piece for piece in pieces if piece.outputs]

    def _connect(self, pieces: list[Piece], fed: set[str]) -> None:
        available = set(fed)
        for piece in pieces:
            piece.inputs = [name for name in _names_read(piece.nodes) if name in available]
            available.update(name for node in piece.nodes for name in node.output if name)
        needed: set[str] = set()
        for piece in reversed(pieces):
            made = [name for node in piece.nodes for name in node.output]
            piece.outputs = [name for name in made if name in needed or name in self.output_names]
            if piece.outputs:
                piece.last_uses = [name for name in piece.inputs + piece.outputs if name not in needed]
                needed.update(piece.inputs)

    def piece_model(self, piece: Piece, values: Mapping[str, Any]) -> onnx.ModelProto:
        """Inputs take their types and ranks from ``values``."""
        graph = onnx.GraphProto(name="piece", node=piece.nodes)
        graph.input.extend(self._declare(name, values[name]) for name in piece.inputs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in piece.outputs)
        used = [name for name in _names_read(piece.nodes) if name not in piece.inputs]
        graph.initializer.extend(self.constants[name] for name in used if name in self.constants)
        calls = {(node.op_type, node.overload) for node in _inner_nodes(*piece.nodes)}
        functions = [
            function for function in self.proto.functions if (function.name, function.overload) in calls
        ]
        # From version 4 on, an initializer need not be an input too.
        version = max(self.proto.ir_version, 4)
        return onnx.ModelProto(
            ir_version=version, opset_import=self.proto.opset_import, graph=graph, functions=functions
        )

    def _declare(self, name: str, value: Any) -> onnx.ValueInfoProto:
        if name in self._types:
            return self._types[name]
        is_sequence = isinstance(value, list)
        example = np.asarray(value[0] if is_sequence and value else value)
        kind = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
        if is_sequence:
            return onnx.helper.make_tensor_sequence_value_info(name, kind, None)
        # We take some nodes only if the length of an input's rows is known.
        is_fixed = example.ndim and self._row_lengths.get(name) == example.shape[-1]
        dims = [*[None] * (example.ndim - 1), example.shape[-1]] if is_fixed else [None] * example.ndim
        return onnx.helper.make_tensor_value_info(name, kind, dims)
