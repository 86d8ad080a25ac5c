"""Conv."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive
from catlass_ep.custom_ops._operands.layouts import Tiling
from catlass_ep.custom_ops._operands.number_types import FLOATS
from catlass_ep.custom_ops._operands.operands import Variant


def _tilings(axes: int) -> tuple[Tiling, Tiling]:
    """Of the images and of the filters."""
    images, filters = ("nc1hwc0", "filter2d") if axes == 2 else ("ndc1hwc0", "filter3d")
    return Tiling.named(images, axes + 2, 0), Tiling.named(filters, axes + 2, 0)


def _output_sizes(sizes: Dims, kernel: Dims, *settings: Sequence[int]) -> list[Any]:
    strides, dilations, pads = _completed(len(kernel), *settings)

    def output_size(size: int, taps: int, stride: int, dilation: int, before: int, after: int) -> int:
        return (size + before + after - dilation * (taps - 1) - 1) // stride + 1

    axes = zip(sizes, kernel, strides, dilations, pads, pads[len(kernel) :], strict=False)
    return [derive(output_size, *axis) for axis in axes]


def _completed(axes: int, *settings: Sequence[int]) -> list[list[int]]:
    return [
        list(given) or default
        for given, default in zip(settings, [[1] * axes, [1] * axes, [0] * 2 * axes], strict=True)
    ]


@Op
def conv(
    x: Annotated[Array, Port(FLOATS, "[N, Cin, D?, H, W]", "The images.")],
    w: Annotated[Array, Port(FLOATS, "[Cout, Cin, kd?, kh, kw]", "The filters, of the same type.")],
    bias: Annotated[Array | None, Port(FLOATS, "[Cout]", "Of that type, or fp32.")] = None,
    *,
    strides: Annotated[tuple[int, ...], "One for each spatial axis; ones if empty."] = (),
    dilations: Annotated[tuple[int, ...], "Likewise."] = (),
    pads: Annotated[tuple[int, ...], "The zeros before each axis, and then those after; none if empty."] = (),
    format: Annotated[
        str, "`plain`, or `blocked`: `x`, `w` and `y` in their [layouts](formats.md#layouts)."
    ] = "plain",
    kernel_shape: Annotated[tuple[int, ...], "Needed if blocked."] = (),
    out_channels: Annotated[int, "Needed if blocked."] = -1,
    variant: Variant = "auto",
) -> Annotated[Array, Port(FLOATS, "[N, Cout, D'?, H', W']", "The result.", "y", type_of="x")]:
    """Cross-correlation in two or three dimensions, with one group of channels.

        y[n, o, p] = bias[o] + sum over c and t of x[n, c, p * stride + t * dilation - pad] * w[o, c, t]

    Positions outside `x` count as zeros.
    """
    if format == "blocked":
        images, filters = _tilings(len(kernel_shape))
        x = images.untile(x)
        w = filters.untile(w, (out_channels, x.shape[1], *kernel_shape))
    axes, sizes = x.ndim - 2, _output_sizes(x.shape[2:], w.shape[2:], strides, dilations, pads)
    steps, gaps, zeros = _completed(axes, strides, dilations, pads)
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(zeros[:axes], zeros[axes:], strict=True)])
    y = np.zeros((len(x), *sizes, len(w))) + (0 if bias is None else bias.astype(np.float64))
    for tap in np.ndindex(w.shape[2:]):
        window = [
            slice(t * gap, t * gap + (n - 1) * step + 1, step)
            for t, gap, n, step in zip(tap, gaps, sizes, steps, strict=True)
        ]
        y += np.tensordot(padded[:, :, *window], w[:, :, *tap].astype(np.float64), (1, 1))
    y = np.moveaxis(y, -1, 1)
    return images.tile(y) if format == "blocked" else y


def _settings(site: Site) -> list[Sequence[int]]:
    return [site.attributes[key] for key in ("strides", "dilations", "pads")]


@conv.shape_rule
def _conv_shapes(site: Site) -> list[Dims]:
    x, w, kernel = site.dims("x"), site.dims("w"), site.attributes["kernel_shape"]
    if site.attributes["format"] != "blocked":
        return [[x[0], w[0], *_output_sizes(x[2:], w[2:], *_settings(site))]]
    sizes = _output_sizes([*x[1:-4], *x[-3:-1]], kernel, *_settings(site))
    return [_tilings(len(kernel))[0].tiled_shape([x[0], site.attributes["out_channels"], *sizes])]


@conv.body
def _conv_body(g: Builder, site: Site) -> list[ir.Value]:
    x, w, *bias = map(g.cast, site.inputs.values())
    blocked = site.attributes["format"] == "blocked"
    axes = site.rank("x") - 2 - blocked
    images, filters = _tilings(axes)
    if blocked:
        x, w = images.emit_untile(g, x), filters.emit_untile(g, w, site.attributes["kernel_shape"])
        w = g.slice(w, 0, [0], [site.attributes["out_channels"]])
    strides, dilations, pads = _completed(axes, *_settings(site))
    y = g("Conv", x, w, *bias, strides=strides, dilations=dilations, pads=pads)
    return [g.cast(images.emit_tile(g, y) if blocked else y, site.dtype("x"))]
