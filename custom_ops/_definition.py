"""Turns one annotated function into an operator.

The signature gives the schema, the docstring the reference page, and the code the NumPy reference. The shape
rule, the ONNX function body and the derivative are attached with decorators. Attributes that several ops
share are a dataclass: a keyword parameter of that type stands for its fields.
"""

import hashlib
import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder

DOMAIN = "ai.catlass"
# The bodies use RMSNormalization and RotaryEmbedding, which came with opset 23.
OPSETS = {"": 23, "com.microsoft": 1, DOMAIN: 1}
IR_VERSION = 11

Array = npt.NDArray[Any]
Dims = Sequence[int | str | ir.SymbolicDim | None]


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    types: tuple[str, ...]
    shape: str
    doc: str
    name: str = ""
    optional: bool = False
    sizes_body: bool = False  # the body depends on this input's shape, which must then be fixed
    type_of: str = ""  # for an output of several types: the input that it follows
    like: str = ""  # for an output: the input whose type and shape it has, so that it needs no rules
    default_type: str = ""  # for an output: its type where the attribute `out_dtype` is 0


@dataclass(frozen=True)
class Attribute:
    name: str
    type: type
    default: int | float | str | tuple[int, ...] | None  # None: required
    doc: str


@dataclass(frozen=True)
class Site:
    """One use of an op: the inputs that are present, and every attribute."""

    inputs: Mapping[str, ir.Value]
    attributes: Mapping[str, Any]

    def dims(self, name: str) -> list[Any]:
        shape = self.inputs[name].shape
        if shape is None:
            raise ValueError(f"input {name} ('{self.inputs[name].name}') needs a known rank")
        return list(shape)

    def rank(self, name: str) -> int:
        return len(self.dims(name))

    def dtype(self, name: str) -> ir.DataType:
        dtype = self.inputs[name].dtype
        if dtype is None:
            raise ValueError(f"input {name} ('{self.inputs[name].name}') needs a known type")
        return dtype


def derive(function: Callable[..., Any], *dims: Any) -> Any:
    """A size computed from others, or None if one is unknown. torch's symbolic sizes count as known."""
    return (
        None if any(dim is None or isinstance(dim, str | ir.SymbolicDim) for dim in dims) else function(*dims)
    )


