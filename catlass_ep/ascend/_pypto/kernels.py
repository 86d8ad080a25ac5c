"""QuantMatmul, Attention and AttentionPost in PyPTO. Call them within a PyPTO function, which they build.

Each takes matrices, the last of them the result, and then its settings. A tile at an edge keeps its size and
has a smaller valid shape.
"""

from typing import Any

import pypto

from catlass_ep.ascend._pypto.tiles import Tiles

Matrix = Any  # a pypto.Tensor

# Rows at a time in the vector unit, whose buffer must hold several whole fp32 tiles.
_VECTOR_ROWS = 16


def _set_tiles(tiles: Tiles, width: int) -> None:
    pypto.set_cube_tile_shapes([tiles.m] * 2, [tiles.k] * 2, [tiles.n] * 2)
    pypto.set_vec_tile_shapes(_VECTOR_ROWS, pypto.ceildiv(width, 32) * 32)


def _tile(x: Any, sizes: list[int], corner: list[Any], ends: list[Any] | None = None) -> Any:
    """The tile at ``corner``, valid up to ``ends`` or the matrix's own edges."""
    valid = [
        pypto.SymbolicScalar(end - first).min(size)
        for size, first, end in zip(sizes, corner, ends or x.shape, strict=True)
    ]
    return pypto.view(x, sizes, corner, valid_shape=valid)


def _scaled_product(a: Any, a_scale: Any, b: Any, b_scale: Any, column: Any, width: int) -> Any:
    sums = pypto.matmul(a, _tile(b, [b.shape[0], width], [0, column]), pypto.DT_INT32)
    return pypto.cast(sums, pypto.DT_FP32) * _tile(b_scale, [1, width], [0, column]) * a_scale


def quant_matmul(a: Matrix, b: Matrix, a_scale: Matrix, b_scale: Matrix, y: Matrix, tiles: Tiles) -> None:
    """int8 [M, K] by int8 [K, N], with scales [M, 1] and [1, N]."""
    _set_tiles(tiles, tiles.n)
    for row in pypto.loop(0, a.shape[0], tiles.m, name="rows"):
        for column in pypto.loop(0, b.shape[1], tiles.n, name="columns"):
            rows = _tile(a, [tiles.m, a.shape[1]], [row, 0])
            product = _scaled_product(
                rows, _tile(a_scale, [tiles.m, 1], [row, 0]), b, b_scale, column, tiles.n
            )
            pypto.assemble(pypto.cast(product, y.dtype), [row, column], y)


def _flash(
    queries: Any, k: Any, v: Any, mask: Any, row: Any, first_key: Any, scale: float, tiles: Tiles
) -> Any:
    """A softmax that goes through the keys a block at a time, and rescales what it has so far."""
    keys = mask.shape[1]
    largest = total = weighted = None
    for key in range(0, keys, tiles.n):
        count = min(tiles.n, keys - key)
        block = [pypto.view(x, [count, x.shape[1]], [first_key + key, 0]) for x in (k, v)]
        _set_tiles(tiles, max(tiles.n, v.shape[1]))
        scores = pypto.matmul(queries, block[0], pypto.DT_FP32, b_trans=True) * scale
        scores = scores + _tile(mask, [tiles.m, count], [row, key])
        top = pypto.amax(scores, -1, True)
        top = top if largest is None else pypto.maximum(top, largest)
        weights = pypto.exp(scores - top)
        own_total = pypto.sum(weights, -1, True)
        # In this product the keys are the depth.
        _set_tiles(Tiles(tiles.m, v.shape[1], tiles.n), max(tiles.n, v.shape[1]))
        own = pypto.matmul(pypto.cast(weights, v.dtype), block[1], pypto.DT_FP32)
        if largest is None:
            total, weighted = own_total, own
        else:
            fade = pypto.exp(largest - top)
            total, weighted = total * fade + own_total, weighted * fade + own
        largest = top
    return pypto.div(weighted, total)


def attention(q: Matrix, k: Matrix, v: Matrix, mask: Matrix, o: Matrix, tiles: Tiles, scale: float) -> None:
    """Heads lie one under another: q is [Hq * S, D], and k and v [Hkv * T, D]. ``mask`` [S, T] is added."""
    _set_tiles(tiles, max(tiles.n, v.shape[1]))
    tokens = mask.shape[0]
    heads = q.shape[0] // tokens
    group = heads // (k.shape[0] // mask.shape[1])
    for head in pypto.loop(heads, name="heads"):
        for row in pypto.loop(0, tokens, tiles.m, name="queries"):
            queries = _tile(
                q, [tiles.m, q.shape[1]], [head * tokens + row, 0], [(head + 1) * tokens, q.shape[1]]
            )
            result = _flash(queries, k, v, mask, row, head // group * mask.shape[1], scale, tiles)
            pypto.assemble(pypto.cast(result, o.dtype), [head * tokens + row, 0], o)


def _quantized_heads(x: Any, w_uv: Any, smooth: Any, row: Any, heads: int, tiles: Tiles) -> tuple[Any, Any]:
    """The first projection of some tokens, as int8 codes and a scale for each token."""
    depth = x.shape[1] // heads
    parts = []
    for first in range(0, x.shape[1], depth):
        weight = pypto.view(w_uv, [depth, w_uv.shape[1]], [first, 0])
        product = pypto.matmul(_tile(x, [tiles.m, depth], [row, first]), weight, pypto.DT_FP32)
        parts.append(pypto.cast(product, x.dtype))
    joined = pypto.concat(parts, -1)
    # Joining forgets the valid shape.
    joined = _tile(joined, joined.shape, [0, 0], [x.shape[0] - row, joined.shape[1]])
    u = pypto.cast(joined, pypto.DT_FP32) * smooth
    scale = pypto.maximum(pypto.amax(pypto.abs(u), -1, True), 1e-30) / 127.0
    # The chip converts to int8 only from fp16, which holds every code exactly.
    codes = pypto.cast(pypto.cast(u / scale, pypto.DT_INT32, pypto.CastMode.CAST_RINT), pypto.DT_FP16)
    return pypto.cast(codes, pypto.DT_INT8), scale


def attention_post(
    x: Matrix, w_uv: Matrix, w_o: Matrix, w_o_scale: Matrix, smooth_o: Matrix, y: Matrix, tiles: Tiles
) -> None:
    """x is [tokens, N * R], w_uv [N * R, V] in floats, and w_o [N * V, H] in int8."""
    _set_tiles(tiles, max(tiles.n, w_o.shape[0]))
    for row in pypto.loop(0, x.shape[0], tiles.m, name="tokens"):
        quantized = _quantized_heads(x, w_uv, smooth_o, row, w_o.shape[0] // w_uv.shape[1], tiles)
        for column in range(0, w_o.shape[1], tiles.n):
            product = _scaled_product(quantized[0], quantized[1], w_o, w_o_scale, column, tiles.n)
            pypto.assemble(pypto.cast(product, y.dtype), [row, column], y)
