"""RmsNorm, HeadNorm and GatedActivation."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import ACTIVATION_DOC, activate, emit_activation
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site

_FLOAT = ("float32",)


@Op
def rms_norm(
    x: Annotated[Array, Port(_FLOAT, "[..., H]", "The rows to normalize.")],
    weight: Annotated[Array, Port(_FLOAT, "[H]", "Multiplies each normalized row.")],
    residual: Annotated[Array | None, Port(_FLOAT, "[..., H]", "Added to `x` first.")] = None,
    *,
    epsilon: Annotated[float, "Added to the mean square."] = 1e-6,
) -> Annotated[
    tuple[Array, Array],
    Port(_FLOAT, "[..., H]", "The normalized rows.", "y"),
    Port(_FLOAT, "[..., H]", "`x + residual`.", "sum", optional=True),
]:
    """Root-mean-square normalization along the last axis, with a residual add in front.

        sum = x + residual
        y = sum / sqrt(mean(sum ** 2) + epsilon) * weight

    `residual` may also have just the trailing axes of `x`, and is then repeated.
    """
    total = x.astype(np.float64) + (0 if residual is None else residual)
    return total / np.sqrt(np.mean(total**2, axis=-1, keepdims=True) + epsilon) * weight, total


@rms_norm.shape_rule
def _rms_norm_shapes(site: Site) -> list[Dims]:
    return [site.dims("x")] * 2


@rms_norm.body
def _rms_norm_body(g: Builder, site: Site) -> list[ir.Value]:
    x = site.inputs["x"]
    total = g("Add", x, site.inputs["residual"]) if "residual" in site.inputs else g("Identity", x)
    return [g("RMSNormalization", total, site.inputs["weight"], epsilon=site.attributes["epsilon"]), total]


@Op
def head_norm(
    x: Annotated[Array, Port(_FLOAT, "[..., W]", "Rows that start with the heads.")],
    weight: Annotated[Array, Port(_FLOAT, "[heads, D], heads * D <= W", "Multiplies each normalized head.")],
    *,
    epsilon: Annotated[float, "Added to the mean square."] = 1e-6,
) -> Annotated[Array, Port(_FLOAT, "[..., W]", "The result.", "y")]:
    """RmsNorm of each head at the start of a row. The rest of the row is copied.

    It serves the queries and keys of a joint projection, or the latent part of a key.
    """
    heads = x[..., : weight.size].reshape(*x.shape[:-1], *weight.shape)
    normalized = rms_norm(heads, weight, epsilon=epsilon)[0].reshape(*x.shape[:-1], weight.size)
    return np.concatenate([normalized, x[..., weight.size :]], axis=-1)


@head_norm.shape_rule
def _head_norm_shapes(site: Site) -> list[Dims]:
    return [site.dims("x")]


@head_norm.body
def _head_norm_body(g: Builder, site: Site) -> list[ir.Value]:
    x, weight = site.inputs["x"], site.inputs["weight"]
    rows, width = g("Shape", x, end=-1), g("ReduceProd", g("Shape", weight))
    heads = g.reshape(g.slice(x, -1, [0], width), rows, g("Shape", weight))
    root = g("Sqrt", g("Add", g("ReduceMean", g("Mul", heads, heads), [-1]), site.attributes["epsilon"]))
    normalized = g.reshape(g("Mul", g("Div", heads, root), weight), rows, width)
    return [g("Concat", normalized, g.slice(x, -1, width), axis=-1)]


@Op
def gated_activation(
    gate: Annotated[Array, Port(_FLOAT, "any", "Goes through the activation.")],
    up: Annotated[Array, Port(_FLOAT, "that of `gate`", "Multiplies the result.")],
    *,
    activation: Annotated[str, ACTIVATION_DOC] = "silu",
) -> Annotated[Array, Port(_FLOAT, "that of `gate`", "The product.", "y")]:
    """The activation of a gated MLP, such as SwiGLU.

        y = activation(gate) * up

    QuantLinear offers the same as an epilogue.
    """
    result: Array = activate(activation, gate.astype(np.float64)) * up
    return result


@gated_activation.shape_rule
def _gated_activation_shapes(site: Site) -> list[Dims]:
    return [site.dims("gate")]


@gated_activation.body
def _gated_activation_body(g: Builder, site: Site) -> list[ir.Value]:
    return [
        g("Mul", emit_activation(g, site.attributes["activation"], site.inputs["gate"]), site.inputs["up"])
    ]
