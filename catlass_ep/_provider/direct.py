"""Runs one of our ops on arrays, with no session."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep import _native
from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._provider.options import Options, option_texts
from catlass_ep.custom_ops._definition import Attribute, Op, Port, Site

_OUT_TYPES = {
    "float32": ir.DataType.FLOAT,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "int8": ir.DataType.INT8,
    "int32": ir.DataType.INT32,
}


def bind(op: Op, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call's inputs in the schema's order, and all attributes in their own types."""
    try:
        bound = op.signature.bind(*inputs, **named)
    except TypeError as error:
        raise InputError(f"{op.function_name}: {error}") from None
    bound.apply_defaults()
    attributes = {a.name: _attribute(op, a, bound.arguments[a.name]) for a in op.attributes}
    return [bound.arguments[port.name] for port in op.inputs], attributes


def _attribute(op: Op, attribute: Attribute, value: Any) -> Any:
    if attribute.name == "out_dtype" and not isinstance(value, int):
        name = getattr(value, "__name__", str(value)).removeprefix("torch.")
        return int(_OUT_TYPES[check_choice(f"out_dtype of {op.function_name}", name, _OUT_TYPES)])
    try:
        if attribute.type is tuple:
            return tuple(_int64(item) for item in value)
        if attribute.type is int:
            return _int64(value)
        if isinstance(value, numbers.Real if attribute.type is float else str):
            return attribute.type(value)
    except (TypeError, OverflowError):
        pass
    kind = "list of integers" if attribute.type is tuple else attribute.type.__name__
    raise InputError(f"{attribute.name} of {op.function_name} is {value!r}, but must be a {kind}")


def _int64(value: Any) -> int:
    if abs(whole := operator.index(value)) >= 1 << 63:
        raise OverflowError
    return whole


def check_type(op: Op, port: Port, found: str) -> None:
    if found not in port.types:
        raise InputError(
            f"{port.name} of {op.function_name} is {found}, but must be {' or '.join(port.types)}"
        )


def output_types(op: Op, site: Site) -> list[ir.DataType]:
    for port in op.inputs:
        if port.name not in site.inputs and not port.optional:
            raise InputError(f"{op.function_name} needs its input {port.name}")
    if site.attributes.get("out_dtype", 0) not in (0, *_OUT_TYPES.values()):
        raise InputError(
            f"out_dtype of {op.function_name} is {site.attributes['out_dtype']}, which it cannot write"
        )
    return op.output_types(site)


def call(op: Op, inputs: Sequence[Any], attributes: dict[str, Any], options: Options | None) -> list[Array]:
    arrays: list[tuple[int, Array] | None] = []
    described = {}
    for port, given in zip(op.inputs, inputs, strict=True):
        if given is None:
            arrays.append(None)
            continue
        array = np.require(given, requirements=["C", "A"])
        check_type(op, port, str(array.dtype))
        dtype = ir.DataType.from_numpy(array.dtype)
        described[port.name] = ir.Value(type=ir.TensorType(dtype))
        arrays.append((dtype, array))
    while arrays and arrays[-1] is None:
        arrays.pop()
    types = output_types(op, Site(described, attributes))
    outputs: dict[int, Array] = {}

    def allocate(index: int, shape: list[int]) -> Array:
        outputs[index] = np.empty(shape, types[index].numpy())
        return outputs[index]

    try:
        _native.run_op(
            option_texts(options),
            op.name,
            arrays,
            list(map(_forms, attributes.values())),
            list(map(int, types)),
            allocate,
        )
    except ValueError as error:
        raise InputError(f"{op.function_name}: {error}") from None
    return [outputs[index] for index in range(len(types))]


def _forms(value: Any) -> tuple[list[int], float, str]:
    integers = list(value) if isinstance(value, tuple) else [value] if isinstance(value, int) else []
    return integers, value if isinstance(value, float) else 0.0, value if isinstance(value, str) else ""
