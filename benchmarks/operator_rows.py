"""What operators.py times: each op at a typical size, and the ways in which a peer computes the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from ml_dtypes import bfloat16, float8_e4m3fn
from op_sessions import Run, chain, node, normal, stock, wide
from torch.nn import functional

from catlass_ep import custom_ops as ops
from catlass_ep._base.arrays import Array
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Op

M, N, K = 512, 2048, 2048
_random = np.random.default_rng(1)


@dataclass
class Row:
    title: str
    ours: Run
    peers: dict[str, Run] = field(default_factory=dict)
    target: float = 1
    operations: int = 0  # if set, a share of the int8 peak will do in place of the target


def against_body(title: str, op: Op, in_torch: Run, **arguments: Any) -> Row:
    return Row(title, node(op, **arguments), {"torch": in_torch, "CPU EP": node(op, False, **arguments)})


def floats() -> Iterator[Row]:
    a, b = normal(M, K), normal(K, N)
    peers: dict[str, Run] = {
        "torch": partial(torch.mm, wide(a), wide(b)),
        "CPU EP": stock(lambda g, *x: g("MatMul", *x), a=a, b=b),
    }
    # Without the instructions, torch's bf16 is far slower than its fp32.
    bf16_peers = dict(peers)
    if torch.cpu.get_capabilities().get("avx512_bf16"):
        bf16_peers["torch bf16"] = partial(torch.mm, wide(a).bfloat16(), wide(b).bfloat16())
    for dtype in (np.float32, np.float16, bfloat16):
        yield Row(
            f"Matmul {np.dtype(dtype).name}",
            node(ops.matmul, a=a.astype(dtype), b=b.astype(dtype)),
            bf16_peers if dtype == bfloat16 else peers,
        )


def integers() -> Iterator[Row]:
    a, b = (_random.integers(-128, 128, shape, np.int8) for shape in [(M, K), (K, N)])
    a_scale, b_scale = normal(M), normal(N)
    ta, tb, row_scales, column_scales = (
        torch.from_numpy(a),
        torch.from_numpy(b),
        wide(a_scale)[:, None],
        wide(b_scale),
    )
    peers: dict[str, Run] = {"torch": lambda: (torch._int_mm(ta, tb) * column_scales).mul_(row_scales)}

    def scaled(g: Builder, a: ir.Value, b: ir.Value, b_scale: ir.Value, a_scale: ir.Value) -> None:
        zero = np.uint8(128) if b.dtype == ir.DataType.UINT8 else np.int8(0)
        g("Mul", g("com.microsoft.MatMulIntegerToFloat", a, b, 1.0, b_scale, np.uint8(128), zero), a_scale)

    # The CPU provider's uint8 x int8 saturates on AVX2, and counts only where it is right.
    for name, codes in [("CPU EP u8s8", b), ("CPU EP u8u8", b.view(np.uint8) ^ 128)]:
        run = stock(scaled, a=a.view(np.uint8) ^ 128, b=codes, b_scale=b_scale, a_scale=a_scale[:, None])
        if np.allclose(run()[0].numpy(), peers["torch"](), rtol=1e-4):
            peers[name] = run
    scales: dict[str, Any] = {
        "a_scale": a_scale,
        "b_scale": b_scale,
        "a_mode": "token",
        "b_mode": "channel",
        "out_dtype": 1,
    }
    goal = peers, 1.2, 2 * M * N * K
    a4, b4 = (ops.pack_4bit(x >> 4, "int4") for x in (a, b))
    yield Row("QuantMatmul W8A8", node(ops.quant_matmul, a=a, b=b, **scales), *goal)
    yield Row("QuantMatmul W4A8", node(ops.quant_matmul, a=a, b=b4, b_type="int4", **scales), *goal)
    yield Row(
        "QuantMatmul W4A4",
        node(ops.quant_matmul, a=a4, b=b4, a_type="int4", b_type="int4", **scales),
        *goal,
    )
    dense = b.T * np.tile(np.array([1, 0, 0, 1], np.int8), K // 4)
    values, index = ops.compress_2_4(dense)
    yield Row("SparseMatmul int8", node(ops.sparse_matmul, a=a, values=values, index=index), *goal)
    # 192 MB of weights, so that they come from memory.
    yield Row(
        "SparseMatmul int8, one row, 48 weights in turn",
        node(ops.sparse_matmul, True, 48, a=a[:1], values=values, index=index),
        {"our dense int8": node(ops.quant_matmul, True, 48, a=a[:1], b=b, out_dtype=6)},
        1.4,
    )


def _transposed(copies: int, op: Op, **arguments: Any) -> Run:
    return node(op, True, copies, **arguments, trans_b=1)


def narrow() -> Iterator[Row]:
    # One weight stays in a large L3 cache. The many of a model come from memory.
    for size, rows, copies, target in [
        (f"{M} rows", M, 1, 0.8),
        ("one row, cached", 1, 1, 2),
        ("one row, 48 weights in turn", 1, 48, 2),
    ]:
        a, b, make = normal(rows, K), normal(N, K), partial(_transposed, copies)
        peers = {"our fp32": make(ops.matmul, a=a, b=b)}
        run = make(ops.dequant_matmul, a=a.astype(float8_e4m3fn), b=b.astype(float8_e4m3fn))
        yield Row(f"DequantMatmul e4m3, {size}", run, peers, target)
        run = make(ops.dequant_matmul, a=a.astype(np.float16), b=(b * 20).astype(np.int8), scale=normal(N))
        yield Row(f"DequantMatmul W8A16, {size}", run, peers, min(target, 1))
        for element in ("e4m3", "e2m1"):
            (qa, a_scale, _), (qb, b_scale, _) = (ops.mx_quant(x, elem=element) for x in (a, b))
            run = make(
                ops.mx_matmul, a=qa, b=qb, a_scale=a_scale, b_scale=b_scale, a_type=element, b_type=element
            )
            yield Row(f"MxMatmul {element}, {size}", run, peers, target)


def grouped() -> Iterator[Row]:
    count, n = 128, 1024
    a, b = normal(M, K, dtype=np.float16), np.tile(normal(1, K, n, dtype=np.float16), (count, 1, 1))
    sizes = np.diff(np.sort(_random.integers(0, M, count - 1)), prepend=0, append=M)
    parts, weights = wide(a).split(sizes.tolist()), wide(b)

    def loop(g: Builder, a: ir.Value) -> None:
        rows = g.several(count, "Split", a, sizes)
        # Weights that differ, so that each is read from memory.
        g("Concat", *(g("MatMul", x, b[i].astype(np.float32) + i) for i, x in enumerate(rows)), axis=0)

    peers = {
        "torch loop": lambda: torch.cat([x @ w for x, w in zip(parts, weights, strict=True)]),
        "CPU EP loop": stock(loop, a=a.astype(np.float32)),
    }
    yield Row(
        "Matmul fp16, 128 groups of 512 x 1024 x 2048",
        node(ops.matmul, a=a, b=b, group_list=sizes.cumsum()),
        peers,
        1.5,
    )
    shapes = np.array([[128, 256, 512], [256, 512, 256], [512, 128, 128]])
    matrices = [(normal(m, k), normal(k, n), normal(m, n)) for m, n, k in shapes]
    flat = {name: np.concatenate([x[i].ravel() for x in matrices]) for i, name in enumerate("abc")}
    tensors = [[wide(x) for x in (c, a, b)] for a, b, c in matrices]
    yield against_body(
        "GroupGemm fp32, 3 products",
        ops.group_gemm,
        lambda: [torch.addmm(*x) for x in tensors],
        **flat,
        shapes=shapes,
        alpha=normal(3),
        beta=normal(3),
    )


def structured() -> Iterator[Row]:
    s, b = normal(1024, 1024), normal(1024, 1024)
    ts, tb = wide(s), wide(b)
    yield against_body(
        "StructuredMatmul trmm, 1024", ops.structured_matmul, lambda: ts.tril() @ tb, s=s, b=b, kind="trmm"
    )
    yield against_body(
        "StructuredMatmul symm, 1024",
        ops.structured_matmul,
        lambda: (ts.tril() + ts.tril(-1).T) @ tb,
        s=s,
        b=b,
        kind="symm",
    )
    parts = {
        f"{x}_{part}": normal(rows, 1024, dtype=np.float16)
        for x, rows in [("a", M), ("b", 1024)]
        for part in ("real", "imag")
    }
    left, right = (torch.complex(wide(parts[f"{x}_real"]), wide(parts[f"{x}_imag"])) for x in "ab")
    yield against_body("ComplexMatmul, 512 x 1024 x 1024", ops.complex_matmul, lambda: left @ right, **parts)


def _attention_peers(q: Array, k: Array, v: Array, causal: bool) -> dict[str, Run]:
    """On [B, heads, tokens, size], unpaged."""
    sdpa = partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    singles = {name: x.astype(np.float32) for name, x in zip("qkv", (q, k, v), strict=True)}
    return {
        "torch fp32": partial(sdpa, *map(wide, (q, k, v))),
        "torch fp16": partial(sdpa, *(torch.from_numpy(np.ascontiguousarray(x)) for x in (q, k, v))),
        "CPU EP fp32": stock(lambda g, *x: g("Attention", *x, is_causal=int(causal)), **singles),
    }


def attention() -> Iterator[Row]:
    def halves(*shape: int) -> Array:
        return normal(*shape, dtype=np.float16)

    q, k, v = halves(1, 16, 1024, 128), halves(1, 4, 1024, 128), halves(1, 4, 1024, 128)
    whole = partial(
        node, ops.attention, q=q, k=k, v=v, q_lens=np.array([1024]), kv_lens=np.array([1024]), layout="BNSD"
    )
    yield Row(
        "Attention, causal prefill of 1024, 16 heads on 4 of 128",
        whole(mask="causal_top_left"),
        _attention_peers(q, k, v, True),
        1.2,
    )
    chosen = np.sort(_random.random((8, 16, 8)).argsort()[..., :2])
    sparse = whole(select_idx=chosen, select_num=np.full((8, 16), 2), block_shape=(128, 128))
    yield Row("Attention, a quarter of the key blocks", sparse, {"our dense": whole()})

    lengths = {
        "q_lens": np.full(8, 1),
        "kv_lens": np.full(8, 2048),
        "block_table": np.arange(128, dtype=np.int32).reshape(8, 16),
    }
    q, k, v = halves(8, 16, 1, 128), halves(8, 4, 2048, 128), halves(8, 4, 2048, 128)
    pages = {
        name: x.reshape(8, 4, 16, 128, 128).swapaxes(1, 2).reshape(128, 4, 128, 128)
        for name, x in [("k", k), ("v", v)]
    }
    run = node(ops.attention, q=q, **pages, **lengths, layout="BNSD", cache_layout="head_major")
    # Without a mask, the heads of a group can stand in as queries, which suits the peers best.
    yield Row(
        "Attention, paged decode of 8 x 2048",
        run,
        _attention_peers(q.reshape(8, 4, 4, 128), k, v, False),
        1.2,
    )

    q, cache = halves(8, 16, 576), halves(128, 128, 1, 576)
    names, parts = (
        ("q", "q_rope", "kv_cache", "rope_cache"),
        [p.copy() for x in (q, cache) for p in np.split(x, [512], -1)],
    )
    keys = cache.reshape(8, 1, 2048, 576)
    peers, tq, tk = _attention_peers(q[:, None], keys, keys[..., :512], False), wide(q), wide(keys[:, 0])
    peers["torch by hand"] = lambda: (tq @ tk.mT).mul_(1 / 24).softmax(-1) @ tk[..., :512]
    yield Row(
        "Mla, decode of 8 x 2048, 16 heads",
        node(ops.mla, **dict(zip(names, parts, strict=True)), **lengths),
        peers,
        1.2,
    )

    x, w_uv, w_o = (
        halves(16, 1, 32, 512),
        halves(32, 512, 128),
        _random.integers(-127, 128, (4096, 7168), np.int8),
    )
    tx, first, second = wide(x[:, 0]).transpose(0, 1), wide(w_uv), torch.from_numpy(w_o)

    def post() -> torch.Tensor:
        u = (tx @ first).transpose(0, 1).flatten(1)
        scale = u.abs().amax(-1, keepdim=True) / 127
        return torch._int_mm((u / scale).round().to(torch.int8), second) * scale

    yield against_body(
        "AttentionPost, 16 tokens, int8 w_o",
        ops.attention_post,
        post,
        x=x,
        w_uv=w_uv,
        w_o=w_o,
        w_o_scale=normal(1, 7168) / 1000,
    )


def conv() -> Iterator[Row]:
    for title, image, kernel, stride in [
        ("3 x 3 on 2 x 112 x 33 x 43", (2, 112, 33, 43), (80, 112, 3, 3), 1),
        ("3 x 3, stride 2, on 8 x 128 x 56 x 56", (8, 128, 56, 56), (256, 128, 3, 3), 2),
        ("3 x 3 x 3 on 2 x 64 x 8 x 28 x 28", (2, 64, 8, 28, 28), (64, 64, 3, 3, 3), 1),
    ]:
        x, w, axes = normal(*image, dtype=np.float16), normal(*kernel, dtype=np.float16), len(image) - 2
        settings = {"strides": [stride] * axes, "pads": [1] * 2 * axes}
        peers: dict[str, Run] = {
            "torch fp32": partial(
                functional.conv2d if axes == 2 else functional.conv3d, wide(x), wide(w), None, stride, 1
            ),
            "CPU EP fp32": stock(
                lambda g, *x, s=settings: g("Conv", *x, **s), x=x.astype(np.float32), w=w.astype(np.float32)
            ),
        }
        yield Row(f"Conv fp16, {title}", node(ops.conv, x=x, w=w, **settings), peers)


def rowwise() -> Iterator[Row]:
    x, rows, logit = normal(M, 4096), _random.integers(0, 128, M), normal(M)
    t, index, weights = wide(x), torch.from_numpy(rows), wide(logit)[:, None]
    blocks = t.view(M, -1, 32)

    def by_token() -> torch.Tensor:
        return (t * (127 / t.abs().amax(-1, keepdim=True))).round_().to(torch.int8)

    def by_block() -> torch.Tensor:
        scales = torch.exp2(blocks.abs().amax(-1, keepdim=True).log2().floor() - 8)
        return (blocks / scales).clamp_(-448, 448).to(torch.float8_e4m3fn)

    yield against_body("DynamicQuant, 512 x 4096", ops.dynamic_quant, by_token, x=x)
    yield against_body("MxQuant e4m3, 512 x 4096", ops.mx_quant, by_block, x=x)
    yield against_body(
        "SwiGlu, 512 x 4096",
        ops.swi_glu,
        lambda: (functional.silu(t[:, :2048]) * t[:, 2048:]).bfloat16(),
        x=x,
    )
    yield against_body(
        "FinalizeRouting, 512 x 4096",
        ops.finalize_routing,
        lambda: torch.zeros(128, 4096).index_add_(0, index, t * weights),
        x=x,
        logit=logit,
        row_index=rows,
        batch=128,
    )
    yield against_body(
        "FormatCast to NZ, 512 x 4096",
        ops.format_cast,
        lambda: t.view(M, -1, 8).transpose(0, 1).contiguous(),
        x=x,
        dst="nz",
    )


def chains() -> Iterator[Row]:
    groups = 8
    for rows, n, k in [(4096, 2048, 256), (1024, 2048, 1024)]:
        (a, a_scale, _), (b, b_scale, _) = (
            ops.mx_quant(x, elem="e4m3") for x in (normal(rows, k), normal(n, k))
        )
        ends = np.arange(1, groups + 1) * rows // groups
        weights = {"b": np.stack([b] * groups), "b_scale": np.stack([b_scale] * groups), "trans_b": 1}
        product = ops.mx_matmul, {"a": a, "a_scale": a_scale, "group_list": ends, **weights}
        routing = {
            "logit": normal(rows),
            "row_index": _random.integers(0, rows // 4, rows),
            "batch": rows // 4,
        }
        endings: dict[str, list[tuple[Op | None, dict[str, Any]]]] = {
            "SwiGlu and MxQuant": [(ops.swi_glu, {"x": (0, 0)}), (ops.mx_quant, {"x": (1, 0)})],
            "FinalizeRouting": [(ops.finalize_routing, {"x": (0, 0), **routing})],
        }
        for name, steps in endings.items():
            fused, apart = (chain([product, *steps], len(steps), fuse=flag) for flag in (1, 0))
            yield Row(
                f"Grouped MxMatmul with {name}, {rows} x {n} x {k}", fused, {"its ops in sequence": apart}
            )
    for tokens in (16, 2048):
        yield _post_against_its_ops(tokens)


def _post_against_its_ops(tokens: int) -> Row:
    heads, rank, value, hidden = 32, 128, 128, 1024
    x, w_uv = normal(tokens, heads, rank, dtype=np.float16), normal(heads, rank, value, dtype=np.float16)
    w_o, scale = _random.integers(-127, 128, (heads * value, hidden), np.int8), normal(1, hidden) / 1000
    # One product for each head, with the tokens as its rows, as the batch layout BSNGD has it.
    by_head = {
        "a": x.reshape(1, tokens, heads, 1, rank),
        "b": w_uv.swapaxes(0, 1).reshape(1, rank, heads, 1, value),
    }
    second = {
        "a": (2, 0),
        "b": w_o,
        "a_scale": (3, 0),
        "b_scale": scale[0],
        "a_mode": "token",
        "b_mode": "channel",
    }
    steps: list[tuple[Op | None, dict[str, Any]]] = [
        (ops.matmul, {**by_head, "batch_layout": "BSNGD"}),
        (None, {"x": (0, 0), "shape": [tokens, heads * value]}),
        (ops.dynamic_quant, {"x": (1, 0)}),
        (None, {"x": (2, 1), "shape": [tokens]}),
        (ops.quant_matmul, second),
    ]
    fused = chain([(ops.attention_post, {"x": x[None], "w_uv": w_uv, "w_o": w_o, "w_o_scale": scale})])
    return Row(
        f"AttentionPost, {tokens} tokens, 32 heads of 128 to 1024",
        fused,
        {"its ops in sequence": chain(steps)},
    )


FAMILIES = {
    family.__name__: family
    for family in (floats, integers, narrow, grouped, structured, attention, conv, rowwise, chains)
}
