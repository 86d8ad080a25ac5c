"""Rewrites standard ONNX nodes as ``ai.catlass`` ones. A node that does not fit is left as it is."""

from collections.abc import Callable
from typing import Any

import numpy.typing as npt
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from catlass_ep.custom_ops import dot_product_attention, gated_activation, quant_linear, rms_norm
from catlass_ep.custom_ops._definition import Op
from catlass_ep.export._output.store import add_initializer
from catlass_ep.export._verify.verifier import Pass

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def mapping_passes(graph: ir.Graph) -> list[Pass]:
    rewriter = _Rewriter(graph)

    def apply(**rules: Callable[[ir.Node], None]) -> None:
        for node in list(graph):
            if node.graph is not None and node.domain == "" and node.op_type in rules and _plain_floats(node):
                rules[node.op_type](node)

    return [
        Pass("map_linear", lambda _: apply(Gemm=rewriter.gemm, MatMul=rewriter.matmul)),
        Pass("map_rms_norm", lambda _: apply(RMSNormalization=rewriter.rms_norm)),
        Pass("map_attention", lambda _: apply(Attention=rewriter.attention)),
        Pass("map_gated_activation", lambda _: apply(Mul=rewriter.gate)),
        Pass("remove_unused", RemoveUnusedNodesPass()),
    ]


def _plain_floats(node: ir.Node) -> bool:
    """Whether the node works on floats of known rank, and only its first output is used."""
    ranked = all(value is None or value.shape is not None for value in node.inputs)
    others_used = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    return ranked and not others_used and node.outputs[0].dtype in _FLOATS


def _dims(value: ir.Value | None) -> list[Any]:
    return [] if value is None or value.shape is None else list(value.shape)


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and (node.domain, node.op_type) == ("", op_type) else None


def _constant(value: ir.Value | None) -> npt.NDArray[Any] | None:
    if transpose := _producer(value, "Transpose"):
        source = _constant(transpose.inputs[0])
        return None if source is None else source.transpose(transpose.attributes.get_ints("perm"))
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def _activation_of(value: ir.Value | None) -> tuple[str, ir.Value | None] | None:
    """The name and the argument of the activation that gave ``value``."""
    if (gelu := _producer(value, "Gelu")) and gelu.attributes.get_string("approximate") == "tanh":
        return "gelu", gelu.inputs[0]
    if product := _producer(value, "Mul"):
        for x, other in (product.inputs, product.inputs[::-1]):
            if (sigmoid := _producer(other, "Sigmoid")) and sigmoid.inputs[0] is x:
                return "silu", x
    return None


class _Rewriter:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._weights: dict[tuple[Any, ...], tuple[npt.NDArray[Any], ir.Value]] = {}

    def gemm(self, node: ir.Node) -> None:
        x, weight, bias = (*node.inputs, None)[:3]
        matrix, attributes = _constant(weight), node.attributes
        scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
        if matrix is None or scaled or attributes.get_int("transA"):
            return
        matrix = matrix if attributes.get_int("transB", 0) else matrix.T
        if bias is None or _dims(bias) == [len(matrix)]:
            self._linear(node, node, x, matrix, bias)

    def matmul(self, node: ir.Node) -> None:
        x, matrix, product = node.inputs[0], _constant(node.inputs[1]), node.outputs[0]
        if matrix is None or matrix.ndim != 2:
            return
        last, bias = node, None
        if len(product.uses()) == 1 and not product.is_graph_output():
            ((user, index),) = product.uses()
            if user.op_type == "Add" and user.graph is node.graph:
                other = user.inputs[1 - index]
                if _dims(other) == [matrix.shape[1]] and _constant(other) is not None:
                    last, bias = user, other
        self._linear(node, last, x, matrix.T, bias)

    def rms_norm(self, node: ir.Node) -> None:
        x, weight = node.inputs
        last_axis = node.attributes.get_int("axis", -1) in (-1, len(_dims(x)) - 1)
        if last_axis and _dims(weight) == _dims(x)[-1:]:
            epsilon = node.attributes.get_float("epsilon", 1e-5)
            self._replace(node, rms_norm, node.name, {"x": x, "weight": weight}, epsilon=epsilon)

    def attention(self, node: ir.Node) -> None:
        q, k, v, mask, *cache = (*node.inputs, None)
        attributes = node.attributes
        if any(value is not None for value in cache) or attributes.get_float("softcap") or len(_dims(q)) != 4:
            return
        # Our op reads a scale of 0 as the default, and does not broadcast a mask along the keys.
        if attributes.get_float("scale") == 0 or (_dims(mask)[-1:] == [1] and _dims(k)[2] != 1):
            return
        operands = {"q": q, "k": k, "v": v, "mask": mask}
        scale, causal = attributes.get_float("scale", 0.0), attributes.get_int("is_causal", 0)
        self._replace(node, dot_product_attention, node.name, operands, scale=scale, causal=causal)

    def gate(self, node: ir.Node) -> None:
        for activated, up in (node.inputs, node.inputs[::-1]):
            found = _activation_of(activated)
            if found and _dims(found[1]) == _dims(up) and None not in _dims(up):
                return self._replace(
                    node, gated_activation, node.name, {"gate": found[1], "up": up}, activation=found[0]
                )

    def _linear(
        self,
        first: ir.Node,
        last: ir.Node,
        x: ir.Value | None,
        matrix: npt.NDArray[Any],
        bias: ir.Value | None,
    ) -> None:
        # Layers that share a parameter share its initializers. Keeping the matrix keeps its address unique.
        key = (matrix.ctypes.data, matrix.shape, matrix.strides)
        if key not in self._weights:
            weight = add_initializer(self._graph, ir.Tensor(matrix, name=f"{first.name}.weight"))
            self._weights[key] = (matrix, weight)
        operands = {"x": x, "bias": bias}
        self._replace(
            last, quant_linear, first.name, operands, k=matrix.shape[1], weight=self._weights[key][1]
        )

        if first is not last:
            self._graph.remove(first, safe=True)

    def _replace(
        self, old: ir.Node, op: Op, name: str | None, operands: dict[str, ir.Value | None], **others: Any
    ) -> None:
        """Our ops compute in fp32, so half-precision operands and results are cast."""
        nodes: list[ir.Node] = []

        def cast(value: ir.Value, dtype: ir.DataType | None, role: str) -> ir.Value:
            if value.dtype == dtype or value.dtype == ir.DataType.BOOL or dtype is None:
                return value
            result = ir.Value(name=f"{name}.{role}_cast", type=ir.TensorType(dtype), shape=value.shape)
            nodes.append(ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result], name=result.name))
            return result

        inputs = {
            port: cast(value, ir.DataType.FLOAT, port)
            for port, value in operands.items()
            if value is not None
        }
        node = op.node(str(name), **inputs, **others)
        node.resize_outputs(1)
        nodes.append(node)
        result = cast(node.outputs[0], old.outputs[0].dtype, "y")
        for new in nodes:
            new.metadata_props.update(old.metadata_props)
        ir.convenience.replace_nodes_and_values(self._graph, old, [old], nodes, old.outputs[:1], [result])
