"""Each kernel's inputs, and what our reference makes of them. Every size leaves a ragged last tile."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from catlass_ep import custom_ops
from catlass_ep._base.arrays import Array
from catlass_ep.ascend._pypto.tiles import Tiles

# Not -infinity, since a block of keys may be hidden whole.
_HIDDEN = -1e30


@dataclass(frozen=True)
class Case:
    kernel: str
    inputs: list[Array]
    golden: Array
    settings: dict[str, Any] = field(default_factory=dict)


def _quant_matmul(rng: np.random.Generator, tiles: Tiles) -> Case:
    m, n, k = 2 * tiles.m + 5, tiles.n + 24, 2 * tiles.k + 32
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n)))
    a_scale, b_scale = (rng.uniform(1e-3, 4e-3, size).astype(np.float32) for size in (m, n))
    y = custom_ops.quant_matmul(a, b, a_scale, b_scale, a_mode="token", b_mode="channel")
    return Case("quant_matmul", [a, b, a_scale[:, None], b_scale[None]], y.astype(np.float16))


def _attention(rng: np.random.Generator, tiles: Tiles) -> Case:
    queries, size = tiles.m + 7, 64
    keys = max(queries // tiles.n + 1, 2) * tiles.n + 19
    q, k, v = (
        rng.standard_normal((1, *shape, size)).astype(np.float16)
        for shape in ((4, queries), (2, keys), (2, keys))
    )
    lengths = np.array([queries]), np.array([keys])
    o = custom_ops.attention(q, k, v, *lengths, layout="BNSD", mask="causal_bottom_right")
    mask = np.where(np.tri(queries, keys, keys - queries, bool), 0, _HIDDEN).astype(np.float32)
    inputs = [x.reshape(-1, size) for x in (q, k, v)]
    return Case("attention", [*inputs, mask], o.reshape(-1, size).astype(np.float16), {"scale": size**-0.5})


def _attention_post(rng: np.random.Generator, tiles: Tiles) -> Case:
    tokens, heads, depth, size, width = tiles.m + 9, 3, tiles.k + 32, 32, tiles.n + 40
    # Sums of these are exact, so no difference in the last bit can flip a code in the second stage.
    x, w_uv = (
        (rng.integers(-8, 9, shape) / 16).astype(np.float16)
        for shape in ((1, tokens, heads, depth), (heads, depth, size))
    )
    w_o = rng.integers(-128, 128, (heads * size, width), np.int8)
    scale = rng.uniform(1e-3, 4e-3, (1, width)).astype(np.float32)
    smooth = rng.uniform(0.5, 2, (1, heads * size)).astype(np.float32)
    y, _ = custom_ops.attention_post(x, w_uv, w_o, w_o_scale=scale, smooth_o=smooth)
    inputs = [x.reshape(tokens, -1), w_uv.reshape(-1, size), w_o, scale, smooth]
    return Case("attention_post", inputs, y[0].astype(np.float16))


CASES: dict[str, Callable[[np.random.Generator, Tiles], Case]] = {
    "QuantMatmul": _quant_matmul,
    "Attention": _attention,
    "AttentionPost": _attention_post,
}
