"""Runs one node of a float decoder on calibration text. Each activation has the sequences as a first axis."""

import inspect
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import run_session
from catlass_ep._base.errors import InputError
from catlass_ep._provider.session import create_session, quiet_session_options
from catlass_ep.custom_ops import DOMAIN, OPS, attach_bodies, paged_attention
from catlass_ep.custom_ops._definition import IR_VERSION, Array
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.custom_ops._linear.dense import PART_SUFFIXES, PRODUCTS
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import array_of, floats_of, weights_of
from catlass_ep.export._quantize.calibrated.cores import in_parallel, slices
from catlass_ep.export._quantize.calibrated.kernels import Bf16Matrix, run_op
from catlass_ep.export._quantize.calibrated.stock_derivatives import PORTS, STOCK_DERIVATIVES

# Each call of a kernel packs its weights anew, which should be a small part of its time.
_BATCHES_TOGETHER = 2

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
        self._constants: dict[str, Any] = {
            port: _constant(value, feeds)
            for port, value in ports.items()
            if value not in activations and value not in self.weights
        }
        self._weight: dict[str, Any] = {}

    @cached_property
    def matrix(self) -> Array:
        """The node's weights, one below the other, in fp32."""
        return self._stacked_weights(np.float32)

    def use_bf16(self) -> None:
        """Makes the node's products faster, and less exact."""
        if self.weights and not self.num_experts:
            self._weight = {"weight": Bf16Matrix(self._stacked_weights(ml_dtypes.bfloat16))}

    def _stacked_weights(self, dtype: type) -> Array:
        ends = np.cumsum([dims_of(weight)[0] for weight in self.weights])
        stacked = np.empty((ends[-1], dims_of(self.weights[0])[1]), dtype)
        parts = zip(np.split(stacked, ends[:-1]), self.weights, strict=True)
        in_parallel(lambda part: np.copyto(part[0], array_of(part[1]), "unsafe"), parts)
        return stacked

    def run_forward(self, values: Values) -> None:
        """Like ``run``, but it may use our kernels, since no gradient is needed."""
        y, *caches = self.node.outputs
        # The derivative gives the keys and values in another form, which a later layer may need.
        if self.node.op_type != paged_attention.name or any(cache.uses() for cache in caches):
            self.run(values)
            return
        arguments = {**paged_attention.site(self.node).attributes, **self._constants}
        sequences = values[self.inputs["qkv"]]
        values[y] = np.stack([run_op(paged_attention, qkv=qkv, **arguments) for qkv in sequences])

    def run_quantized(self, batches: list[Values], weights: list[Weight], factors: Array) -> None:
        """Runs a linear node on our kernels. The weights are for an input that is divided by the factors."""
        op = OPS[self.node.op_type]
        arguments = {**op.site(self.node).attributes, **self._constants}
        for suffix, weight in zip(PART_SUFFIXES, weights, strict=False):
            arguments |= {f"weight{suffix}": weight.values, f"scales{suffix}": weight.scales}

        def run_together(chosen: slice) -> None:
            together = batches[chosen]
            inputs = {
                port: np.concatenate([b[value] for b in together]) for port, value in self.inputs.items()
            }
            inputs["x"] /= factors
            ends = np.cumsum([len(values[self.inputs["x"]]) for values in together])
            for values, y in zip(
                together, np.split(run_op(op, **arguments, **inputs), ends[:-1]), strict=True
            ):
                values[self.node.outputs[0]] = y

        in_parallel(run_together, slices(0, len(batches), _BATCHES_TOGETHER))

    def run(self, values: Values) -> Backpropagate:
        """Adds the outputs to ``values``, and returns the backward pass."""
        inputs = {port: values[value] for port, value in self.inputs.items()}
        weight = self._weight or ({"weight": self.matrix} if self.weights else {})
        try:
            results, backward = self._derivative(**inputs, **self._constants, **weight)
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
        options = {"compute": "fp32", "threads": "1"}
        self._session = create_session(ir.to_proto(model), options, quiet_session_options())

    def run_forward(self, values: Values) -> None:
        self.run(values)

    def run(self, values: Values) -> Backpropagate:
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
