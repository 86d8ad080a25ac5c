"""QuantLinear and QuantEmbedding."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import ACTIVATION_DOC, activate, emit_activation
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site
from catlass_ep.custom_ops._weights import ACTIVATION_GROUP, Weight, round_activations

PART_SUFFIXES = ("", "_2", "_3")

_FLOAT = ("float32",)
_WEIGHT = Port(
    ("uint8", "float32", "float16", "bfloat16"),
    "[N, blocks, block_size * bits / 8], or [N, K] for floats",
    "Unsigned codes of 4 or 8 bits, the even k in the low nibble; or an unquantized matrix.",
    sizes_body=True,
)
_SCALES = Port(
    ("float32", "float16"),
    "[N, blocks] or [N, 1]",
    "One for each block or each row of codes.",
    sizes_body=True,
)
_ZERO_POINTS = Port(
    ("uint8",), "[N, ceil(scales in a row * bits / 8)]", "Packed like the codes. The default is 8 or 128."
)
_K_DOC = "K, the length of a row of the weight."
_BLOCK_DOC = "Codes in a block: a power of two, 16 or more. blocks = ceil(K / block_size)."


def _again(port: Port, doc: str = "Likewise.") -> Port:
    return replace(port, shape="as above", doc=doc)


@Op
def quant_linear(
    x: Annotated[Array, Port(_FLOAT, "[..., K]", "The activations.")],
    weight: Annotated[Array, _WEIGHT],
    scales: Annotated[Array | None, _SCALES] = None,
    zero_points: Annotated[Array | None, _ZERO_POINTS] = None,
    bias: Annotated[
        Array | None, Port(_FLOAT, "[rows of all weights]", "Added before the activation.")
    ] = None,
    residual: Annotated[Array | None, Port(_FLOAT, "that of `y`", "Added last.")] = None,
    weight_2: Annotated[Array | None, _again(_WEIGHT, "A second weight, with its own N and bits.")] = None,
    scales_2: Annotated[Array | None, _again(_SCALES)] = None,
    zero_points_2: Annotated[Array | None, _again(_ZERO_POINTS)] = None,
    weight_3: Annotated[Array | None, _again(_WEIGHT, "A third weight.")] = None,
    scales_3: Annotated[Array | None, _again(_SCALES)] = None,
    zero_points_3: Annotated[Array | None, _again(_ZERO_POINTS)] = None,
    *,
    k: Annotated[int, _K_DOC],
    block_size: Annotated[int, _BLOCK_DOC] = 32,
    compute: Annotated[
        str, "`int8`, `int8_token` or `fp32`. The session option `compute` can turn int8 on or off."
    ] = "int8",
    activation: Annotated[str, ACTIVATION_DOC] = "none",
    gated: Annotated[int, "1 needs exactly two weights of equal N: the gate and the up projection."] = 0,
) -> Annotated[Array, Port(_FLOAT, "[..., rows of all weights], or half that if gated", "The result.", "y")]:
    """Multiplies activations by up to three weights that share them, and applies an epilogue.

        W = (codes - zero_points) * scales
        z = x @ concat(W, W_2, W_3).T + bias
        y = activation(z) + residual
        y = activation(first half of z) * (second half of z) + residual    # if gated

    With `compute="int8"`, `x` is first rounded to 8 bits for the quantized weights. Each run of 32 elements
    (16 if `block_size` is 16) becomes `round(x * r) / r`, with `r = 127 / max(abs(x))` and ties to even.
    A run that holds an infinity or a NaN makes its output row NaN. The function body always uses fp32.

    With `int8_token` the run is the whole row. That needs 8-bit weights with scales [N, 1] and no zero
    points.
    """
    run = k if compute == "int8_token" else min(block_size, ACTIVATION_GROUP)
    rounded = x if compute == "fp32" else round_activations(x, run)
    parts = [
        (weight, scales, zero_points),
        (weight_2, scales_2, zero_points_2),
        (weight_3, scales_3, zero_points_3),
    ]
    products = [
        (x if part_scales is None else rounded) @ Weight(values, part_scales, zeros).decode(k, block_size).T
        for values, part_scales, zeros in parts
        if values is not None
    ]
    z = np.concatenate(products, axis=-1) + (0 if bias is None else bias)
    if gated:
        gate, up = np.split(z, 2, axis=-1)
        y: Array = activate(activation, gate) * up
    else:
        y = activate(activation, z)
    return y if residual is None else y + residual


def _suffixes(site: Site) -> list[str]:
    return [suffix for suffix in PART_SUFFIXES if f"weight{suffix}" in site.inputs]


@quant_linear.shape_rule
def _quant_linear_shapes(site: Site) -> list[Dims]:
    columns = sum(site.dims(f"weight{suffix}")[0] for suffix in _suffixes(site))
    return [[*site.dims("x")[:-1], columns // 2 if site.attributes["gated"] else columns]]


def _emit_product(g: Builder, site: Site, suffix: str) -> ir.Value:
    x, weight = site.inputs["x"], site.inputs[f"weight{suffix}"]
    if weight.dtype != ir.DataType.UINT8:
        return g("MatMul", x, g("Transpose", g.cast(weight)))
    rows, blocks, block_bytes = site.dims(f"weight{suffix}")
    block_size = site.attributes["block_size"]
    bits = 8 * block_bytes // block_size
    scales, zeros = g.cast(site.inputs[f"scales{suffix}"]), site.inputs.get(f"zero_points{suffix}")
    if site.dims(f"scales{suffix}")[1] != blocks:
        scales = g("Expand", scales, [rows, blocks])
        if zeros is not None and bits == 4:
            low = g("BitwiseAnd", zeros, np.uint8(15))
            zeros = g("BitwiseOr", low, g("BitShift", low, np.uint8(4), direction="LEFT"))
        if zeros is not None:
            zeros = g("Expand", zeros, [rows, -(-blocks * bits // 8)])
    operands = [x, weight, scales] + ([] if zeros is None else [zeros])
    return g(
        "com.microsoft.MatMulNBits",
        *operands,
        K=site.attributes["k"],
        N=rows,
        bits=bits,
        block_size=block_size,
    )


@quant_linear.body
def _quant_linear_body(g: Builder, site: Site) -> list[ir.Value]:
    products = [_emit_product(g, site, suffix) for suffix in _suffixes(site)]
    z = products[0] if len(products) == 1 else g("Concat", *products, axis=-1)
    if "bias" in site.inputs:
        z = g("Add", z, site.inputs["bias"])
    if site.attributes["gated"]:
        gate, up = g.several(2, "Split", z, axis=-1, num_outputs=2)
        y = g("Mul", emit_activation(g, site.attributes["activation"], gate), up)
    else:
        y = emit_activation(g, site.attributes["activation"], z)
    return [g("Add", y, site.inputs["residual"]) if "residual" in site.inputs else y]


@Op
def quant_embedding(
    ids: Annotated[Array, Port(("int64", "int32"), "any", "Rows to look up, each in [0, N).")],
    weight: Annotated[Array, _WEIGHT],
    scales: Annotated[Array | None, _SCALES] = None,
    zero_points: Annotated[Array | None, _ZERO_POINTS] = None,
    *,
    k: Annotated[int, _K_DOC],
    block_size: Annotated[int, _BLOCK_DOC] = 32,
) -> Annotated[Array, Port(_FLOAT, "[..., K]", "The decoded rows.", "y")]:
    """Looks up rows of a weight stored as for QuantLinear.

    When a tied output layer uses the same inputs, the provider holds one packed copy for both.
    """
    if ids.size and not 0 <= ids.min() <= ids.max() < len(weight):
        raise ValueError(f"ids run from {ids.min()} to {ids.max()}, but the table has {len(weight)} rows")
    rows: list[Any] = [
        None if table is None else table[ids.ravel()] for table in (weight, scales, zero_points)
    ]
    return Weight(*rows).decode(k, block_size).reshape(*ids.shape, k)


@quant_embedding.shape_rule
def _quant_embedding_shapes(site: Site) -> list[Dims]:
    return [[*site.dims("ids"), site.attributes["k"]]]


@quant_embedding.body
def _quant_embedding_body(g: Builder, site: Site) -> list[ir.Value]:
    ids, weight = site.inputs["ids"], site.inputs["weight"]
    if weight.dtype != ir.DataType.UINT8:
        return [g.cast(g("Gather", weight, ids))]
    _, blocks, block_bytes = site.dims("weight")
    k, block_size = site.attributes["k"], site.attributes["block_size"]
    bits = 8 * block_bytes // block_size
    flat_ids = g("Reshape", ids, [-1])

    def look_up_codes(table: ir.Value, shape: list[int]) -> ir.Value:
        codes = g("Gather", table, flat_ids)
        if bits == 4:
            codes = g("Unsqueeze", codes, [-1])
            high = g("BitShift", codes, np.uint8(4), direction="RIGHT")
            codes = g("Concat", g("BitwiseAnd", codes, np.uint8(15)), high, axis=-1)
        return g.cast(g("Reshape", codes, shape))

    zero: ir.Value | float = float(1 << (bits - 1))
    if "zero_points" in site.inputs:
        count = site.dims("scales")[1]
        stored = look_up_codes(site.inputs["zero_points"], [0, count + count % 2 * (bits == 4), 1])
        zero = g.slice(stored, 1, [0], [count])
    scales = g("Unsqueeze", g.cast(g("Gather", site.inputs["scales"], flat_ids)), [-1])
    decoded = g("Mul", g("Sub", look_up_codes(weight, [0, blocks, block_size]), zero), scales)
    rows = g.slice(g("Reshape", decoded, [0, blocks * block_size]), 1, [0], [k])
    return [g("Reshape", rows, g("Concat", g("Shape", ids), [k], axis=0), allowzero=1)]
