"""Cuts a float decoder's graph into stages, so that only one stage's weights need to be in memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops import OPS
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.builder import ENDS_STAGE, NO_DERIVATIVE
from catlass_ep.export._graph.weights import array_of, floats_of, weights_of
from catlass_ep.export._quantize.calibrated.derivatives import DERIVATIVES
from catlass_ep.export._quantize.calibrated.products import PRODUCTS, Backward
from catlass_ep.export._quantize.calibrated.underived import UnderivedNode

# The names that the derivatives give to a stock op's inputs.
_STOCK_PORTS = ("x", "other", "bias")

Values = dict[ir.Value, Array]


def _fixed(value: ir.Value) -> ir.Value | None:
    """The constant behind a value that depends on the positions alone."""
    source = value.producer()
    if source is None:
        return value if value.const_value is not None else None
    # Calibration text is short, so it takes the short frequencies; and its positions start at 0.
    table = {"Where": source.inputs[-1], "Gather": source.inputs[0]}.get(source.op_type)
    return table if table is not None and table.const_value is not None else None


class Step:
    """One node, with its constants loaded."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.name = str(node.name)
        self.weights = weights_of(node)
        self.is_linear = bool(self.weights)
        self.constants: dict[str, Any] = {
            name: attribute.value for name, attribute in node.attributes.items()
        }
        inputs = dict(zip(_STOCK_PORTS, filter(None, node.inputs), strict=False))
        if node.op_type == "GatherND":
            # It chooses the positions that get logits, and calibration takes them all.
            del inputs["other"]
        if node.domain:
            site = OPS[node.op_type].site(node)
            inputs, self.constants = dict(site.inputs), dict(site.attributes)
            self.constants["dims"] = {port: site.dims(port) for port in inputs}
        self.operands: dict[str, ir.Value] = {}
        for port, value in inputs.items():
            if (constant := _fixed(value)) is None and value.producer():
                self.operands[port] = value
            elif constant is not None and value not in self.weights:
                self.constants[port] = floats_of(constant)
        if self.is_linear:
            self.constants["weight"] = np.concatenate(list(map(array_of, self.weights)), dtype=np.float32)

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

    def run(self, values: Values, **replaced: Array) -> tuple[Values, Backward]:
        operands = {port: values[value] for port, value in self.operands.items()}
        results, backward = DERIVATIVES[self.node.op_type](**operands, **(self.constants | replaced))
        outputs = zip(self.node.outputs, results if isinstance(results, tuple) else [results], strict=False)
        return dict(outputs), backward


class _UnderivedStep(Step):
    """No gradient passes it."""

    def __init__(self, node: ir.Node, activations: Collection[ir.Value]) -> None:
        self.node, self.name, self.weights = node, str(node.name), []
        self.is_linear = False
        self.operands = {str(value.name): value for value in node.inputs if value and value in activations}
        self._run = UnderivedNode(node, self.operands)

    def run(self, values: Values, **replaced: Array) -> tuple[Values, Backward]:
        # The first value is one of the stage's inputs.
        tokens = next(iter(values.values())).shape[1]
        return self._run({value: values[value] for value in self.operands.values()}, tokens), lambda *_: {}


@dataclass(frozen=True)
class Cut:
    """The nodes of one stage, which is half a layer or the output layer."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    # The activations that later stages read: the residual stream, and whatever layers share.
    alive: list[ir.Value]

    def carried(self, values: Values) -> Values:
        return {value: values[value] for value in self.alive}


class Stage:
    """A cut with its weights in memory."""

    def __init__(self, cut: Cut) -> None:
        activations = {*cut.inputs, *(value for node in cut.nodes for value in node.outputs)}
        self.cut, self.output = cut, cut.nodes[-1].outputs[0]
        self.steps = [
            _UnderivedStep(node, activations)
            if node.meta.get(NO_DERIVATIVE) and not weights_of(node)
            else Step(node)
            for node in cut.nodes
        ]

    def forward(self, inputs: Values, until_logits: bool = False) -> tuple[Values, list[Backward]]:
        values, backwards = dict(inputs), []
        for step in self.steps:
            if until_logits and step.is_linear:
                break
            results, backward = step.run(values)
            values.update(results)
            backwards.append(backward)
        return values, backwards

    def backward(self, backwards: list[Backward], gradients: Values) -> dict[Step, Array]:
        """Replaces the gradients of what the stage makes with those of what it reads.

        Returns the gradient of the products of each linear step that they reach.
        """
        products = {}
        for step, backward in zip(self.steps[::-1], backwards[::-1], strict=True):
            if not (arriving := [gradients.pop(value) for value in step.node.outputs if value in gradients]):
                continue
            found = backward(*arriving)
            if step.is_linear:
                products[step] = found[PRODUCTS]
            for port, value in step.operands.items():
                if port in found:
                    gradients[value] = gradients[value] + found[port] if value in gradients else found[port]
        return products


def split_stages(graph: ir.Graph) -> tuple[dict[ir.Value, ir.Value], list[Cut]]:
    """The table behind each embedding's output, and the stages after those."""
    tables = {node.outputs[0]: weights_of(node)[0] for node in graph if node.op_type == "QuantEmbedding"}
    alive, made, cuts = list(tables), set(tables), []
    nodes: list[ir.Node] = []
    for node in graph:
        if made.isdisjoint(node.inputs):
            continue
        nodes.append(node)
        made.update(node.outputs)
        if node.outputs[0].meta.get(ENDS_STAGE) or node.outputs[0] is graph.outputs[0]:
            inputs = [value for value in alive if any(value in own.inputs for own in nodes)]
            known = [*alive, *(value for own in nodes for value in own.outputs)]
            alive = [v for v in known if any(later.outputs[0] not in made for later in v.consumers())]
            cuts.append(Cut(nodes, inputs, alive))
            nodes = []
    return tables, cuts


def flatten(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def second_moments(x: Array, emphasis: Array, reader: str) -> Array:
    """The sum over tokens of emphasis * outer(x, x). ``reader`` is for errors."""
    rows = flatten(x * np.sqrt(emphasis)[..., None])
    moments: Array = rows.T @ rows
    if not np.isfinite(moments.diagonal()).all():
        raise InputError(f"the inputs of '{reader}' are not finite on the calibration text")
    return moments


def usual_emphasis(x: Array) -> Array:
    """Of each token, without gradients. A sequence's first has huge inputs, which would drown the rest."""
    squares = np.vecdot(x, x)
    usual = np.median(squares) or 1
    return np.asarray(np.sqrt(usual / np.maximum(squares, usual)))
