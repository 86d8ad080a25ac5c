"""Makes each operator a torch custom op, with a fake kernel and a form for ONNX export."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from catlass_ep._base.arrays import Array, as_array
from catlass_ep._provider import direct
from catlass_ep.custom_ops import DOMAIN, OPS
from catlass_ep.custom_ops._definition import Op, Site

_SCHEMA_TYPES = {int: "int", float: "float", str: "str", tuple: "int[]"}
_TYPE_NAMES = {name for op in OPS.values() for port in op.inputs + op.outputs for name in port.types}
_ONNX_TYPES = {getattr(torch, name): ir.DataType.from_numpy(np.dtype(name)) for name in _TYPE_NAMES}
_TORCH_TYPES = {onnx_type: torch_type for torch_type, onnx_type in _ONNX_TYPES.items()}


def _schema(op: Op) -> str:
    """Inputs and then attributes, none with a default. The functions fill those in."""
    arguments = [f"Tensor{'?' * port.optional} {port.name}" for port in op.inputs]
    arguments += [f"{_SCHEMA_TYPES[attribute.type]} {attribute.name}" for attribute in op.attributes]
    results = "Tensor" if len(op.outputs) == 1 else f"({', '.join(['Tensor'] * len(op.outputs))})"
    return f"({', '.join(arguments)}) -> {'Tensor[]' if _outputs_vary(op) else results}"


def _outputs_vary(op: Op) -> bool:
    return op.outputs_with([port.name for port in op.inputs if not port.optional]) != op.outputs


def tensor_of(array: Array) -> torch.Tensor:
    """torch takes no bfloat16 or fp8 from NumPy, but it can view integers as those."""
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


class _CustomOp:
    def __init__(self, op: Op) -> None:
        self._op = op
        defined = torch.library.custom_op(
            f"catlass::{op.function_name}", self._run, mutates_args=(), device_types="cpu", schema=_schema(op)
        )
        defined.register_fake(self._fake)
        self.overload = getattr(torch.ops.catlass, op.function_name).default

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        inputs, values = arguments[: len(self._op.inputs)], arguments[len(self._op.inputs) :]
        return list(inputs), {
            a.name: a.type(value) for a, value in zip(self._op.attributes, values, strict=True)
        }

    def _returned(self, outputs: Sequence[torch.Tensor]) -> Any:
        if _outputs_vary(self._op):
            return list(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, *arguments: Any) -> Any:
        inputs, attributes = self._split(arguments)
        arrays = [None if tensor is None else as_array(tensor) for tensor in inputs]
        outputs = direct.call(self._op, arrays, attributes, {"threads": torch.get_num_threads()})
        return self._returned([tensor_of(array) for array in outputs])

    def _describe_outputs(self, arguments: Sequence[Any]) -> tuple[list[Any], list[torch.dtype]]:
        inputs, attributes = self._split(arguments)
        described: dict[str, Any] = {}
        for port, tensor in zip(self._op.inputs, inputs, strict=True):
            if tensor is not None:
                direct.check_type(self._op, port, str(tensor.dtype).removeprefix("torch."))
                described[port.name] = SimpleNamespace(dtype=_ONNX_TYPES[tensor.dtype], shape=tensor.shape)
        site = Site(described, attributes)
        types = [_TORCH_TYPES[dtype] for dtype in direct.output_types(self._op, site)]
        return list(self._op.output_dims(site)), types

    def _fake(self, *arguments: Any) -> Any:
        shapes, types = self._describe_outputs(arguments)
        return self._returned(
            [arguments[0].new_empty(s, dtype=t) for s, t in zip(shapes, types, strict=True)]
        )

    def as_onnx_node(self, *arguments: Any) -> Any:
        inputs, attributes = self._split(arguments)
        while inputs[-1] is None:
            inputs.pop()
        shapes, types = self._describe_outputs(arguments)
        changed = {a.name: attributes[a.name] for a in self._op.attributes if attributes[a.name] != a.default}
        name = f"{DOMAIN}::{self._op.name}"
        return self._returned(
            torch.onnx.ops.symbolic_multi_out(name, inputs, changed, dtypes=types, shapes=shapes, version=1)
        )

    def function(self) -> Callable[..., Any]:
        def function(*inputs: Any, **named: Any) -> Any:
            tensors, attributes = direct.bind(self._op, inputs, named)
            outputs = self.overload(*tensors, *attributes.values())
            return tuple(outputs) if isinstance(outputs, list) else outputs

        return self._op.describe(function)


_CUSTOM_OPS = {op.function_name: _CustomOp(op) for op in OPS.values()}
FUNCTIONS = {name: custom.function() for name, custom in _CUSTOM_OPS.items()}
# What export replaces each custom op with.
ONNX_FORMS = {custom.overload: custom.as_onnx_node for custom in _CUSTOM_OPS.values()}
