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


def angles_of(positions: Array, frequencies: Array) -> Array:
    return np.asarray(positions[..., None].astype(np.float32) * frequencies, np.float64)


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
    g: Builder, site: Site, heads: ir.Value, positions: ir.Value, frequencies: ir.Value
) -> ir.Value:
    """``heads`` is [B, heads, S, D], ``positions`` [B, S], and ``frequencies`` broadcasts to [B, S, R]."""
    factor = site.attributes["rotary_scale"]
    angles = g("Mul", g("Unsqueeze", g.cast(positions), [2]), frequencies)
    turned = g("Mul", g.size(frequencies, -1), [2])
    rotated = g(
        "RotaryEmbedding",
        g.slice(heads, 3, [0], turned),
        g("Mul", g("Cos", angles), factor),
        g("Mul", g("Sin", angles), factor),
        interleaved=site.attributes.get("rotary_interleaved", 0),
    )
    return g("Concat", rotated, g.slice(heads, 3, turned), axis=3)
