"""Hands our own nodes to the CPU provider, as their function bodies."""

from pathlib import Path

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError

from catlass_ep import _native
from catlass_ep._base.cache import WEIGHTS_FOLDER_KEY
from catlass_ep._base.errors import InputError
from catlass_ep._base.graph_files import (
    load_graph,
    nested_nodes,
    subgraphs_of,
    weights_folder,
)
from catlass_ep._provider.options import INLINED_MARK
from catlass_ep.custom_ops import DOMAIN


def inline_for_cpu_ep(
    source: str | bytes,
    label: str,
    rules: dict[str, str],
    provider_options: dict[str, str],
    sess_options: ort.SessionOptions,
) -> str | bytes:
    """Returns the model to open, and adds to the two sets of options whatever it needs."""
    try:
        model = load_graph(source)
    except DecodeError as error:
        raise InputError(f"{label} is no ONNX model: {error}") from None
    bodies = {
        (function.name, function.overload): function
        for function in model.functions
        if function.domain == DOMAIN
    }
    inlined_names: list[str] = []

    def inline_in(graph: onnx.GraphProto) -> None:
        nodes: list[onnx.NodeProto] = []
        for node in graph.node:
            for subgraph in subgraphs_of(node).values():
                inline_in(subgraph)
            if node.domain != DOMAIN or _native.rule_for(rules, node.op_type, node.name) != "cpu_ep":
                nodes.append(node)
                continue
            if (node.op_type, node.overload) not in bodies:
                raise InputError(
                    f"{label}: a rule says cpu_ep for {node.op_type} '{node.name}', "
                    "but it has no function body"
                )
            body = _inlined(node, bodies[node.op_type, node.overload])
            nodes += body
            inlined_names.extend(inner.name for inner in body)
        copies = onnx.GraphProto(node=nodes)
        graph.ClearField("node")
        graph.node.extend(copies.node)

    inline_in(model.graph)
    if not inlined_names:
        return source
    # An exact name beats any glob, so a body's own MatMulNBits is not claimed in turn.
    provider_options.update({f"kernel.node.{name}": "cpu_ep" for name in inlined_names})
    if isinstance(source, str):
        sess_options.add_session_config_entry(WEIGHTS_FOLDER_KEY, str(weights_folder(model, Path(source))))
    return bytes(model.SerializeToString())


def _inlined(node: onnx.NodeProto, body: onnx.FunctionProto) -> list[onnx.NodeProto]:
    prefix = (node.name or node.output[0]) + INLINED_MARK
    ports = [*zip(body.input, node.input, strict=False), *zip(body.output, node.output, strict=False)]
    outer = {formal: actual for formal, actual in ports if actual} | {"": ""}
    nodes = []
    for index, inner in enumerate(body.node):
        copy = onnx.NodeProto()
        copy.CopyFrom(inner)
        copy.name = f"{prefix}{index}"
        copy.input[:] = [outer.get(name, prefix + name) for name in inner.input]
        copy.output[:] = [outer.get(name, prefix + name) for name in inner.output]
        nodes.append(copy)
    return nodes


def name_bodies_apart(model: onnx.ModelProto) -> None:
    """For the CPU provider alone: before 1.27, onnxruntime mixes up the overloads of one function."""
    body_nodes = (node for function in model.functions for node in function.node)
    for node in nested_nodes(*model.graph.node, *body_nodes):
        if node.domain == DOMAIN:
            node.op_type += node.overload
            node.overload = ""
    for function in model.functions:
        if function.domain == DOMAIN:
            function.name += function.overload
            function.overload = ""
