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
from catlass_ep.ascend._outbound.builders import RESIDENT
from catlass_ep.ascend._outbound.node import Kernel, Node, Refused, Run
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.custom_ops import DOMAIN, OPS


def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (node.attributes.get("axis", 0) % x.dim()) + (indices,)]


# The standard ops in our exports. Each takes the node and its inputs. `give` does the casting.
_STANDARD: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Cast": lambda _, x: x,
    "Concat": lambda node, *parts: torch.cat(parts, node["axis"]),
    "Gather": _gather,
    "Greater": lambda _, a, b: a > b,
    "Max": lambda _, *parts: functools.reduce(torch.maximum, parts),
    "Mul": lambda _, a, b: a * b,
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
        results = _STANDARD[node.op_type](node, *map(run.tensor, range(len(node.types))))
        run.give(*results if isinstance(results, tuple) else [results])

    return kernel


@dataclass(frozen=True)
class _Step:
    kernel: Kernel
    inputs: list[str | None]
    outputs: list[tuple[str | None, torch.dtype | None]]
    last_uses: list[str]  # the values that no later step reads


@dataclass
class _DeviceRun(Run):
    step: _Step
    values: dict[Any, Any]
    known: Mapping[Any, Array]

    def _name(self, index: int) -> str | None:
        return self.step.inputs[index] if index < len(self.step.inputs) else None

    def array(self, index: int) -> Any:
        return self.known.get(self._name(index))

    def tensor(self, index: int) -> Any:
        return self.values.get(self._name(index))

    def give(self, *results: Any) -> None:
        for (name, dtype), result in zip(self.step.outputs, results, strict=False):
            if name:
                self.values[name] = result.to(dtype) if dtype and isinstance(result, Tensor) else result


def _torch_type(value: ir.Value) -> torch.dtype | None:
    return None if value.dtype is None else getattr(torch, np.dtype(value.dtype.numpy()).name)


def _described(node: ir.Node) -> Node:
    attributes = {a.name: a.default for a in OPS[node.op_type].attributes} if node.domain == DOMAIN else {}
    attributes |= {name: attribute.value for name, attribute in node.attributes.items()}
    types = [0 if x is None else int(x.dtype or ir.DataType.FLOAT) for x in node.inputs]
    constants = [None if x is None or x.const_value is None else x.const_value.numpy() for x in node.inputs]
    return Node(node.op_type, attributes, types, constants)


class Program:
    """Raises Refused if a node has no such kernel. It shares its weights with the session's kernels."""

    def __init__(self, npu: Npu, model: Path, result: str) -> None:
        graph = ir.load(model).graph
        self._result, self._constants = result, dict[Any, Tensor]()
        last_reader = {x.name: node for node in graph for x in node.inputs if x is not None}
        self._steps = []
        for node in graph:
            name = f"{node.domain}.{node.op_type}".lstrip(".")
            if not (build := RESIDENT.get(name) or (_standard if name in _STANDARD else None)):
                raise Refused(f"{node.op_type} '{node.name}' has no kernel that stays on the device")
            kernel = build(npu, described := _described(node))
            inputs = [
                None if x is None or i in described.taken else x.name for i, x in enumerate(node.inputs)
            ]
            for own, array in zip(inputs, described.constants, strict=True):
                if own and array is not None:
                    self._constants[own] = npu.constant(array)
            described.constants.clear()
            outputs = [(x.name, _torch_type(x)) for x in node.outputs]
            last_uses = [own for own in inputs if own and own != result and last_reader[own] is node]
            self._steps.append(_Step(kernel, inputs, outputs, last_uses))

    def __call__(self, inputs: Mapping[str, Any], known: Mapping[str, Array]) -> Tensor:
        """``known`` has the inputs whose values may decide shapes."""
        values = self._constants | dict(inputs)
        for step in self._steps:
            step.kernel(_DeviceRun(step, values, known))
            for name in step.last_uses:
                values.pop(name, None)
        return values[self._result]