def runs_in(dim: Any, run: int) -> Any:
    return dim if run == 1 else derive(lambda size: (size + run - 1) // run, dim)


ShapeRule = Callable[[Site], Sequence[Dims]]
TypeRule = Callable[[Site], list[ir.DataType]]
Body = Callable[[Builder, Site], Sequence[ir.Value]]
# A derivative gets a node's inputs and attributes as fields; the field `given` names those that the node has.
Arguments = SimpleNamespace
# A derivative returns the outputs, and the backward pass: from their gradients to the inputs', by name.
Differentiated = tuple[list[Array], Callable[..., dict[str, Array]]]
Derivative = Callable[..., Differentiated]

OPS: dict[str, "Op"] = {}


class Op:
    """An operator. Calling it runs the reference, which computes and returns float64."""

    def __init__(self, reference: Callable[..., Any]) -> None:
        self.name = reference.__name__.title().replace("_", "")
        self.function_name = reference.__name__
        self.doc = inspect.cleandoc(reference.__doc__ or "")
        self.inputs: list[Port] = []
        self.attributes: list[Attribute] = []
        self._reference = reference
        self._derivative: Derivative | None = None
        self._groups: dict[str, Any] = {}
        parameters: list[inspect.Parameter] = []
        written = inspect.signature(reference)
        for name, parameter in written.parameters.items():
            if is_dataclass(parameter.annotation):
                self._groups[name] = parameter.annotation
                parameters += inspect.signature(self._groups[name]).parameters.values()
            else:
                parameters.append(parameter)
        self.signature = written.replace(parameters=parameters)
        for name, parameter in self.signature.parameters.items():
            kind, note = typing.get_args(parameter.annotation)
            required = parameter.default is parameter.empty
            if isinstance(note, Port):
                self.inputs.append(replace(note, name=name, optional=not required))
            else:
                kind = typing.get_origin(kind) or kind
                self.attributes.append(Attribute(name, kind, None if required else parameter.default, note))
        self.outputs: list[Port] = list(typing.get_args(self.signature.return_annotation)[1:])
        self.output_dims: ShapeRule = lambda site: [site.dims(port.like) for port in self.outputs]
        self.output_types: TypeRule = lambda site: [
            _output_type(p, site) for p in self.outputs_with(site.inputs)
        ]
        OPS[self.name] = self

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        for name, group in self._groups.items():
            given = {field.name: named.pop(field.name) for field in fields(group) if field.name in named}
            named[name] = group(**given)
        return self._reference(*inputs, **named)

    def outputs_with(self, given: Collection[str]) -> list[Port]:
        """The outputs for these inputs. One that is like an input is left out together with that input."""
        return [port for port in self.outputs if not port.like or port.like in given]

    def shape_rule(self, rule: ShapeRule) -> ShapeRule:
        self.output_dims = rule
        return rule

    def type_rule(self, rule: TypeRule) -> TypeRule:
        """For outputs whose types their ports do not settle."""
        self.output_types = rule
        return rule

    def describe(self, function: Callable[..., Any], *more: inspect.Parameter) -> Callable[..., Any]:
        """Gives a function this op's name, documentation and parameters."""
        plain = [
            parameter.replace(annotation=parameter.empty) for parameter in self.signature.parameters.values()
        ]
        function.__name__ = function.__qualname__ = self.function_name
        function.__doc__ = self.doc
        function.__dict__["__signature__"] = inspect.Signature([*plain, *more])
        return function

    def body(self, body: Body) -> None:
        self.emit_body = body

    def derivative(self, derivative: Derivative) -> Derivative:
        """Registers the fp32 forward and backward pass with which calibration runs this op, without torch.

        Activations have one more axis in front, over whole sequences without a past. `weight` is all of a
        node's float weights, stacked. A use that the derivative does not cover raises NotImplementedError.
        """
        self._derivative = derivative
        return derivative

    def differentiate(self, node: ir.Node, /, **inputs: Array) -> Differentiated:
        """Runs the derivative on these arrays, with the node's attributes."""
        if self._derivative is None:
            raise NotImplementedError
        site = self.site(node)
        arrays = {port.name: inputs.get(port.name) for port in self.inputs}
        given = {*site.inputs, *node.attributes}
        return self._derivative(Arguments(given=given, **arrays, **site.attributes))

    def node(self, name: str, **arguments: Any) -> ir.Node:
        """Builds a node with typed outputs, from inputs (``ir.Value``) and attributes given by name."""
        try:
            self.signature.bind(**arguments)
        except TypeError as error:
            raise ValueError(f"{self.name} '{name}': {error}") from None
        inputs = [arguments.get(port.name) for port in self.inputs]
        while inputs[-1] is None:
            inputs.pop()
        attributes = {a.name: a.type(arguments[a.name]) for a in self.attributes if a.name in arguments}
        # An empty list has no type in ONNX, and is the default anyway.
        attributes = {key: value for key, value in attributes.items() if value != ()}
        outputs = self.outputs_with([key for key, value in arguments.items() if value is not None])
        node = ir.node(self.name, inputs, attributes, domain=DOMAIN, num_outputs=len(outputs), name=name)
        site = self.site(node)
        described = zip(outputs, self.output_types(site), self.output_dims(site), strict=True)
        for value, (port, dtype, dims) in zip(node.outputs, described, strict=True):
            value.name = f"{name}.{port.name}"
            value.type = ir.TensorType(dtype)
            value.shape = ir.Shape(dims)
        return node

    def site(self, node: ir.Node) -> Site:
        inputs = {port.name: v for port, v in zip(self.inputs, node.inputs, strict=False) if v is not None}
        given = {
            name: tuple(a.value) if a.type == ir.AttributeType.INTS else a.value
            for name, a in node.attributes.items()
        }
        return Site(inputs, {a.name: a.default for a in self.attributes} | given)

    def _overload(self, node: ir.Node) -> str:
        """Names the combination of attributes, types, ranks and optional inputs that one body serves."""
        site = self.site(node)
        ports = [port for port in self.inputs if port.name in site.inputs]
        types = [(port.name, site.inputs[port.name].dtype) for port in ports]
        shapes = [_shape_in_body(port, site) for port in ports]
        facts = (types, shapes, sorted(site.attributes.items()), len(node.outputs))
        return "v" + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    def _function(self, node: ir.Node) -> ir.Function:
        site = self.site(node)
        formals = {port.name: ir.Value(name=port.name) for port in self.inputs[: len(node.inputs)]}
        for port in self.inputs:
            if port.name in site.inputs:
                formals[port.name].type = site.inputs[port.name].type
                formals[port.name].shape = _shape_in_body(port, site)
        builder = Builder()
        results = self.emit_body(
            builder, Site({name: formals[name] for name in site.inputs}, site.attributes)
        )
        graph = ir.Graph(
            list(formals.values()),
            results[: len(node.outputs)],
            nodes=builder.nodes,
            opset_imports=dict(OPSETS),
        )
        for formal in formals.values():
            formal.type = formal.shape = None
        kinds = {
            int: ir.AttributeType.INT,
            float: ir.AttributeType.FLOAT,
            str: ir.AttributeType.STRING,
            tuple: ir.AttributeType.INTS,
        }
        declared = [ir.Attr(a.name, kinds[a.type], None) for a in self.attributes]
        return ir.Function(DOMAIN, self.name, node.overload, graph=graph, attributes=declared)


def _output_type(port: Port, site: Site) -> ir.DataType:
    if site.attributes.get("out_dtype"):
        return ir.DataType(site.attributes["out_dtype"])
    if len(port.types) > 1 and not port.default_type:
        return site.dtype(port.type_of or port.like)
    return ir.DataType.from_numpy(np.dtype(port.default_type or port.types[0]))


def _shape_in_body(port: Port, site: Site) -> ir.Shape | None:
    """What a body may know of an input: its rank, or for some its sizes too."""
    if port.sizes_body:
        return ir.Shape(site.dims(port.name))
    shape = site.inputs[port.name].shape
    return None if shape is None else ir.Shape([None] * len(shape))


def attach_bodies(model: ir.Model) -> None:
    """Gives each ``ai.catlass`` node of an opset 23 model a function body made of stock operators."""
    ours = [node for node in model.graph.all_nodes() if node.domain == DOMAIN]
    if not ours and "" in model.opset_imports:
        return
    if model.opset_imports.get("", OPSETS[""]) != OPSETS[""]:
        raise ValueError(f"the model has opset {model.opset_imports['']}, but the bodies need {OPSETS['']}")
    model.opset_imports.update(OPSETS)
    for node in ours:
        op = OPS[node.op_type]
        node.overload = op._overload(node)
        if node.op_identifier() not in model.functions:
            model.functions[node.op_identifier()] = op._function(node)
