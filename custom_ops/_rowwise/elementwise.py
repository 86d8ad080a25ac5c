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
    x: Annotated[Array, Port(_FLOAT, "[..., W]", "Rows that hold the heads.")],
    weight: Annotated[Array, Port(_FLOAT, "[heads, D], heads * D <= W", "Multiplies each normalized head.")],
    *,
    epsilon: Annotated[float, "Added to the mean square."] = 1e-6,
    start: Annotated[int, "The column of the first head."] = 0,
) -> Annotated[Array, Port(_FLOAT, "[..., W]", "The result.", "y")]:
    """RmsNorm of each head in a part of a row. The rest of the row is copied.

    It serves the queries and keys of a joint projection, or the latent part of a key.
    """
    before, heads, after = np.split(x, [start, start + weight.size], axis=-1)
    normalized = rms_norm(heads.reshape(*x.shape[:-1], *weight.shape), weight, epsilon=epsilon)[0]
    return np.concatenate([before, normalized.reshape(heads.shape), after], axis=-1)


@head_norm.shape_rule
def _head_norm_shapes(site: Site) -> list[Dims]:
    return [site.dims("x")]


def _emit_group_norm(g: Builder, site: Site, x: ir.Value) -> ir.Value:
    weight = site.inputs["weight"]
    groups = g.reshape(x, g("Shape", x, end=-1), g("Shape", weight))
    root = g("Sqrt", g("Add", g("ReduceMean", g("Mul", groups, groups), [-1]), site.attributes["epsilon"]))
    return g.reshape(g("Mul", g("Div", groups, root), weight), g("Shape", x))


@head_norm.body
def _head_norm_body(g: Builder, site: Site) -> list[ir.Value]:
    x, start = site.inputs["x"], [site.attributes["start"]]
    end = g("Add", g("ReduceProd", g("Shape", site.inputs["weight"])), start)
    normalized = _emit_group_norm(g, site, g.slice(x, -1, start, end))
    return [g("Concat", g.slice(x, -1, [0], start), normalized, g.slice(x, -1, end), axis=-1)]


@Op
def gated_norm(
    x: Annotated[Array, Port(_FLOAT, "[..., G * D]", "Rows of G groups.")],
    gate: Annotated[Array, Port(_FLOAT, "[..., G * D or more]", "The last G * D columns are the gate.")],
    weight: Annotated[Array, Port(_FLOAT, "[G, D]", "Multiplies each normalized group.")],
    *,
    epsilon: Annotated[float, "Added to the mean square."] = 1e-6,
    gate_first: Annotated[int, "1 applies the gate before the norm, as Mamba-2 does."] = 0,
) -> Annotated[Array, Port(_FLOAT, "that of `x`", "The result.", "y")]:
    """The norm behind linear attention: an RmsNorm of each group, and a gate.

    y = norm(x) * weight * silu(gate)
    y = norm(x * silu(gate)) * weight    # with gate_first
    """
    factors = activate("silu", gate[..., gate.shape[-1] - x.shape[-1] :].astype(np.float64))
    if gate_first:
        return np.asarray(head_norm(x * factors, weight, epsilon=epsilon))
    return np.asarray(head_norm(x, weight, epsilon=epsilon) * factors)


@gated_norm.shape_rule
def _gated_norm_shapes(site: Site) -> list[Dims]:
    return [site.dims("x")]


@gated_norm.body
def _gated_norm_body(g: Builder, site: Site) -> list[ir.Value]:
    x, gate = site.inputs["x"], site.inputs["gate"]
    factors = emit_activation(g, "silu", g.slice(gate, -1, g("Sub", g.size(gate, -1), g.size(x, -1))))
    if site.attributes["gate_first"]:
        return [_emit_group_norm(g, site, g("Mul", x, factors))]
    return [g("Mul", _emit_group_norm(g, site, x), factors)]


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
