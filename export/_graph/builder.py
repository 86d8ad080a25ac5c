"""Adds nodes, constants and weights to a graph, each with its type and shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops import gated_activation, quant_embedding, quant_linear
from catlass_ep.custom_ops._definition import Array, Dims, Op
from catlass_ep.custom_ops._linear.dense import PART_SUFFIXES
from catlass_ep.export._checkpoint.matrices import Matrix
from catlass_ep.export._graph.weights import ORIGIN, STAYS_FLOAT
from catlass_ep.export._output.store import ModelStore, add_initializer

# Marks, in its `meta`, a node that calibration must run in onnxruntime.
NO_DERIVATIVE = "catlass_ep.no_derivative"
# Marks a value after which calibration may drop the weights that came before.
ENDS_STAGE = "catlass_ep.ends_stage"
# In a decoder, the axis of all new tokens, and that of the tokens that get logits.
TOKEN_AXIS = "tokens"
LOGITS_AXIS = "logits_length"
_WEIGHT_PORTS = ("weight", "scales", "zero_points")


def dims_of(value: ir.Value) -> list[Any]:
    assert value.shape is not None
    return list(value.shape)


def plain_dims(value: ir.Value) -> list[Any]:
    """Numbers, names, and None for a size that has neither."""
    return [dim.value if isinstance(dim, ir.SymbolicDim) else dim for dim in dims_of(value)]


class GraphBuilder:
    """Float weights stay unread. Quantized ones go to the store at once, and get ``compute``."""

    def __init__(self, store: ModelStore, compute: str) -> None:
        self.graph = ir.Graph([], [], nodes=[], name="decoder")
        self._store = store
        self._compute = compute
        self._e2m1_weights: set[str] = set()
        self._weights: dict[str, dict[str, ir.Value]] = {}

    def input(self, name: str, dtype: ir.DataType, *dims: int | str) -> ir.Value:
        self.graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(dims)))
        return self.graph.inputs[-1]

    def constant(self, name: str, array: Any) -> ir.Value:
        """A name that comes again stands for the same constant."""
        if name in self.graph.initializers:
            return self.graph.initializers[name]
        return add_initializer(self.graph, ir.Tensor(np.asarray(array), name=name))

    def lazy(self, name: str, dtype: ir.DataType, dims: Sequence[int], load: Callable[[], Array]) -> ir.Value:
        def tensor() -> ir.TensorProtocol:
            return ir.Tensor(np.ascontiguousarray(load(), dtype.numpy()))

        return add_initializer(self.graph, ir.LazyTensor(tensor, dtype, ir.Shape(dims), name=name))

    def ours(self, op: Op, name: str, used: int | None = None, /, **arguments: Any) -> list[ir.Value]:
        """Leaves out the attributes that have their defaults, and the outputs past ``used``."""
        defaults = {attribute.name: attribute.default for attribute in op.attributes}
        node = op.node(
            name, **{key: x for key, x in arguments.items() if key not in defaults or x != defaults[key]}
        )
        node.resize_outputs(used or len(node.outputs))
        self.graph.append(node)
        return list(node.outputs)

    def stock(
        self,
        op_type: str,
        name: str,
        *inputs: Any,
        dims: Dims | None = None,
        dtype: ir.DataType | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """The output is like the first input, unless told otherwise. Floats and lists become constants."""
        values = [
            x
            if isinstance(x, ir.Value)
            else self.constant(f"{name}.{index}", np.float32(x) if isinstance(x, float) else x)
            for index, x in enumerate(inputs)
        ]
        shape = ir.Shape(dims_of(values[0]) if dims is None else dims)
        result = ir.Value(name=f"{name}.y", type=ir.TensorType(dtype or values[0].dtype), shape=shape)  # type: ignore[arg-type]
        self.graph.append(ir.node(op_type, values, attributes, outputs=[result], name=name))
        return result

    def split(self, name: str, x: ir.Value, count: int) -> list[ir.Value]:
        """Splits the last axis into equal parts."""
        *tokens, width = dims_of(x)
        shape = [*tokens, width // count]
        parts = [ir.Value(name=f"{name}.{i}", type=x.type, shape=ir.Shape(shape)) for i in range(count)]
        self.graph.append(ir.node("Split", [x], {"axis": -1, "num_outputs": count}, outputs=parts, name=name))
        return parts

    def embedding(self, name: str, ids: ir.Value, table: Matrix) -> ir.Value:
        if table.layout.order:
            raise InputError(
                f"'{table.name}' was quantized in activation order, which an embedding cannot take"
            )
        return self.ours(quant_embedding, name, ids=ids, **self.weights(table))[0]

    def weights(self, *matrices: Matrix) -> dict[str, Any]:
        """A node's arguments for matrices of one layout."""
        arguments: dict[str, Any] = {"k": matrices[0].k, "block_size": matrices[0].layout.block_size}
        for suffix, matrix in zip(PART_SUFFIXES, matrices, strict=False):
            if matrix.name not in self._weights:
                self._weights[matrix.name] = self._add_weight(matrix)
                self._weights[matrix.name]["weight"].meta[ORIGIN] = matrix.origin
            arguments |= {port + suffix: value for port, value in self._weights[matrix.name].items()}
        return arguments

    def products(self, *matrices: Matrix) -> dict[str, Any]:
        """The arguments of ``weights``, and the compute type, for a node that multiplies."""
        arguments = self.weights(*matrices)
        if matrices[0].layout.is_quantized:
            has_e2m1 = any(matrix.name in self._e2m1_weights for matrix in matrices)
            arguments["compute"] = "int8_fp4" if has_e2m1 and self._compute == "int8" else self._compute
        return arguments

    def _add_weight(self, matrix: Matrix) -> dict[str, ir.Value]:
        if not matrix.layout.is_quantized:
            dims = (matrix.rows, matrix.k)
            return {
                "weight": self.lazy(f"{matrix.name}.weight", matrix.dtype, dims, lambda: matrix.load().values)
            }
        weight = matrix.load()
        if (weight.gguf_type() or weight.format(matrix.layout.block_size)).is_e2m1:
            self._e2m1_weights.add(matrix.name)
        tables = dict(zip(_WEIGHT_PORTS, weight.tables(), strict=False))
        if "zero_points" in tables and tables["zero_points"].dtype == np.uint8:
            bits = weight.format(matrix.layout.block_size).bits
            if np.all(weight.zeros(bits) == 1 << (bits - 1)):
                del tables["zero_points"]
        return {
            port: add_initializer(self.graph, self._store.tensor(f"{matrix.name}.{port}", table))
            for port, table in tables.items()
        }

    def linear(
        self,
        name: str,
        x: ir.Value,
        matrices: Sequence[Matrix],
        bias: Array | None = None,
        stays_float: bool = False,
        **epilogue: Any,
    ) -> ir.Value:
        for matrix in matrices if stays_float else ():
            self.weights(matrix)["weight"].meta[STAYS_FLOAT] = True
        layout = matrices[0].layout
        if any(matrix.layout != layout for matrix in matrices):
            return self._separate_linears(name, x, matrices, bias, epilogue.get("activation"))
        if layout.order:
            x = self.stock("Gather", f"{name}.order", x, list(layout.order), axis=-1)
        if bias is not None:
            epilogue["bias"] = self.constant(f"{name}.bias", bias)
        return self.ours(quant_linear, name, x=x, **self.products(*matrices), **epilogue)[0]

    def _separate_linears(
        self, name: str, x: ir.Value, matrices: Sequence[Matrix], bias: Array | None, gate: str | None
    ) -> ir.Value:
        ends = np.cumsum([matrix.rows for matrix in matrices]).tolist()
        parts = [
            self.linear(
                f"{name}.{index}", x, [matrix], None if bias is None else bias[end - matrix.rows : end]
            )
            for index, (matrix, end) in enumerate(zip(matrices, ends, strict=True))
        ]
        if gate:
            return self.ours(gated_activation, name, gate=parts[0], up=parts[1], activation=gate)[0]
        return self.stock("Concat", name, *parts, dims=[*dims_of(x)[:-1], ends[-1]], axis=-1)
