"""QuantLinear as MatMulNBits, and QuantEmbedding as GatherBlockQuantized."""

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import quant_embedding
from catlass_ep.custom_ops._activations import emit_activation
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Site
from catlass_ep.custom_ops._linear.dense import PART_SUFFIXES, emit_product
from catlass_ep.custom_ops._linear.weight_inputs import format_at, gguf_type_at
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import array_of
from catlass_ep.export._output.store import add_initializer

# The value of the attribute accuracy_level that lets a kernel round activations to int8.
INT8_LEVEL = 4
TABLES = ("weight", "scales", "zero_points")


def suffixes_of(site: Site) -> list[str]:
    return [suffix for suffix in PART_SUFFIXES if f"weight{suffix}" in site.inputs]


def why_not(site: Site) -> str:
    """What onnxruntime lacks for the node's weights, if anything."""
    for suffix in suffixes_of(site):
        kind = gguf_type_at(site, suffix) or format_at(site, suffix)
        if kind and kind.name not in ("int4", "int8"):
            return f"has no fast op for {kind.name} weights; export the model's float checkpoint"
    return ""


def derived(
    sources: Sequence[ir.Value], label: str, dims: Sequence[int], make: Callable[..., Array]
) -> ir.Value:
    """A constant that is made from others' arrays only when it is written."""
    first = sources[0]
    assert first.graph is not None and first.dtype is not None
    tensor = ir.LazyTensor(
        lambda: ir.Tensor(np.ascontiguousarray(make(*map(array_of, sources)).reshape(dims))),
        first.dtype,
        ir.Shape(dims),
        name=f"{first.name}.{label}",
    )
    return add_initializer(first.graph, tensor)


def emit_linear(g: Builder, site: Site) -> list[ir.Value]:
    activation = site.attributes["activation"]
    if site.attributes["gated"]:
        gate, up = _emit_products(g, site, [[suffix] for suffix in suffixes_of(site)])
        y = g("Mul", _emit_fast_activation(g, activation, gate), up)
    else:
        # One product for queries, keys and values is faster than three.
        alike = groupby(suffixes_of(site), key=lambda suffix: _form_of(site, suffix))
        products = _emit_products(g, site, [list(suffixes) for _, suffixes in alike])
        z = products[0] if len(products) == 1 else g("Concat", *products, axis=-1)
        y = _emit_fast_activation(g, activation, z)
    return [g("Add", y, site.inputs["residual"]) if "residual" in site.inputs else y]


def _form_of(site: Site, suffix: str) -> list[object]:
    tables = (site.inputs.get(table + suffix) for table in TABLES)
    return [table and (table.dtype, dims_of(table)[1:]) for table in tables]


def _emit_products(g: Builder, site: Site, groups: list[list[str]]) -> list[ir.Value]:
    """One product, with its bias, for each group of the node's weights."""
    products = []
    widths = [sum(site.dims(f"weight{suffix}")[0] for suffix in group) for group in groups]
    for group, width, end in zip(groups, widths, accumulate(widths), strict=True):
        product = emit_product(g, Site(_stacked(site, group), site.attributes), "")
        if g.nodes[-1].op_type == "MatMulNBits" and site.attributes["compute"] != "fp32":
            g.nodes[-1].attributes.add(ir.AttrInt64("accuracy_level", INT8_LEVEL))
        if bias := site.inputs.get("bias"):
            product = g("Add", product, array_of(bias)[end - width : end])
        products.append(product)
    return products


def _stacked(site: Site, suffixes: list[str]) -> dict[str, ir.Value]:
    """The inputs of a node that has these weights as one."""
    inputs = {"x": site.inputs["x"]}
    for table in (table for table in TABLES if table + suffixes[0] in site.inputs):
        parts = [site.inputs[table + suffix] for suffix in suffixes]
        inputs[table] = parts[0]
        if len(parts) > 1:
            dims = [sum(dims_of(part)[0] for part in parts), *dims_of(parts[0])[1:]]
            inputs[table] = derived(parts, "stacked", dims, lambda *arrays: np.concatenate(arrays))
    return inputs


def _emit_fast_activation(g: Builder, name: str, x: ir.Value) -> ir.Value:
    """onnxruntime fuses this spelling of SiLU into one kernel, unlike the function body's more exact one."""
    return g("Mul", x, g("Sigmoid", x)) if name == "silu" else emit_activation(g, name, x)


def emit_embedding(g: Builder, site: Site) -> Sequence[ir.Value]:
    fmt = format_at(site, "")
    if fmt is None or "zero_points" in site.inputs:
        return quant_embedding.emit_body(g, site)
    rows, blocks, _ = site.dims("weight")
    block_size = site.attributes["block_size"]
    # onnxruntime folds these as it opens the model. The file holds a tied table only once.
    codes = g("Reshape", site.inputs["weight"], [rows, -1])
    scales = g("Expand", g.cast(site.inputs["scales"]), [rows, blocks])
    settings = {"bits": fmt.bits, "block_size": block_size, "gather_axis": 0, "quantize_axis": 1}
    y = g("com.microsoft.GatherBlockQuantized", codes, site.inputs["ids"], scales, **settings)
    k = site.attributes["k"]
    return [y if k == blocks * block_size else g.slice(y, -1, [0], [k])]
