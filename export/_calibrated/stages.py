"""Cuts a float decoder's graph into stages, so that only one stage's weights need to be in memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import OPS
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._calibrated.derivatives import DERIVATIVES, PRODUCTS, Backward, Result
from catlass_ep.export._weights import floats_of, is_tied, weights_of


class Step:
    """One node, with its constants loaded."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.name = str(node.name)
        self.is_linear = node.op_type == "QuantLinear"
        self.weights = weights_of(node)
        self.is_calibrated = self.is_linear and not is_tied(self.weights[0])
        self.constants: dict[str, Any] = {}
        inputs = {"x": node.inputs[0]}
        if node.op_type in OPS:
            site = OPS[node.op_type].site(node)
            inputs, self.constants = dict(site.inputs), dict(site.attributes)
        self.operands = {port: value for port, value in inputs.items() if value and value.producer()}
        for port, value in inputs.items():
            if value and value.const_value is not None and value not in self.weights:
                self.constants[port] = floats_of(value)
        if self.is_linear:
            self.constants["weight"] = np.concatenate([floats_of(weight) for weight in self.weights])

    @property
    def matrix(self) -> Array:
        """A linear step's weights, stacked."""
        matrix: Array = self.constants["weight"]
        return matrix

    def parts(self) -> Iterator[tuple[ir.Value, slice]]:
        """Each weight, and its rows in the matrix."""
        first = 0
        for weight in self.weights:
            assert weight.shape is not None
            rows = slice(first, first + weight.shape.numpy()[0])
            yield weight, rows
            first = rows.stop

    def run(self, values: dict[ir.Value, Array], **replaced: Array) -> Result:
        operands = {port: values[value] for port, value in self.operands.items()}
        return DERIVATIVES[self.node.op_type](**operands, **(self.constants | replaced))


class Stage:
    """Nodes between two points at which a single activation, the residual stream, is alive."""

    def __init__(self, nodes: Sequence[ir.Node]) -> None:
        self.steps = [Step(node) for node in nodes]
        self.input = self.steps[0].operands["x"]
        self.output = nodes[-1].outputs[0]

    def forward(self, x: Array, skip_last: bool = False) -> tuple[dict[ir.Value, Array], list[Backward]]:
        values, backwards = {self.input: x}, []
        for step in self.steps[:-1] if skip_last else self.steps:
            values[step.node.outputs[0]], backward = step.run(values)
            backwards.append(backward)
        return values, backwards

    def backward(self, backwards: list[Backward], dy: Array) -> tuple[Array, dict[Step, Array]]:
        """The gradient of the stage's input, and that of each linear step's products."""
        gradients, products = {self.output: dy}, {}
        for step, backward in zip(self.steps[::-1], backwards[::-1], strict=True):
            found = backward(gradients.pop(step.node.outputs[0]))
            if step.is_linear:
                products[step] = found[PRODUCTS]
            for port, value in step.operands.items():
                gradients[value] = gradients[value] + found[port] if value in gradients else found[port]
        return gradients[self.input], products


def split_stages(graph: ir.Graph) -> tuple[ir.Value, list[list[ir.Node]]]:
    """The embedding's table, and the nodes of each stage after it."""
    embedding, *nodes = graph
    stages: list[list[ir.Node]] = [[]]
    waiting = set(embedding.outputs[0].uses())
    for node in nodes:
        stages[-1].append(node)
        waiting = {use for use in waiting if use.node is not node}
        if not waiting and node.op_type == "QuantLinear":
            stages.append([])
        waiting |= set(node.outputs[0].uses())
    return weights_of(embedding)[0], stages[:-1]


def flatten(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def second_moments(x: Array, emphasis: Array | None = None) -> Array:
    """The sum over tokens of emphasis * outer(x, x)."""
    rows = flatten(x if emphasis is None else x * np.sqrt(emphasis)[..., None])
    return np.asarray(rows.T @ rows)
