"""Collects stock ONNX nodes for a function body."""

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Operand = ir.Value | int | float | list[int] | np.generic | npt.NDArray[Any] | None


class Builder:
    """``g("Add", x, 1.0)`` adds a node. Python ints become int64 constants, and floats float32 ones."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __call__(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: Operand, **attributes: Any) -> list[ir.Value]:
        domain, _, name = op_type.rpartition(".")
        values = [self._value(operand) for operand in inputs]
        self.nodes.append(ir.node(name, values, attributes, domain=domain, num_outputs=count))
        return list(self.nodes[-1].outputs)

    def cast(self, value: ir.Value, dtype: ir.DataType | None = ir.DataType.FLOAT) -> ir.Value:
        assert dtype is not None
        return self("Cast", value, to=int(dtype))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """One size, as a vector of one element."""
        return self("Shape", value, start=axis, **({} if axis == -1 else {"end": axis + 1}))

    def rounded(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """Still in fp32."""
        return self.cast(self.cast(value, dtype))

    def range(self, count: ir.Value) -> ir.Value:
        return self("Range", 0, self("Squeeze", count), 1)

    def reshape(self, value: ir.Value, *sizes: Operand) -> ir.Value:
        """To these vectors of sizes, joined."""
        return self("Reshape", value, self("Concat", *sizes, axis=0), allowzero=1)

    def pad_to(self, value: ir.Value, axis: int, unit: int) -> ir.Value:
        """With zeros, to a multiple of ``unit``."""
        missing = self("Mod", self("Neg", self.size(value, axis)), unit)
        # Every axis is listed, since onnxruntime's transpose optimizer overlooks Pad's input `axes`.
        zeros = self("Mul", self("Shape", value), 0)
        return self(
            "Pad", value, self("Concat", zeros, self("ScatterElements", zeros, [axis], missing), axis=0)
        )

    def bit_fields(self, packed: ir.Value, width: int, shape: list[int]) -> ir.Value:
        """The fields of each byte, lowest first. They take this shape, which broadcasts against the bytes."""
        shifts = np.arange(0, 8, width, dtype=np.uint8).reshape(shape)
        shifted = self("BitShift", packed, shifts, direction="RIGHT")
        return self("BitwiseAnd", shifted, np.uint8((1 << width) - 1))

    def slice(self, value: ir.Value, axis: int, start: Operand, end: Operand = None) -> ir.Value:
        return self("Slice", value, start, [np.iinfo(np.int64).max] if end is None else end, [axis])

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand, dtype=np.float32 if isinstance(operand, float) else None)
        return self("Constant", value=ir.tensor(array))
