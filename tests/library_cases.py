"""Seeded random uses of each general op, with ragged sizes and every option."""

import numpy as np
from cases import maybe, pick
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from nodes import OneNode, normal

from catlass_ep import custom_ops as ops
from catlass_ep.custom_ops._attention.post import project
from catlass_ep.custom_ops._operands.layouts import Tiling
from catlass_ep.custom_ops._operands.operands import Storage

FLOATS = (np.float32, np.float16, bfloat16)
FLOAT_NUMBERS = (1, 10, 16)
INT8, INT32 = 3, 6


def size(rng, most=150):
    return pick(
        rng,
        1,
        2,
        7,
        16,
        17,
        63,
        65,
        int(rng.integers(1, most)),
        int(rng.integers(1, most)),
        pick(rng, 0, 3, 4, 64),
    )


def sizes(rng):
    return size(rng, pick(rng, 100, 100, 600)), size(rng, 300), size(rng, pick(rng, 300, 300, 1300))


def node(rng, op, **arguments):
    return OneNode(op, constant=rng.random() < 0.6, **arguments)


def groups(rng, total):
    ends = np.sort(rng.integers(0, total + 1, pick(rng, 1, 2, 5)))
    ends[-1] = pick(rng, ends[-1], total)
    counts = pick(rng, 0, 1)
    return {"group_list": np.diff(ends, prepend=0) if counts else ends, "group_list_type": counts}


def stored(matrix, transposed, form="nd", element=""):
    """From a logical [..., rows, columns]."""
    matrix = matrix.swapaxes(-1, -2) if transposed else matrix
    if form != "nd":
        matrix = Tiling.named(form, matrix.ndim, 4 if element else 8 * matrix.itemsize).tile(matrix)
    return ops.pack_4bit(matrix, element) if element else np.ascontiguousarray(matrix)


def operands(rng, a, b, a_type="", b_type="", trans_a=None):
    trans_a, trans_b = pick(rng, 0, 1) if trans_a is None else trans_a, pick(rng, 0, 1)
    b_format = pick(rng, "nd", "nd", "nz", "nz32" if b_type else "nd")
    hidden = {"n": b.shape[-1], "k": b.shape[-2]} if b_format != "nd" or a_type or b_type else {}
    return hidden | {
        "a": stored(a, trans_a, "nd", a_type),
        "b": stored(b, trans_b, b_format, b_type),
        "trans_a": trans_a,
        "trans_b": trans_b,
        "b_format": b_format,
        "a_type": a_type or None,
        "b_type": b_type or None,
        "m": a.shape[-2] if a_type else None,
    }


def wide_scales(rng, *shape):
    """As uint64, with noise in the bits that do not count."""
    return normal(rng, *shape).view(np.uint32) | rng.integers(0, 1 << 32, shape, np.uint64) << np.uint64(32)


