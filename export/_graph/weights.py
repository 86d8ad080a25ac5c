"""The weights of a graph's QuantLinear, ExpertLinear and QuantEmbedding nodes."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import DOMAIN, OPS
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._linear.dense import PART_SUFFIXES

# Marks, in its `meta`, a small matrix that is too sensitive to quantize.
STAYS_FLOAT = "catlass_ep.stays_float"
# In a weight's `meta`: its Origin, if it is a linear module of a decoder.
ORIGIN = "catlass_ep.origin"
_PORTS = [f"weight{suffix}" for suffix in PART_SUFFIXES]


def weights_of(node: ir.Node) -> list[ir.Value]:
    if node.domain != DOMAIN or node.op_type not in ("QuantLinear", "ExpertLinear", "QuantEmbedding"):
        return []
    inputs = OPS[node.op_type].site(node).inputs
    return [inputs[port] for port in _PORTS if port in inputs]


def all_weights(graph: ir.Graph) -> list[ir.Value]:
    """The constant ones, in the order of first use."""
    weights = (weight for node in graph for weight in weights_of(node))
    return list(dict.fromkeys(weight for weight in weights if weight.is_initializer()))


def is_quantizable(weight: ir.Value) -> bool:
    is_float = weight.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return is_float and not weight.meta.get(STAYS_FLOAT)


def array_of(constant: ir.Value) -> Array:
    assert constant.const_value is not None
    return constant.const_value.numpy()


def floats_of(constant: ir.Value) -> Array:
    return array_of(constant).astype(np.float32)


def is_tied(weight: ir.Value) -> bool:
    """Whether an embedding and an output layer share it."""
    return len({use.node.op_type for use in weight.uses()}) > 1


def change_lazily(constant: ir.Value, change: Callable[[Array], Array]) -> None:
    """Makes a constant an fp32 function of its old value, computed whenever it is read."""
    old = constant.const_value
    assert old is not None
    constant.type = ir.TensorType(ir.DataType.FLOAT)
    constant.const_value = ir.LazyTensor(
        lambda: ir.Tensor(change(old.numpy().astype(np.float32))),
        ir.DataType.FLOAT,
        ir.Shape(old.shape.numpy()),
        name=old.name,
    )


def scale(constant: ir.Value, factors: Array) -> None:
    if (factors != 1).any():
        change_lazily(constant, lambda values: values * factors)


def scale_rows(weight: ir.Value, factors: Array) -> None:
    """A weight must be scaled by this or by ``scale_columns``, which keep its origin true for adapters."""
    scale(weight, factors[:, None])
    if origin := weight.meta.get(ORIGIN):
        weight.meta[ORIGIN] = replace(origin, row_factors=origin.row_factors * factors)


def scale_columns(node: ir.Node, factors: Array) -> None:
    for weight in weights_of(node):
        scale(weight, factors)
        if origin := weight.meta.get(ORIGIN):
            weight.meta[ORIGIN] = replace(origin, column_factors=origin.column_factors * factors)
