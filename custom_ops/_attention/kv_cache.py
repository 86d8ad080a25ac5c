"""How a cache of each type holds keys and values, in NumPy and in function bodies."""

from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Site, derive
from catlass_ep.custom_ops._formats.weight import split_blocks

CACHE_TYPES = ("float32", "float16", "int8")

_BLOCK = 32
# By the scale's byte plus 128: the floats with three bits of mantissa from 2^-22 on, and then NaN.
_SCALES = np.append(np.ldexp(8.0 + np.arange(255) % 8, np.arange(255) // 8 - 25), np.nan).astype(np.float32)


def stored_size(dtype: Any, size: int) -> int:
    """The last axis of a cache for heads of this size."""
    return size + -(-size // _BLOCK) if dtype == np.int8 else size


def head_size(dtype: Any, last_axis: Any) -> Any:
    return last_axis - (last_axis + _BLOCK) // (_BLOCK + 1) if dtype == np.int8 else last_axis


def output_width(site: Site) -> Any:
    heads, dtype = site.attributes["num_heads"], site.dtype("past_key").numpy()
    return derive(lambda size: heads * head_size(dtype, size), site.dims("past_key")[3])


def stored(x: Array, dtype: Any) -> Array:
    if dtype != np.int8:
        return x.astype(dtype)
    blocks = split_blocks(x.astype(np.float32), _BLOCK)
    counts = np.searchsorted(_SCALES[:-1], np.abs(blocks).max(axis=-1) / np.float32(127))
    codes = np.nan_to_num(np.rint(blocks / _SCALES[counts][..., None]))
    flat = codes.reshape(*x.shape[:-1], counts.shape[-1] * _BLOCK)[..., : x.shape[-1]]
    return np.concatenate([flat, counts - 128], axis=-1).astype(np.int8)


def read(cache: Array) -> Array:
    if cache.dtype != np.int8:
        return cache
    size = head_size(cache.dtype, cache.shape[-1])
    return np.asarray(
        cache[..., :size] * _SCALES[cache[..., size + np.arange(size) // _BLOCK].astype(int) + 128]
    )


def emit_head_size(g: Builder, cache: ir.Value) -> ir.Value:
    size = g.size(cache, 3)
    if cache.dtype != ir.DataType.INT8:
        return size
    return g("Sub", size, g("Div", g("Add", size, _BLOCK), _BLOCK + 1))


def emit_stored(g: Builder, x: ir.Value, cache: ir.Value) -> ir.Value:
    """fp32 heads as ``cache`` holds them."""
    if cache.dtype != ir.DataType.INT8:
        return g.cast(x, cache.dtype)
    padded = g.pad_to(g("Where", g("IsNaN", x), np.inf, g("Abs", x)), -1, _BLOCK)
    blocks = g.reshape(padded, g("Shape", x, end=-1), g("Div", g.size(padded, -1), _BLOCK), [_BLOCK])
    too_small = g("Less", _SCALES[:-1], g("Div", g("ReduceMax", blocks, [-1]), 127.0))
    counts = g("ReduceSum", g.cast(too_small, ir.DataType.INT32), [-1], keepdims=0)
    codes = g("Round", g("Div", x, _emit_spread(g, counts, g.size(x, -1))))
    finite = g("Where", g("IsNaN", codes), 0.0, codes)
    return g.cast(g("Concat", finite, g("Sub", g.cast(counts), 128.0), axis=-1), ir.DataType.INT8)


def emit_read(g: Builder, rows: ir.Value, cache: ir.Value) -> ir.Value:
    """Some rows of ``cache``, in fp32."""
    if cache.dtype != ir.DataType.INT8:
        return g.cast(rows)
    size = emit_head_size(g, cache)
    counts = g("Add", g.cast(g.slice(rows, -1, size), ir.DataType.INT32), np.int32(128))
    return g("Mul", g.cast(g.slice(rows, -1, [0], size)), _emit_spread(g, counts, size))


def _emit_spread(g: Builder, counts: ir.Value, size: ir.Value) -> ir.Value:
    return g("Gather", g("Gather", _SCALES, counts), g("Div", g.range(size), _BLOCK), axis=-1)
