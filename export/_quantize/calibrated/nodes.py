"""Runs one node of a float decoder on calibration text. Each activation has the sequences as a first axis."""

import inspect
from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import run_session
from catlass_ep._base.errors import InputError
from catlass_ep._provider.session import create_session, quiet_session_options
from catlass_ep.custom_ops import DOMAIN, OPS, attach_bodies
from catlass_ep.custom_ops._definition import IR_VERSION, Array
from catlass_ep.custom_ops._linear.dense import PRODUCTS
from catlass_ep.export._graph.weights import array_of, floats_of, weights_of
from catlass_ep.export._quantize.calibrated.stock_derivatives import PORTS, STOCK_DERIVATIVES

Values = dict[ir.Value, Array]
# Replaces the gradients of a node's outputs with those of its inputs. For a node with weights, it returns the
# gradient of the products with them.
Backpropagate = Callable[[Values], Array | None]


class LoadedNode:
    """A node with its constants in memory, which runs in NumPy by its op's derivative.

    ``activations`` are the values that depend on the text, and ``feeds`` the graph's inputs for one sequence.
    """

    def __init__(self, node: ir.Node, activations: Collection[ir.Value], feeds: dict[str, Array]) -> None:
        self.node = node
        self.name = str(node.name)
        self.weights = weights_of(node)
        self.num_experts = node.attributes.get_int("num_experts", 0)
        if node.domain == DOMAIN:
            ports = OPS[node.op_type].site(node).inputs
            self._derivative = partial(OPS[node.op_type].differentiate, node)
        elif node.op_type in STOCK_DERIVATIVES:
            ports = dict(zip(PORTS, filter(None, node.inputs), strict=False))
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            derivative = STOCK_DERIVATIVES[node.op_type]
            try:
                inspect.signature(derivative).bind(**ports, **attributes)
            except TypeError as error:
                raise _refusal(node, f"these inputs and attributes ({error})") from None
            self._derivative = partial(derivative, **attributes)
        else:
            raise _refusal(node)
        self.inputs = {port: value for port, value in ports.items() if value in activations}
        self._constants = {
            port: _constant(value, feeds)
            for port, value in ports.items()
            if value not in activations and value not in self.weights
        }
        if self.weights:
            self.matrix = np.concatenate(list(map(array_of, self.weights)), dtype=np.float32)
            self._constants["weight"] = self.matrix

    def run(self, values: Values, **replaced: Array) -> Backpropagate:
        """Adds the outputs to ``values``, and returns the backward pass. ``replaced`` overrides constants."""
        inputs = {port: values[value] for port, value in self.inputs.items()}
        try:
            results, backward = self._derivative(**inputs, **(self._constants | replaced))
        except NotImplementedError as error:
            raise _refusal(self.node, str(error)) from None
        outputs = self.node.outputs[: len(results)]
        values.update(zip(outputs, results, strict=True))

        def backpropagate(gradients: Values) -> Array | None:
            if gradients.keys().isdisjoint(outputs):
                return None
            found = backward(*(gradients.pop(value, 0) for value in outputs))
            for port, value in self.inputs.items():
                if value.dtype == ir.DataType.INT64:
                    continue  # the choice of experts has no gradient
                if port not in found or found[port].shape != inputs[port].shape:
                    raise _refusal(self.node, f"the activation '{value.name}' in that place")
                gradients[value] = gradients[value] + found[port] if value in gradients else found[port]
            return found.get(PRODUCTS)

        return backpropagate


class SessionNode(LoadedNode):
    """Runs in onnxruntime, one sequence at a time, for lack of a derivative. No gradient passes it."""

    def __init__(self, node: ir.Node, activations: Collection[ir.Value], feeds: dict[str, Array]) -> None:
        assert node.graph is not None
        self.node = node
        self.weights = []
        self._feeds = feeds
        self._inputs = [value for value in dict.fromkeys(node.inputs) if value and value in activations]
        # The extract also holds the nodes that compute this node's other inputs from the graph's.
        graph = ir.convenience.extract(node.graph, [*self._inputs, *node.graph.inputs], node.outputs)
        model = ir.Model(graph, ir_version=IR_VERSION)
        attach_bodies(model)
        self._session = create_session(ir.to_proto(model), {"compute": "fp32"}, quiet_session_options())

    def run(self, values: Values, **replaced: Array) -> Backpropagate:
        runs = []
        for sequence in range(len(values[self._inputs[0]])):
            inputs = {str(value.name): values[value][sequence, ...] for value in self._inputs}
            runs.append(run_session(self._session, self._feeds | inputs))
        for value in self.node.outputs:
            values[value] = np.stack([outputs[str(value.name)] for outputs in runs])
        return lambda gradients: None


def _constant(value: ir.Value, feeds: dict[str, Array]) -> Array:
    """An input that is the same for all sequences, since no activation leads to it."""
    source = value.producer()
    if source is None and value.const_value is None:
        return feeds[str(value.name)]
    if source is None:
        return array_of(value) if value.dtype == ir.DataType.INT64 else floats_of(value)
    inputs = [operand for operand in source.inputs if operand]
    if source.op_type == "Where":
        # This node chooses between long and short rotary frequencies, and calibration text is short.
        return _constant(inputs[-1], feeds)
    if source.op_type == "Gather":
        table, indices = (_constant(operand, feeds) for operand in inputs)
        return table.take(indices, source.attributes.get_int("axis", 0))
    raise _refusal(source, "inputs that are not activations")


def _refusal(node: ir.Node, use: str = "") -> InputError:
    detail = f" with {use}" if use else ""
    return InputError(
        f"calibration has no derivative for {node.op_type} '{node.name}'{detail}; "
        "choose the method rtn, or set has_derivatives = False in the node's mixer"
    )
