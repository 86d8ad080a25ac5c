"""QuantLinear and QuantEmbedding."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import _activations as activations
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Arguments, Array, Differentiated, Dims, Op, Port, Site
from catlass_ep.custom_ops._formats.rotated import ROTATION, SUB_BLOCK, Rotated, emit_rotation
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.custom_ops._linear.weight_inputs import (
    BLOCK_DOC,
    COMPUTE_DOC,
    K_DOC,
    SCALES,
    WEIGHT,
    ZERO_POINTS,
    again,
    emit_rows,
    format_at,
    gguf_type_at,
    has_float_zero_points,
)

PART_SUFFIXES = ("", "_2", "_3")
# A linear op's backward pass also gives, under this name, the gradient of x @ W.T before the activation.
PRODUCTS = "products"

_FLOAT = ("float32",)
_N_BITS = "com.microsoft.MatMulNBits"


@Op
def quant_linear(
    x: Annotated[Array, Port(_FLOAT, "[..., K]", "The activations.")],
    weight: Annotated[Array, WEIGHT],
    scales: Annotated[Array | None, SCALES] = None,
    zero_points: Annotated[Array | None, ZERO_POINTS] = None,
    bias: Annotated[
        Array | None, Port(_FLOAT, "[rows of all weights]", "Added before the activation.")
    ] = None,
    residual: Annotated[Array | None, Port(_FLOAT, "that of `y`", "Added last.")] = None,
    weight_2: Annotated[Array | None, again(WEIGHT, "A second weight, with its own N and bits.")] = None,
    scales_2: Annotated[Array | None, again(SCALES)] = None,
    zero_points_2: Annotated[Array | None, again(ZERO_POINTS)] = None,
    weight_3: Annotated[Array | None, again(WEIGHT, "A third weight.")] = None,
    scales_3: Annotated[Array | None, again(SCALES)] = None,
    zero_points_3: Annotated[Array | None, again(ZERO_POINTS)] = None,
    *,
    k: Annotated[int, K_DOC],
    block_size: Annotated[int, BLOCK_DOC] = 32,
    compute: Annotated[str, COMPUTE_DOC] = "int8",
    activation: Annotated[str, activations.ACTIVATION_DOC] = "none",
    gated: Annotated[int, "1 needs exactly two weights of equal N: the gate and the up projection."] = 0,
) -> Annotated[Array, Port(_FLOAT, "[..., rows of all weights], or half that if gated", "The result.", "y")]:
    """Multiplies activations by up to three weights that share them, and applies an epilogue.

        W = (codes - zero_points) * scales
        z = x @ concat(W, W_2, W_3).T + bias
        y = activation(z) + residual
        y = activation(first half of z) * (second half of z) + residual    # if gated

    With `compute="int8"`, `x` is first rounded to 8 bits for the integer weights. Each run of 32 elements
    (16 if `block_size` is 16) becomes `round(x * r) / r`, with `r = 127 / max(abs(x))` and ties to even.
    A run that holds an infinity or a NaN makes its output row NaN. The function body always uses fp32.

    With `int8_token` the run is the whole row. That needs 8-bit weights with scales [N, 1] and no zero
    points. For a [rotated weight](formats.md#rotated-weights), `x` is rotated in fp32, and the run is always
    the whole row. `int8_fp4` is `int8` for weights of e2m1 too, which otherwise meet fp32 activations.
    Weights of floats or fp8 always do.
    """
    parts = [
        (weight, scales, zero_points),
        (weight_2, scales_2, zero_points_2),
        (weight_3, scales_3, zero_points_3),
    ]
    products = []
    for part in (Weight(values, *tables) for values, *tables in parts if values is not None):
        # A rotated weight is longer than k, and rounding puts a little of the activations into the rest.
        rounded = part.as_met(x, block_size, compute)
        products.append(rounded @ part.decode(rounded.shape[-1], block_size).T)
    z = np.concatenate(products, axis=-1) + (0 if bias is None else bias)
    if gated:
        gate, up = np.split(z, 2, axis=-1)
        y: Array = activations.activate(activation, gate) * up
    else:
        y = activations.activate(activation, z)
    return y if residual is None else y + residual


def _suffixes(site: Site) -> list[str]:
    return [suffix for suffix in PART_SUFFIXES if f"weight{suffix}" in site.inputs]


@quant_linear.shape_rule
def _quant_linear_shapes(site: Site) -> list[Dims]:
    columns = sum(site.dims(f"weight{suffix}")[0] for suffix in _suffixes(site))
    return [[*site.dims("x")[:-1], columns // 2 if site.attributes["gated"] else columns]]


def emit_product(g: Builder, site: Site, suffix: str) -> ir.Value:
    x = site.inputs["x"]
    weight = site.inputs[f"weight{suffix}"]
    k = site.attributes["k"]
    gguf = gguf_type_at(site, suffix)
    if gguf and not gguf.minimum:
        rows = site.dims(f"weight{suffix}")[0]
        return g(_N_BITS, x, *gguf.emit_blocks(g, weight, k), K=k, N=rows, bits=8, block_size=gguf.sub_block)
    fmt = format_at(site, suffix)
    if isinstance(fmt, Rotated):
        rows, groups, _ = site.dims(f"weight{suffix}")
        codes, sub_scales = fmt.emit_blocks(g, weight, groups)
        x = emit_rotation(g, x, k)
        scales = g("Mul", sub_scales, g.cast(site.inputs[f"scales{suffix}"]))
        return g(_N_BITS, x, codes, scales, K=groups * ROTATION, N=rows, bits=8, block_size=SUB_BLOCK)
    # Every supported onnxruntime has a MatMulNBits for these two formats.
    if fmt is None or fmt.name not in ("int4", "int8") or has_float_zero_points(site, suffix):
        return g("MatMul", x, g("Transpose", emit_rows(g, site, suffix)))
    rows, blocks, _ = site.dims(f"weight{suffix}")
    scales = g.cast(site.inputs[f"scales{suffix}"])
    zeros = site.inputs.get(f"zero_points{suffix}")
    if site.dims(f"scales{suffix}")[1] != blocks:
        scales = g("Expand", scales, [rows, blocks])
        if zeros is not None and fmt.bits == 4:
            low = g("BitwiseAnd", zeros, np.uint8(15))
            zeros = g("BitwiseOr", low, g("BitShift", low, np.uint8(4), direction="LEFT"))
        if zeros is not None:
            zeros = g("Expand", zeros, [rows, -(-blocks * fmt.bits // 8)])
    operands = [x, weight, scales] + ([] if zeros is None else [zeros])
    return g(_N_BITS, *operands, K=k, N=rows, bits=fmt.bits, block_size=site.attributes["block_size"])


@quant_linear.body
def _quant_linear_body(g: Builder, site: Site) -> list[ir.Value]:
    products = [emit_product(g, site, suffix) for suffix in _suffixes(site)]
    z = products[0] if len(products) == 1 else g("Concat", *products, axis=-1)
    if "bias" in site.inputs:
        z = g("Add", z, site.inputs["bias"])
    if site.attributes["gated"]:
        gate, up = g.several(2, "Split", z, axis=-1, num_outputs=2)
        y = g("Mul", activations.emit_activation(g, site.attributes["activation"], gate), up)
    else:
        y = activations.emit_activation(g, site.attributes["activation"], z)
    return [g("Add", y, site.inputs["residual"]) if "residual" in site.inputs else y]


def matmul_rows(x: Array, matrix: Array) -> Array:
    """x @ matrix as one product, where NumPy would loop over the leading axes of x."""
    return np.reshape(x.reshape(-1, x.shape[-1]) @ matrix, (*x.shape[:-1], -1))


@quant_linear.derivative
def differentiate_linear(args: Arguments, *clamping: float) -> Differentiated:
    """``clamping`` is the alpha, beta and limit of ExpertLinear."""
    z = matmul_rows(args.x, args.weight.T)
    if args.bias is not None:
        z += args.bias
    if args.gated:
        gate, up = np.split(z, 2, axis=-1)
        (y,), gate_backward = activations.differentiate_gate(args.activation, gate, up, *clamping)
    else:
        y, slope = activations.activate_with_slope(args.activation, z)

    def backward(dy: Array) -> dict[str, Array]:
        dz = np.concatenate(list(gate_backward(dy).values()), axis=-1) if args.gated else dy * slope()
        return {"x": matmul_rows(dz, args.weight), "residual": dy, PRODUCTS: dz}

    return [y if args.residual is None else y + args.residual], backward


@Op
def quant_embedding(
    ids: Annotated[Array, Port(("int64", "int32"), "any", "Rows to look up, each in [0, N).")],
    weight: Annotated[Array, WEIGHT],
    scales: Annotated[Array | None, SCALES] = None,
    zero_points: Annotated[Array | None, ZERO_POINTS] = None,
    *,
    k: Annotated[int, K_DOC],
    block_size: Annotated[int, BLOCK_DOC] = 32,
) -> Annotated[Array, Port(_FLOAT, "[..., K]", "The decoded rows.", "y")]:
    """Looks up rows of a weight stored as for QuantLinear.

    When a tied output layer uses the same inputs, the provider holds one packed copy for both.
    """
    if ids.size and not 0 <= ids.min() <= ids.max() < len(weight):
        raise ValueError(f"ids run from {ids.min()} to {ids.max()}, but the table has {len(weight)} rows")
    return Weight(weight, scales, zero_points).rows(ids.ravel()).decode(k, block_size).reshape(*ids.shape, k)


@quant_embedding.shape_rule
def _quant_embedding_shapes(site: Site) -> list[Dims]:
    return [[*site.dims("ids"), site.attributes["k"]]]


@quant_embedding.body
def _quant_embedding_body(g: Builder, site: Site) -> list[ir.Value]:
    ids = site.inputs["ids"]
    rows = emit_rows(g, site, "", g("Reshape", ids, [-1]))
    return [g.reshape(rows, g("Shape", ids), [site.attributes["k"]])]
