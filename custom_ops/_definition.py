"""Turns one annotated function into an operator.

The signature gives the schema, the docstring the reference page, and the code the NumPy reference. The shape
rule and the ONNX function body are attached with decorators.
"""

import hashlib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class Attribute:
    name: str
    type: type
    default: int | float | str | None  # None: required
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


ShapeRule = Callable[[Site], Sequence[Dims]]
Body = Callable[[Builder, Site], Sequence[ir.Value]]

OPS: dict[str, "Op"] = {}


class Op:
    """An operator. Calling it runs the reference, which computes and returns float64."""

    def __init__(self, reference: Callable[..., Any]) -> None:
        self.name = reference.__name__.title().replace("_", "")
        self.doc = inspect.cleandoc(reference.__doc__ or "")
        self.inputs: list[Port] = []
        self.attributes: list[Attribute] = []
        self._reference = reference
        signature = inspect.signature(reference)
        for name, parameter in signature.parameters.items():
            kind, note = typing.get_args(parameter.annotation)
            required = parameter.default is parameter.empty
            if isinstance(note, Port):
                self.inputs.append(replace(note, name=name, optional=not required))
            else:
                self.attributes.append(Attribute(name, kind, None if required else parameter.default, note))
        self.outputs: list[Port] = list(typing.get_args(signature.return_annotation)[1:])
        OPS[self.name] = self

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return self._reference(*inputs, **named)

    def shape_rule(self, rule: ShapeRule) -> None:
        self._shape_rule = rule

    def body(self, body: Body) -> None:
        self._body = body

    def node(self, name: str, **arguments: Any) -> ir.Node:
        """Builds a node with typed outputs, from inputs (``ir.Value``) and attributes given by name."""
        try:
            inspect.signature(self._reference).bind(**arguments)
        except TypeError as error:
            raise ValueError(f"{self.name} '{name}': {error}") from None
        inputs = [arguments.get(port.name) for port in self.inputs]
        while inputs[-1] is None:
            inputs.pop()
        attributes = {a.name: a.type(arguments[a.name]) for a in self.attributes if a.name in arguments}
        node = ir.node(self.name, inputs, attributes, domain=DOMAIN, num_outputs=len(self.outputs), name=name)
        site = self.site(node)
        for port, value, dims in zip(self.outputs, node.outputs, self._shape_rule(site), strict=True):
            value.name = f"{name}.{port.name}"
            value.type = site.inputs[port.type_of].type if port.type_of else _tensor_type(port.types[0])
            value.shape = ir.Shape(dims)
        return node

    def site(self, node: ir.Node) -> Site:
        inputs = {port.name: v for port, v in zip(self.inputs, node.inputs, strict=False) if v is not None}
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        return Site(inputs, {a.name: a.default for a in self.attributes} | given)

    def _overload(self, node: ir.Node) -> str:
        """Names the combination of attributes, types and optional inputs that one body serves."""
        site = self.site(node)
        ports = [port for port in self.inputs if port.name in site.inputs]
        types = [(port.name, site.inputs[port.name].dtype) for port in ports]
        shapes = [site.dims(port.name) for port in ports if port.sizes_body]
        facts = (types, shapes, sorted(site.attributes.items()), len(node.outputs))
        return "v" + hashlib.sha256(repr(facts).encode()).hexdigest()[:12]

    def _function(self, node: ir.Node) -> ir.Function:
        site = self.site(node)
        formals = {port.name: ir.Value(name=port.name) for port in self.inputs[: len(node.inputs)]}
        for port in self.inputs:
            if port.name in site.inputs:
                formals[port.name].type = site.inputs[port.name].type
                formals[port.name].shape = site.inputs[port.name].shape if port.sizes_body else None
        builder = Builder()
        results = self._body(builder, Site({name: formals[name] for name in site.inputs}, site.attributes))
        graph = ir.Graph(
            list(formals.values()),
            results[: len(node.outputs)],
            nodes=builder.nodes,
            opset_imports=dict(OPSETS),
        )
        for formal in formals.values():
            formal.type = formal.shape = None
        kinds = {int: ir.AttributeType.INT, float: ir.AttributeType.FLOAT, str: ir.AttributeType.STRING}
        declared = [ir.Attr(a.name, kinds[a.type], None) for a in self.attributes]
        return ir.Function(DOMAIN, self.name, node.overload, graph=graph, attributes=declared)


def _tensor_type(name: str) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(np.dtype(name)))


def attach_bodies(model: ir.Model) -> None:
    """Gives each ``ai.catlass`` node of an opset 23 model a function body made of stock operators."""
    if model.opset_imports.get("", OPSETS[""]) != OPSETS[""]:
        raise ValueError(f"the model has opset {model.opset_imports['']}, but the bodies need {OPSETS['']}")
    model.opset_imports.update(OPSETS)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.domain == DOMAIN:
            op = OPS[node.op_type]
            node.overload = op._overload(node)
            if node.op_identifier() not in model.functions:
                model.functions[node.op_identifier()] = op._function(node)
