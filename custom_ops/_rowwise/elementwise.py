"""RmsNorm, HeadNorm, GatedNorm and GatedActivation."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import ACTIVATION_DOC, activate, differentiate_gate, emit_activation
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Arguments, Array, Differentiated, Op, Port, Site

_FLOAT = ("float32",)


def differentiate_norm(x: Array, weight: Array, epsilon: float) -> Differentiated:
    """The RMS norm along the last axis, in the type of x. The references use its forward pass too."""
    factor = 1 / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon)
    unit = x * factor

    def backward(dy: Array) -> dict[str, Array]:
        d_unit = dy * weight
        return {"x": (d_unit - unit * (np.vecdot(d_unit, unit)[..., None] / x.shape[-1])) * factor}

    return [unit * weight], backward


def _differentiate_heads(x: Array, weight: Array, epsilon: float, start: int = 0) -> Differentiated:
    """The RMS norm of each head in the columns from ``start`` on. Other columns pass unchanged."""
    end = start + weight.size

    def heads_of(rows: Array) -> Array:
        return rows[..., start:end].reshape(*x.shape[:-1], *weight.shape)

    def with_heads(rows: Array, heads: Array) -> Array:
        middle = heads.reshape(*x.shape[:-1], weight.size)
        return np.concatenate([rows[..., :start], middle, rows[..., end:]], axis=-1)

    (y,), backward = differentiate_norm(heads_of(x), weight, epsilon)
    return [with_heads(x, y)], lambda dy: {"x": with_heads(dy, backward(heads_of(dy))["x"])}


@Op
def rms_norm(
    x: Annotated[Array, Port(_FLOAT, "[..., H]", "The rows to normalize.")],
    weight: Annotated[Array, Port(_FLOAT, "[H]", "Multiplies each normalized row.")],
    residual: Annotated[Array | None, Port(_FLOAT, "[..., H]", "Added to `x` first.")] = None,
    *,
    epsilon: Annotated[float, "Added to the mean square."] = 1e-6,
) -> Annotated[
    tuple[Array, Array],
    Port(_FLOAT, "[..., H]", "The normalized rows.", "y", like="x"),
    Port(_FLOAT, "[..., H]", "`x + residual`.", "sum", optional=True, like="x"),
]:
    """Root-mean-square normalization along the last axis, with a residual add in front.

        sum = x + residual
        y = sum / sqrt(mean(sum ** 2) + epsilon) * weight

    `residual` may also have just the trailing axes of `x`, and is then repeated.
    """
    total = x.astype(np.float64) + (0 if residual is None else residual)
    (y,), _ = differentiate_norm(total, weight, epsilon)
    return y, total


@rms_norm.body
def _rms_norm_body(g: Builder, site: Site) -> list[ir.Value]:
    x = site.inputs["x"]
    total = g("Add", x, site.inputs["residual"]) if "residual" in site.inputs else g("Identity", x)
    return [g("RMSNormalization", total, site.inputs["weight"], epsilon=site.attributes["epsilon"]), total]


@rms_norm.derivative
def _rms_norm_derivative(args: Arguments) -> Differentiated:
    if args.residual is not None:
        raise NotImplementedError("a residual")
    return differentiate_norm(args.x, args.weight, args.epsilon)


@Op
def head_norm(
    x: Annotated[Array, Port(_FLOAT, "[..., W]", "Rows that hold the heads.")],
    weight: Annotated[Array, Port(_FLOAT, "[heads, D], heads * D <= W", "Multiplies each normalized head.")],
    *,
    epsilon: Annotated[float, "Added to the mean square."] = 1e-6,
    start: Annotated[int, "The column of the first head."] = 0,
) -> Annotated[Array, Port(_FLOAT, "[..., W]", "The result.", "y", like="x")]:
    """RmsNorm of each head in a part of a row. The rest of the row is copied.

    It serves the queries and keys of a joint projection, or the latent part of a key.
    """
    (y,), _ = _differentiate_heads(x.astype(np.float64), weight, epsilon, start)
    return y


def _emit_group_norm(g: Builder, site: Site, x: ir.Value) -> ir.Value:
    weight = site.inputs["weight"]
    groups = g.reshape(x, g("Shape", x, end=-1), g("Shape", weight))
    root = g("Sqrt", g("Add", g("ReduceMean", g("Mul", groups, groups), [-1]), site.attributes["epsilon"]))
    return g.reshape(g("Mul", g("Div", groups, root), weight), g("Shape", x))


@head_norm.body
def _head_norm_body(g: Builder, site: Site) -> list[ir.Value]:
    x = site.inputs["x"]
    start = [site.attributes["start"]]
    end = g("Add", g("ReduceProd", g("Shape", site.inputs["weight"])), start)
    normalized = _emit_group_norm(g, site, g.slice(x, -1, start, end))
    return [g("Concat", g.slice(x, -1, [0], start), normalized, g.slice(x, -1, end), axis=-1)]


@head_norm.derivative
def _head_norm_derivative(args: Arguments) -> Differentiated:
    return _differentiate_heads(args.x, args.weight, args.epsilon, args.start)


@Op
def gated_norm(
    x: Annotated[Array, Port(_FLOAT, "[..., G * D]", "Rows of G groups.")],
    gate: Annotated[Array, Port(_FLOAT, "[..., G * D or more]", "The last G * D columns are the gate.")],
    weight: Annotated[Array, Port(_FLOAT, "[G, D]", "Multiplies each normalized group.")],
    *,
    epsilon: Annotated[float, "Added to the mean square."] = 1e-6,
    gate_first: Annotated[int, "1 applies the gate before the norm, as Mamba-2 does."] = 0,
) -> Annotated[Array, Port(_FLOAT, "that of `x`", "The result.", "y", like="x")]:
    """The norm behind linear attention: an RmsNorm of each group, and a gate.

    y = norm(x) * weight * silu(gate)
    y = norm(x * silu(gate)) * weight    # with gate_first
    """
    factors = activate("silu", gate[..., gate.shape[-1] - x.shape[-1] :].astype(np.float64))
    if gate_first:
        return np.asarray(head_norm(x * factors, weight, epsilon=epsilon))
    return np.asarray(head_norm(x, weight, epsilon=epsilon) * factors)


@gated_norm.body
def _gated_norm_body(g: Builder, site: Site) -> list[ir.Value]:
    x = site.inputs["x"]
    gate = site.inputs["gate"]
    factors = emit_activation(g, "silu", g.slice(gate, -1, g("Sub", g.size(gate, -1), g.size(x, -1))))
    if site.attributes["gate_first"]:
        return [_emit_group_norm(g, site, g("Mul", x, factors))]
    return [g("Mul", _emit_group_norm(g, site, x), factors)]


@gated_norm.derivative
def _gated_norm_derivative(args: Arguments) -> Differentiated:
    unread = args.gate.shape[-1] - args.x.shape[-1]
    if args.gate_first:
        (gated,), gate_backward = differentiate_gate("silu", args.gate[..., unread:], args.x)
        outputs, norm_backward = _differentiate_heads(gated, args.weight, args.epsilon)
    else:
        (normed,), norm_backward = _differentiate_heads(args.x, args.weight, args.epsilon)
        outputs, gate_backward = differentiate_gate("silu", args.gate[..., unread:], normed)

    def backward(dy: Array) -> dict[str, Array]:
        gradients = gate_backward(norm_backward(dy)["x"] if args.gate_first else dy)
        dx = gradients["up"] if args.gate_first else norm_backward(gradients["up"])["x"]
        return {"x": dx, "gate": np.pad(gradients["gate"], [(0, 0), (0, 0), (unread, 0)])}

    return outputs, backward


@Op
def gated_activation(
    gate: Annotated[Array, Port(_FLOAT, "any", "Goes through the activation.")],
    up: Annotated[Array, Port(_FLOAT, "that of `gate`", "Multiplies the result.")],
    *,
    activation: Annotated[str, ACTIVATION_DOC] = "silu",
) -> Annotated[Array, Port(_FLOAT, "that of `gate`", "The product.", "y", like="gate")]:
    """The activation of a gated MLP, such as SwiGLU.

        y = activation(gate) * up

    QuantLinear offers the same as an epilogue.
    """
    return np.asarray(activate(activation, gate.astype(np.float64)) * up)


@gated_activation.body
def _gated_activation_body(g: Builder, site: Site) -> list[ir.Value]:
    activated = emit_activation(g, site.attributes["activation"], site.inputs["gate"])
    return [g("Mul", activated, site.inputs["up"])]


@gated_activation.derivative
def _gated_activation_derivative(args: Arguments) -> Differentiated:
    return differentiate_gate(args.activation, args.gate, args.up)
