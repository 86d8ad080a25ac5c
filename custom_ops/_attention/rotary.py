"""The rotary embedding, in NumPy and in function bodies."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Port, Site

FREQUENCIES = Port(
    ("float32",), "[R] or [B, R], 2 * R <= D", "Radians for each position; without it nothing turns."
)
Interleaved = Annotated[int, "0 pairs elements (i, i + R), and 1 pairs (2i, 2i + 1)."]
RotaryScale = Annotated[float, "Multiplies the cosines and sines."]
Places = Annotated[
    Array | None, Port(("int64",), "[tokens, 2], or empty", "Each token's row and column in an image.")
]
PairAxes = Annotated[
    Array | None,
    Port(("int64",), "[R]", "What each rotary pair adds to a position: 0 nothing, 1 the row, 2 the column."),
]


def shifts_of(places: Array | None, pair_axes: Array | None) -> Array | int:
    """What the places add to the positions: [tokens, R], or 0."""
    if places is None or places.size == 0:
        return 0
    return np.pad(places, [(0, 0), (1, 0)])[:, pair_axes]


def emit_shifts(g: Builder, site: Site, tokens: ir.Value) -> ir.Value | None:
    """The same as floats, for this number of tokens."""
    if "places" not in site.inputs:
        return None
    # The added rows show only behind an empty input.
    padded = g("Pad", g.cast(site.inputs["places"]), g("Concat", [0, 1], tokens, [0], axis=0))
    return g("Gather", g.slice(padded, 0, [0], tokens), site.inputs["pair_axes"], axis=1)


def angles_of(positions: Array, frequencies: Array, shifts: Array | int = 0) -> Array:
    return np.asarray((positions[..., None] + shifts).astype(np.float32) * frequencies, np.float64)


def rotate(x: Array, angles: Array, factor: float, interleaved: int) -> Array:
    pairs = angles.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    cos, sin = factor * np.cos(angles), factor * np.sin(angles)
    turned = x.copy()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def emit_rotary(
    g: Builder,
    site: Site,
    heads: ir.Value,
    positions: ir.Value,
    frequencies: ir.Value,
    shifts: ir.Value | None = None,
) -> ir.Value:
    """``heads`` is [B, heads, S, D], and ``positions`` [B, S]. The rest broadcasts to [B, S, R]."""
    factor = site.attributes["rotary_scale"]
    column = g("Unsqueeze", g.cast(positions), [2])
    angles = g("Mul", g("Add", column, shifts) if shifts else column, frequencies)
    turned = g("Mul", g.size(frequencies, -1), [2])
    rotated = g(
        "RotaryEmbedding",
        g.slice(heads, 3, [0], turned),
        g("Mul", g("Cos", angles), factor),
        g("Mul", g("Sin", angles), factor),
        interleaved=site.attributes.get("rotary_interleaved", 0),
    )
    return g("Concat", rotated, g.slice(heads, 3, turned), axis=3)
