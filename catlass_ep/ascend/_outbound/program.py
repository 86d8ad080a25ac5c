"""A decoder's whole graph as a list of device kernels, with nothing on the host between them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from catlass_ep._base.arrays import Array
from catlass_ep._base.graph_files import load_with_weights
from catlass_ep.ascend._outbound.builders import RESIDENT
from catlass_ep.ascend._outbound.node import Kernel, Node, Refused, Run
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.custom_ops import DOMAIN, OPS


def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (node.attributes.get("axis", 0) % x.dim()) + (indices,)]


def _scatter_nothing(_: Node, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Our exports use ScatterND to replace tokens' embeddings, and by default replace none."""
    if indices.numel() or updates.numel():
        raise ValueError("a decoder that stays on an NPU takes only token ids, but got embeddings")
    return data


# The standard ops in our exports. Each takes the node and its inputs. `give` does the casting.
_STANDARD: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Cast": lambda _, x: x,
    "Concat": lambda node, *parts: torch.cat(parts, node["axis"]),
    "Gather": _gather,
    "Greater": lambda _, a, b: a > b,
    "Max": lambda _, *parts: functools.reduce(torch.maximum, parts),
    "Mul": lambda _, a, b: a * b,
    "ScatterND": _scatter_nothing,
    "Split": lambda node, x: x.chunk(node["num_outputs"], node["axis"]),
    "Squeeze": lambda node, x, _: x.squeeze(node["axes"]),
    "Tanh": lambda _, x: x.tanh(),
    "Transpose": lambda node, x: x.permute(node["perm"]),
    "Unsqueeze": lambda node, x, _: functools.reduce(torch.unsqueeze, sorted(node["axes"]), x),
    "Where": lambda _, *operands: torch.where(*operands),
}


def _standard(npu: Npu, node: Node) -> Kernel:
    if node.op_type in ("Squeeze", "Unsqueeze"):
        node.attributes["axes"] = node.take(1).tolist()

    def kernel(run: Run) -> None:
        results = _STANDARD[node.op_type](node, *run.tensors)
        run.give(*results if isinstance(results, tuple) else [results])

    return kernel


@dataclass(frozen=True)
class _Step:
    label: str
    kernel: Kernel
    inputs: list[Any]  # names, with None for an input that the kernel does not read
    outputs: list[tuple[str, torch.dtype | None]]
    last_uses: list[str]  # the values that no later step reads


def _torch_type(value: ir.Value) -> torch.dtype | None:
    return None if value.dtype is None else getattr(torch, np.dtype(value.dtype.numpy()).name)


def _described(node: ir.Node) -> Node:
    attributes = {a.name: a.default for a in OPS[node.op_type].attributes} if node.domain == DOMAIN else {}
    attributes |= {name: attribute.value for name, attribute in node.attributes.items()}
    types = [0 if x is None else int(x.dtype or ir.DataType.FLOAT) for x in node.inputs]
    constants = [None if x is None or x.const_value is None else x.const_value.numpy() for x in node.inputs]
    return Node(node.domain, node.op_type, attributes, types, constants)


def _needed_nodes(graph: ir.Graph, result: str) -> list[ir.Node]:
    """The nodes that ``result`` depends on, in the graph's order."""
    needed_names = {result}
    nodes = []
    for node in reversed(graph):
        if any(output.name in needed_names for output in node.outputs):
            needed_names.update(x.name for x in node.inputs if x is not None and x.name)
            nodes.append(node)
    return nodes[::-1]


class Program:
    """Computes one output of a graph, and shares its weights with the session's kernels.

    Raises Refused if a node has no kernel that stays on the device.
    """

    def __init__(self, npu: Npu, model: Path, result: str) -> None:
        self.result = result
        self._constants: dict[Any, Tensor] = {}  # with the defaults of optional inputs
        self._steps = []
        nodes = _needed_nodes(load_with_weights(model).graph, result)
        last_reader = {x.name: node for node in nodes for x in node.inputs if x is not None}
        for node in nodes:
            label = f"{node.op_type} '{node.name}'"
            described = _described(node)
            build = _standard if described.full_name in _STANDARD else RESIDENT.get(described.full_name)
            if build is None:
                raise Refused(f"{label} has no kernel that stays on the device")
            kernel = build(npu, described)
            inputs = [
                None if x is None or i in described.taken else x.name for i, x in enumerate(node.inputs)
            ]
            for name, array in zip(inputs, described.constants, strict=True):
                if name and array is not None:
                    self._constants[name] = npu.constant(array)
            described.constants.clear()
            outputs = [(x.name or "", _torch_type(x)) for x in node.outputs]
            last_uses = [name for name in inputs if name and last_reader[name] is node]
            self._steps.append(_Step(label, kernel, inputs, outputs, last_uses))

    def __call__(self, inputs: Mapping[str, Any], known: Mapping[str, Array]) -> Tensor:
        """``known`` has the inputs whose values may decide shapes."""
        values: dict[Any, Tensor] = self._constants | dict(inputs)
        for step in self._steps:
            run = Run(list(map(known.get, step.inputs)), list(map(values.get, step.inputs)))
            try:
                step.kernel(run)
            except ValueError as error:
                # The engine expects a failed node to be reported as onnxruntime does it.
                raise RuntimeError(f"{step.label}: {error}") from None
            for (name, dtype), result in zip(step.outputs, run.results, strict=False):
                values[name] = result.to(dtype) if dtype and isinstance(result, Tensor) else result
            for name in step.last_uses:
                values.pop(name, None)
        return values[self.result]