def batches(rng):
    return pick(
        rng, ((), ()), ((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((4,), (2,)), ((2, 3), (4, 1))
    )


def matmul(rng):
    (m, n, k), dtype, kind = sizes(rng), pick(rng, *FLOATS), pick(rng, "batch", "batch", "m", "k", "layout")
    extra, count = {}, None
    a_batch, b_batch = batches(rng) if kind == "batch" else ((), ())
    if kind in "mk":
        extra = groups(rng, m if kind == "m" else k) | {"group_axis": kind}
        count = len(extra["group_list"])
        b_batch = (count,) if kind == "m" else ()
    a, b = normal(rng, *a_batch, m, k, dtype=dtype), (normal(rng, *b_batch, k, n) / 8).astype(dtype)
    given = operands(rng, a, b, trans_a=1 if kind == "k" else None) | extra
    if kind == "layout":
        layout = pick(rng, "BSNGD", "SBNGD")
        a, b = (
            np.ascontiguousarray(
                np.moveaxis(normal(rng, *batch, *matrix, dtype=dtype), 3, int(layout == "BSNGD"))
            )
            for batch, matrix in [
                ((2, 2, 3), (m % 20 + 2, k % 40 + 1)),
                ((2, 2, 1), (n % 20 + 3, k % 40 + 2)),
            ]
        )
        n = n % 20
        given = {"a": a, "b": b, "trans_b": 1, "batch_layout": layout, "extent": (m % 20, n, k % 40)}
    given = {key: value for key, value in given.items() if value is not None}
    addend_type = pick(rng, dtype, np.float32)
    activation = pick(rng, "none", "none", "relu", "leaky_relu", "silu", "gelu", "sigmoid", "tanh")
    return node(
        rng,
        ops.matmul,
        **given,
        bias=maybe(rng, normal(rng, *pick(rng, (n,), (count, n) if count else (n,)), dtype=addend_type)),
        c=maybe(rng, normal(rng, *ops.matmul(**given).shape, dtype=addend_type)),
        out_scale=pick(rng, None, None, normal(rng, 1) * 20, normal(rng, n), wide_scales(rng, n)),
        # A bounded activation hides how large the sums were, and so how large their rounding errors are.
        alpha=0.125 if activation in ("sigmoid", "tanh") else maybe(rng, -0.75),
        beta=pick(rng, None, 0.0, 1.5),
        activation=activation,
        slope=maybe(rng, 0.25),
        hf32=pick(rng, "off", "off", "even", "away"),
        y_format=pick(rng, "nd", "nd", "nd" if kind == "layout" else "nz"),
        out_dtype=pick(rng, None, None, *FLOAT_NUMBERS, INT8),
    )


def group_gemm(rng):
    shapes = np.array([[size(rng, 80) for _ in range(3)] for _ in range(pick(rng, 1, 2, 5))], np.int64)
    (m, n, k), dtype = shapes.T, pick(rng, *FLOATS)
    a, b, c = (normal(rng, int(count.sum()), dtype=dtype) for count in (m * k, k * n, m * n))
    beta = normal(rng, len(shapes)) * (rng.random(len(shapes)) < 0.7)
    return node(rng, ops.group_gemm, a=a, b=b, c=c, shapes=shapes, alpha=normal(rng, len(shapes)), beta=beta)


def quant_matmul(rng):
    (m, n, k), kind = sizes(rng), pick(rng, "one", "one", "m", "k")
    extra = {} if kind == "one" else groups(rng, m if kind == "m" else k) | {"group_axis": kind}
    each = pick(rng, (), (len(extra["group_list"]),)) if extra else ()
    a_type, b_type = pick(rng, ("", ""), ("", ""), ("", "int4"), ("int4", "int4"))
    shapes = [(m, k), (len(extra["group_list"]), k, n) if kind == "m" else (k, n)]
    a, b = (
        rng.integers(*((-8, 8) if t else (-128, 128)), s, np.int8)
        for t, s in zip((a_type, b_type), shapes, strict=True)
    )
    if is_fp8 := not b_type and rng.random() < 0.4:
        a, b = a.astype(float8_e4m3fn), b.astype(float8_e4m3fn)
    given = operands(rng, a, b, a_type, b_type, 1 if kind == "k" else None) | extra
    if rng.random() < 0.2 and not is_fp8:
        return node(rng, ops.quant_matmul, **given, out_dtype=INT32)
    block = pick(rng, 32, 128, 128, 1088)
    a_shapes = {
        "none": None,
        "tensor": (1,),
        "token": (*each, m) if kind == "k" else (m,),
        "group": (m, -(-k // block)),
    }
    b_shapes = {
        "none": None,
        "tensor": (1,),
        "channel": (*each, n),
        "block": (*each, -(-k // block), -(-n // block)),
    }
    a_mode, b_mode = pick(rng, "none", "tensor", "token"), pick(rng, "none", "tensor", "channel")
    if kind != "k" and rng.random() < 0.3 and not is_fp8:
        a_mode, b_mode = "group", "block"
    a_scale, b_scale = (
        shape and (normal(rng, *shape) / 50).astype(pick(rng, *FLOATS))
        for shape in (a_shapes[a_mode], b_shapes[b_mode])
    )
    if b_mode != "none" and rng.random() < 0.2:
        b_scale = wide_scales(rng, *b_shapes[b_mode])
    small = a_mode != "none" and b_mode != "none" and b_scale.dtype != np.uint64
    return node(
        rng,
        ops.quant_matmul,
        **given,
        a_scale=a_scale,
        b_scale=b_scale,
        a_mode=a_mode,
        b_mode=b_mode,
        block=block,
        bias=maybe(rng, normal(rng, *each, n)),
        out_dtype=pick(rng, None, *FLOAT_NUMBERS, INT8) if small else pick(rng, 1, 16),
    )


def dequant_matmul(rng):
    m, n, k = sizes(rng)
    a = normal(rng, m, k, dtype=pick(rng, *FLOATS, float8_e4m3fn, float8_e5m2))
    b = pick(
        rng,
        rng.integers(-128, 128, (k, n), np.int8),
        normal(rng, k, n, dtype=pick(rng, float8_e4m3fn, float8_e5m2)),
    )
    scale, offset = (maybe(rng, normal(rng, pick(rng, 1, n), dtype=pick(rng, *FLOATS))) for _ in range(2))
    given = {key: value for key, value in operands(rng, a, b).items() if value is not None}
    return node(
        rng,
        ops.dequant_matmul,
        **given,
        scale=scale,
        offset=offset,
        out_dtype=pick(rng, None, *FLOAT_NUMBERS),
    )


def mx_matmul(rng):
    (m, n, k), extra = sizes(rng), {}
    a_batch, b_batch = batches(rng)
    if rng.random() < 0.3:
        extra = groups(rng, m)
        a_batch, b_batch = (), (len(extra["group_list"]),)
    types = [pick(rng, float8_e4m3fn, float8_e5m2, np.float32) for _ in range(2)]
    a, b = normal(rng, *a_batch, m, k, dtype=types[0]), normal(rng, *b_batch, k, n, dtype=types[1])
    given = operands(rng, a, b, *("e2m1" if dtype == np.float32 else "" for dtype in types)) | extra
    for name, batch, lines, k_first in [
        ("a", a_batch, m, given["trans_a"]),
        ("b", b_batch, n, not given["trans_b"]),
    ]:
        codes = rng.integers(123, 129, (*batch, lines, -(-k // 64), 2), np.uint8)
        if -(-k // 32) % 2:
            codes[..., -1, 1] = 255
        given[f"{name}_scale"] = np.ascontiguousarray(codes.swapaxes(-2, -3) if k_first else codes)
        given[f"{name}_scale0"] = maybe(rng, normal(rng, *batch, lines, -(-k // 512)))
    bias = maybe(rng, normal(rng, *pick(rng, (), b_batch if extra else ()), n, dtype=pick(rng, *FLOATS)))
    return node(rng, ops.mx_matmul, **given, bias=bias, out_dtype=pick(rng, None, *FLOAT_NUMBERS))


def two_of_four(rng, values, counts):
    order = rng.random((len(values), values.shape[1] // 4, 4)).argsort(axis=-1)
    return np.where((order < counts).reshape(values.shape), values, 0).astype(values.dtype)


def sparse_matmul(rng):
    (m, n, k), exact, form = sizes(rng), pick(rng, True, False), pick(rng, "nd", "nz")
    k = -(-k // 8) * 8
    a, dense = (
        rng.integers(-128, 128, s, np.int8) if exact else normal(rng, *s, dtype=np.float16)
        for s in [(m, k), (n, k)]
    )
    values, index = ops.compress_2_4(two_of_four(rng, dense, rng.integers(0, 3, (n, k // 4, 1))), form)
    bias = maybe(rng, rng.integers(-1000, 1000, n, np.int32) if exact else normal(rng, n))
    return node(rng, ops.sparse_matmul, a=a, values=values, index=index, bias=bias, index_format=form)


def structured_matmul(rng):
    (m, n, _), dtype = sizes(rng), pick(rng, *FLOATS)
    side, uplo = pick(rng, "left", "right"), pick(rng, "lower", "upper")
    s = normal(rng, *[m if side == "left" else n] * 2, dtype=dtype)
    s[(np.triu_indices(len(s), 1) if uplo == "lower" else np.tril_indices(len(s), -1))] = np.nan
    flags = {"trans": pick(rng, 0, 1), "unit_diag": pick(rng, 0, 1), "alpha": maybe(rng, -0.5)}
    b = normal(rng, m, n, dtype=dtype)
    return node(
        rng, ops.structured_matmul, s=s, b=b, kind=pick(rng, "symm", "trmm"), side=side, uplo=uplo, **flags
    )


def complex_matmul(rng):
    (m, n, k), trans_a, trans_b = sizes(rng), pick(rng, 0, 1), pick(rng, 0, 1)
    parts = {
        f"{name}_{part}": stored(normal(rng, *shape, dtype=np.float16), transposed)
        for name, shape, transposed in [("a", (m, k), trans_a), ("b", (k, n), trans_b)]
        for part in ("real", "imag")
    }
    return node(rng, ops.complex_matmul, **parts, trans_a=trans_a, trans_b=trans_b)


def blocked(x, w):
    layouts = ("nc1hwc0", "filter2d") if x.ndim == 4 else ("ndc1hwc0", "filter3d")
    tensors = {"x": ops.format_cast(x, dst=layouts[0]), "w": ops.format_cast(w, dst=layouts[1])}
    return tensors | {"format": "blocked", "kernel_shape": w.shape[2:], "out_channels": len(w)}


def conv(rng):
    axes, dtype = pick(rng, 2, 2, 3), pick(rng, *FLOATS)
    kernel, strides, dilations = (rng.integers(1, 4, axes) for _ in range(3))
    pads = rng.integers(0, 4, 2 * axes) * pick(rng, 0, 1, 1)
    least = np.maximum(dilations * (kernel - 1) + 1 - pads[:axes] - pads[axes:], 1)
    channels, filters = pick(rng, 1, 3, 16, 35), pick(rng, 1, 7, 16, 50)
    x = normal(rng, pick(rng, 1, 3), channels, *(least + rng.integers(0, 40 // axes, axes)), dtype=dtype)
    w = normal(rng, filters, channels, *kernel, dtype=dtype)
    lists = {
        "strides": strides.tolist(),
        "dilations": dilations.tolist(),
        "pads": pads.tolist() if pads.any() else None,
    }
    bias = maybe(rng, normal(rng, filters, dtype=pick(rng, dtype, np.float32)))
    return node(rng, ops.conv, **pick(rng, {"x": x, "w": w}, blocked(x, w)), bias=bias, **lists)


def spread_out(rng, *shape):
    """Over many magnitudes, with some zeros and some exact ties."""
    x = normal(rng, *shape) * np.exp2(rng.integers(-12, 10, (*shape[:-1], 1))).astype(np.float32)
    x *= rng.random((*shape[:-1], 1)) > 0.1
    return x.astype(pick(rng, float8_e5m2, bfloat16, np.float32, np.float32)).astype(pick(rng, *FLOATS))


def dynamic_quant(rng):
    k = size(rng, 1200) or 1
    if rng.random() < 0.4:
        return node(
            rng, ops.dynamic_quant, x=spread_out(rng, pick(rng, 1, 5), pick(rng, 1, 9), k), mode="matrix"
        )
    x = spread_out(rng, *pick(rng, (), (0,), (40,), (2, 3)), k)
    return node(rng, ops.dynamic_quant, x=x, smooth=maybe(rng, normal(rng, k)))


def mx_quant(rng):
    elem, levels = pick(rng, ("e4m3", 1), ("e5m2", 1), ("e2m1", 1), ("e2m1", 2))
    x = spread_out(rng, *pick(rng, (1,), (30,), (2, 3)), (size(rng, 700) or 1) * levels)
    if rng.random() < 0.3:
        x.flat[rng.integers(x.size)] = pick(rng, np.nan, np.inf, -np.inf)
    return node(rng, ops.mx_quant, x=x, elem=elem, levels=levels)


def swi_glu(rng):
    x = normal(rng, *pick(rng, (1,), (40,), (2, 3)), 2 * (size(rng, 700) or 1)) * pick(rng, 1, 30)
    return node(rng, ops.swi_glu, x=x.astype(pick(rng, *FLOATS)), out_dtype=pick(rng, None, *FLOAT_NUMBERS))


def finalize_routing(rng):
    m, n, batch = size(rng, 400), size(rng, 700), pick(rng, 1, 4, 30)
    extra, x, rows = pick(rng, {}, groups(rng, m)), normal(rng, m, n), rng.integers(0, batch, m)
    if extra:
        used = extra["group_list"].sum() if extra["group_list_type"] else extra["group_list"][-1]
        x[used:], rows[used:] = np.nan, -5
    offset = int(rng.integers(batch))
    shared = maybe(rng, normal(rng, int(rng.integers(1, batch - offset + 1)), n, dtype=bfloat16))
    return node(
        rng,
        ops.finalize_routing,
        x=x,
        logit=normal(rng, m),
        row_index=rows,
        shared=shared,
        batch=batch,
        shared_weight=maybe(rng, 0.5),
        shared_offset=offset,
        **extra,
    )


def lengths(rng):
    batch = pick(rng, 1, 2, 4)
    q_lens = np.array([pick(rng, 0, 1, 1, 4, 17, 140) for _ in range(batch)])
    q_lens[0] = q_lens[0] or 2
    return q_lens, np.array([pick(rng, 0, 1, 16, 129, 300) for _ in range(batch)])


def page_table(rng, kv_lens, page):
    """Unused entries are out of range. Also returns which slots [pages, page] are in use."""
    counts = -(-kv_lens // page)
    order = rng.permutation(counts.sum() + 2)
    table, used = np.full((len(counts), counts.max() + 1), -7, np.int32), np.zeros((len(order), page), bool)
    for row, length, pages in zip(table, kv_lens, np.split(order, counts.cumsum()), strict=False):
        row[: len(pages)] = pages
        used[pages] = (np.arange(len(pages) * page) < length).reshape(-1, page)
    return table, used


def pool(rng, used, heads, size, dtype, layout="token_major"):
    pages = np.where(used[..., None, None], normal(rng, *used.shape, heads, size), np.nan).astype(dtype)
    if layout == "nz":
        return np.ascontiguousarray(pages.reshape(*used.shape, heads, -1, 16).transpose(0, 2, 3, 1, 4))
    return np.ascontiguousarray(pages.swapaxes(1, 2)) if layout == "head_major" else pages


MASKS = ("none", "causal_top_left", "causal_bottom_right")


def attention(rng):
    (q_lens, kv_lens), dtype, layout = lengths(rng), pick(rng, *FLOATS), pick(rng, "TND", "BNSD")
    kv_heads, group = pick(rng, 1, 2), pick(rng, 1, 3)
    cache = pick(rng, None, None, "token_major", "head_major", "nz")
    size, value_size = (pick(rng, 16, 48) if cache == "nz" else pick(rng, 5, 32, 72) for _ in range(2))

    def sequences(counts, heads, size):
        if layout == "TND":
            return normal(rng, counts.sum(), heads, size, dtype=dtype)
        return pool(rng, np.arange(counts.max() + 2) < counts[:, None], heads, size, dtype, "head_major")

    extra = {"k": sequences(kv_lens, kv_heads, size), "v": sequences(kv_lens, kv_heads, value_size)}
    if cache:
        table, used = page_table(rng, kv_lens, pick(rng, 7, 16, 128))
        extra = {
            name: pool(rng, used, kv_heads, n, dtype, cache) for name, n in [("k", size), ("v", value_size)]
        }
        extra |= {"block_table": table, "cache_layout": cache}
    if rng.random() < 0.4:
        shape = pick(rng, 5, 64), pick(rng, 7, 128)
        key_blocks = np.repeat(-(-kv_lens // shape[1]), -(-q_lens // shape[0]))
        every = np.arange(key_blocks.max() + 1)
        chosen = (rng.random((len(key_blocks), kv_heads * group, len(every))) < 0.5) & (
            every < key_blocks[:, None, None]
        )
        counts = chosen.sum(axis=-1)
        listed = np.where(every < counts[..., None], np.argsort(~chosen, kind="stable"), -1)
        extra |= {"select_idx": listed, "select_num": counts, "block_shape": shape}
    q = sequences(q_lens, kv_heads * group, size)
    settings = {"layout": layout, "mask": pick(rng, *MASKS), "scale": pick(rng, None, 0.3)}
    return OneNode(ops.attention, constant=False, q=q, q_lens=q_lens, kv_lens=kv_lens, **settings, **extra)


def mla(rng):
    (q_lens, kv_lens), dtype = lengths(rng), pick(rng, *FLOATS)
    heads, latent, rope = pick(rng, 1, 4, 16), pick(rng, 20, 64), pick(rng, 4, 16)
    table, used = page_table(rng, kv_lens, pick(rng, 7, 128))
    q, q_rope = (normal(rng, q_lens.sum(), heads, n, dtype=dtype) for n in (latent, rope))
    caches = {"kv_cache": pool(rng, used, 1, latent, dtype), "rope_cache": pool(rng, used, 1, rope, dtype)}
    return node(
        rng,
        ops.mla,
        q=q,
        q_rope=q_rope,
        **caches,
        block_table=table,
        q_lens=q_lens,
        kv_lens=kv_lens,
        mask=pick(rng, *MASKS),
    )


def attention_post(rng):
    dtype, heads, rank, value, hidden = (
        pick(rng, *FLOATS),
        pick(rng, 1, 3, 8),
        size(rng) or 1,
        size(rng, 40) or 1,
        size(rng) or 1,
    )
    given = {"x": normal(rng, pick(rng, 1, 3), pick(rng, 1, 2, 9), heads, rank, dtype=dtype)}
    for name, shape in [("uv", (heads, rank, value)), ("o", (heads * value, hidden))]:
        given[f"w_{name}"] = (normal(rng, *shape) / 8).astype(dtype)
        if rng.random() < 0.6:
            given[f"w_{name}"] = rng.integers(-127, 128, shape, np.int8)
            given[f"w_{name}_scale"] = normal(rng, *shape[:-2], 1, shape[-1]) / 500
            given[f"smooth_{name}"] = maybe(rng, normal(rng, 1, shape[-2]))
    if rng.random() < 0.5:
        given |= {
            "w_o": stored(given["w_o"], False, "nz"),
            "w_o_format": "nz",
            "n": hidden,
            "k": heads * value,
        }
    return node(rng, ops.attention_post, **given, tile_b=maybe(rng, 2))


def second_stage(arguments, u):
    storage = Storage(
        format=arguments.get("w_o_format", "nd"), rows=u.shape[-1], columns=arguments.get("n", -1)
    )
    y = project(
        u.reshape(-1, u.shape[-1]),
        storage.read(arguments["w_o"]),
        arguments.get("w_o_scale"),
        arguments.get("smooth_o"),
    )
    return y.reshape(*u.shape[:-1], -1)


def format_cast(rng):
    layout = pick(rng, "nz", "nz", "nz32", "nc1hwc0", "ndc1hwc0", "filter2d", "filter3d")
    elem = pick(rng, "int4", "e2m1") if layout == "nz32" or (layout == "nz" and rng.random() < 0.3) else ""
    shape = (
        pick(rng, 1, 3, 20),
        pick(rng, 1, 16, 35),
        *rng.integers(1, 5, 3 if layout in ("ndc1hwc0", "filter3d") else 2).tolist(),
    )
    if layout.startswith("nz"):
        shape = (*pick(rng, (), (2,), (2, 3)), size(rng) or 1, size(rng) or 1)
    x = (normal(rng, *shape) * 3).astype(pick(rng, *FLOATS, np.int8, np.int32, float8_e4m3fn, float8_e5m2))
    x = ops.pack_4bit(normal(rng, *shape) * 3, elem) if elem else x
    if rng.random() < 0.5:
        return node(
            rng, ops.format_cast, x=x, dst=layout, elem=elem, shape=shape if elem else maybe(rng, shape)
        )
    tiled = np.ascontiguousarray(ops.format_cast(x, dst=layout, elem=elem, shape=shape))
    return node(rng, ops.format_cast, x=tiled, src=layout, elem=elem, shape=shape)


LIBRARY_CASES = {
    op.name: globals()[op.function_name] for op in ops.OPS.values() if op.function_name in globals()
}
