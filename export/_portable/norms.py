"""RMS norms as onnxruntime's SimplifiedLayerNormalization, which every provider has."""

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Site
from catlass_ep.export._graph.builder import plain_dims

_NORM = "SimplifiedLayerNormalization"


def emit_rms_norm(g: Builder, site: Site) -> list[ir.Value]:
    return [g(_NORM, site.inputs["x"], site.inputs["weight"], epsilon=site.attributes["epsilon"])]


def emit_head_norm(g: Builder, site: Site) -> list[ir.Value]:
    x = site.inputs["x"]
    heads, size = site.dims("weight")
    start = site.attributes["start"]
    end = start + heads * size
    by_head = g("Reshape", g.slice(x, -1, [start], [end]), [0, 0, heads, size])
    units = g(_NORM, by_head, np.ones(size, np.float32), epsilon=site.attributes["epsilon"])
    normed = g("Reshape", g("Mul", units, site.inputs["weight"]), [0, 0, heads * size])
    before = [g.slice(x, -1, [0], [start])] if start else []
    after = [g.slice(x, -1, [end])] if end < site.dims("x")[-1] else []
    return [g("Concat", *before, normed, *after, axis=-1)]


def fuse_residuals(graph: ir.Graph) -> None:
    """Joins each norm of the stream with the addition before it, which onnxruntime does not do by itself."""
    for norm in [node for node in graph if node.op_type == _NORM]:
        total, gains = norm.inputs
        assert total is not None
        addition = total.producer()
        if addition is None or addition.op_type != "Add" or not _adds_alike(addition):
            continue
        operands = [*addition.inputs, gains]
        fused = ir.node(
            f"Skip{_NORM}", operands, norm.attributes, domain="com.microsoft", num_outputs=4, name=norm.name
        )
        normed, mean, inverse_deviation, stream = fused.outputs
        mean.name = inverse_deviation.name = ""
        old = [norm.outputs[0], total]
        ir.convenience.replace_nodes_and_values(
            graph, addition, [norm, addition], [fused], old, [normed, stream]
        )


def _adds_alike(addition: ir.Node) -> bool:
    """Whether nothing is broadcast. A product that this pass made has no shape yet, but has the stream's."""
    shapes = [plain_dims(value) for value in (*addition.inputs, *addition.outputs) if value and value.shape]
    is_constant = [value is not None and _is_constant(value) for value in addition.inputs]
    return not any(is_constant) and all(shape == shapes[0] for shape in shapes)


def _is_constant(value: ir.Value) -> bool:
    return ir.convenience.get_const_tensor(value) is not None
