"""Each kernel against its reference."""

import os

import numpy as np
import pytest
from cases import pick
from library_cases import page_table, pool
from ml_dtypes import bfloat16, float8_e4m3fn
from nodes import OneNode, StockNode, assert_close, normal, random_weight, step_of
from test_definitions import assert_matches
from test_rotated import BITS, any_bytes
from test_stock_attention import gqa
from test_stock_attention import node as gqa_node

from catlass_ep import custom_ops as ops

from .sessions import OWN_OPS, gpu_cases, run_on_gpu

EXAMPLES = int(os.environ.get("CATLASS_TEST_EXAMPLES", "60"))
# Two operands are rounded to fp16, and attention rounds its weights too.
FP16 = 2**-9
# The tensor cores keep 14 bits of each sum of 128 products of fp8.
FP8 = 2**-10
ROUNDS_TO_FP16 = ("QuantLinear", "QuantEmbedding", "CachedAttention", "PagedAttention", "Attention", "Mla")


def check(case, **options):
    name = case.op.name
    is_fp8 = name == "QuantMatmul" and case.arguments["a"].dtype == float8_e4m3fn
    expected = case.reference(**({"compute": "fp32"} if name == "QuantLinear" else {}))
    found = run_on_gpu(case, **options)
    if is_fp8 and found[0].dtype == np.int8:
        return assert_close(found[0], expected[0], 1 / np.abs(expected[0]).max(initial=1.0))
    assert_matches(case, found, expected, FP16 if name in ROUNDS_TO_FP16 else FP8 if is_fp8 else 0)


@pytest.mark.parametrize("name", OWN_OPS)
def test_random_cases(name):
    for case, rule in gpu_cases(name, EXAMPLES):
        check(case, **rule)


@pytest.mark.parametrize("form", [4, 8, np.float16])
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(1, 300, 17000), (7, 8500, 256), (16, 8500, 1100), (300, 600, 1024)]
)
def test_large_linear(rows, n, k, form, rng):
    """Rings that wrap, blocks of two units, and rows too long to hold."""
    weight = random_weight(rng, n, k, form, zero_points=rows == 16)
    check(OneNode(ops.quant_linear, x=normal(rng, rows, k), k=k, residual=normal(rng, rows, n), **weight))


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(("rows", "k"), [(1, 17000), (13, 130), (200, 576)])
def test_rotated_weights(bits, rows, k, rng):
    weight, x = any_bytes(rng, 90, k, bits), normal(rng, rows, k)
    check(OneNode(ops.quant_linear, x=x, k=k, **weight))
    others = any_bytes(rng, 40, k, 5, "_2") | {"weight_3": normal(rng, 9, k)}
    check(OneNode(ops.quant_linear, x=x, k=k, **weight, **others))
    check(OneNode(ops.quant_embedding, ids=rng.integers(0, 90, rows), k=k, **weight))


@pytest.mark.parametrize("kernel", ["cuda_stream", "cuda_gemm"])
def test_linear_has_fp32s_range(kernel, rng):
    x = normal(rng, 5, 256) * np.float32([1e20, 1e-20, 0, 1, 1])[:, None]
    x[3, 7] = np.nan
    weight = random_weight(rng, 40, 256, 4, scale_type=np.float32)
    sizes = np.float32(10) ** rng.integers(-12, 12, 40).astype(np.float32)
    weight["scales"] *= sizes[:, None]
    case = OneNode(ops.quant_linear, x=x, k=256, compute="fp32", **weight)
    (found,) = run_on_gpu(case, **{"kernel.op.QuantLinear": kernel})
    unit = np.float64([1e20, 1e-20, 1, 1, 1])[:, None] * sizes
    assert_close(found / unit, case.reference()[0] / unit, FP16)


def test_a_streamed_rows_bits_do_not_depend_on_the_others(rng):
    x, weight = normal(rng, 40, 1500), random_weight(rng, 200, 1500, 4)
    together, alone = (
        run_on_gpu(OneNode(ops.quant_linear, x=own, k=1500, **weight))[0] for own in (x, x[19:20])
    )
    assert np.array_equal(together[19:20], alone)


@pytest.mark.parametrize("dtype", [np.int8, float8_e4m3fn])
@pytest.mark.parametrize(
    ("m", "n", "k", "counts"), [(4400, 1032, 272, None), (700, 264, 4096, [300, 0, 5, 390])]
)
def test_large_products(m, n, k, counts, dtype, rng):
    """More tiles than blocks, more rows than a band, and long sums."""
    groups = [len(counts)] if counts else []
    a, b = ((normal(rng, *shape) * 30).clip(-127, 127).astype(dtype) for shape in [(m, k), (*groups, n, k)])
    scales = {
        "a_scale": normal(rng, m) / 100,
        "b_scale": normal(rng, *groups, n) / 100,
        "bias": normal(rng, n),
    }
    grouping = {"group_list": np.array(counts), "group_list_type": 1} if counts else {}
    modes = {"a_mode": "token", "b_mode": "channel", "out_dtype": 1 if counts else 10}
    check(OneNode(ops.quant_matmul, a=a, b=b, trans_b=1, **scales, **modes, **grouping))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("q_lens", [[1, 1], [3, 300]])
def test_long_paged_attention(size, q_lens, rng):
    """Pages of whole tiles, and split keys. What no sequence has written is NaN."""
    q_lens, kv_lens = np.array(q_lens), np.array([2100, 700])
    table, used = page_table(rng, kv_lens, 128)
    caches = {name: pool(rng, used, 2, size, np.float16, "head_major") for name in ("past_key", "past_value")}
    places = {"block_table": table, "q_lens": q_lens, "kv_lens": kv_lens}
    qkv, frequencies = normal(rng, q_lens.sum(), 12 * size), rng.random(size // 2, np.float32)
    check(OneNode(ops.paged_attention, qkv=qkv, num_heads=8, frequencies=frequencies, **caches, **places))


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("size", [64, 128, 256, 320])
def test_causal_prefill(size, dtype, rng):
    q, k, v = (normal(rng, 1, heads, 700, size, dtype=dtype) for heads in (4, 2, 2))
    lengths = {"q_lens": np.array([700]), "kv_lens": np.array([700])}
    scale = pick(rng, 0.1, -0.1)
    case = OneNode(
        ops.attention, q=q, k=k, v=v, layout="BNSD", mask="causal_top_left", scale=scale, **lengths
    )
    check(case, **{"kernel.op.Attention": "cuda_unsplit"})


@pytest.mark.parametrize(("size", "tokens"), [(128, 300), (256, 70), (64, 1)])
def test_more_jobs_than_blocks(size, tokens, rng):
    """Each block goes on through its rings, after jobs of any number of tiles."""
    batch = 8 if tokens > 1 else 24
    q, k, v = (normal(rng, batch, 20, length, size, dtype=np.float16) for length in (tokens, 400, 400))
    lengths = {"q_lens": np.full(batch, tokens), "kv_lens": rng.integers(tokens, 400, batch)}
    case = OneNode(ops.attention, q=q, k=k, v=v, layout="BNSD", mask="causal_bottom_right", **lengths)
    check(case, **{"kernel.op.Attention": "cuda_unsplit" if tokens > 1 else "cuda"})


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_mla_at_deepseeks_size(dtype, rng):
    q_lens, kv_lens = np.array([1, 5]), np.array([900, 130])
    table, used = page_table(rng, kv_lens, 64)
    q, q_rope = (normal(rng, 6, 16, size, dtype=dtype) for size in (512, 64))
    caches = {"kv_cache": pool(rng, used, 1, 512, dtype), "rope_cache": pool(rng, used, 1, 64, dtype)}
    places = {"block_table": table, "q_lens": q_lens, "kv_lens": kv_lens}
    check(OneNode(ops.mla, q=q, q_rope=q_rope, mask="causal_bottom_right", **caches, **places))


def test_a_head_past_the_limit_is_refused(rng):
    q, lengths = normal(rng, 1, 1, 600), np.array([1])
    with pytest.raises(Exception, match="a head has 600 elements, and the GPU's limit is 576"):
        run_on_gpu(OneNode(ops.attention, q=q, k=q, v=q, q_lens=lengths, kv_lens=lengths))


def check_stock(case, tolerance):
    """Our CPU kernels are held to the specifications elsewhere."""
    expected = case.run(**{f"kernel.op.{case.op_type}": "reference"})
    for found, wanted in zip(run_on_gpu(case), expected, strict=True):
        assert_close(found, wanted, max(tolerance, step_of(found.dtype)))


@pytest.mark.parametrize(("tokens", "lengths"), [(1, [200, 3, 131]), (40, [40, 7]), (5, [140])])
def test_group_query_attention(tokens, lengths, rng):
    check_stock(gqa_node(*gqa(rng, lengths, tokens, max(lengths), packed=tokens > 1, rotary=8)), FP16)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize(("bits", "rows"), [(2, 3), (4, 200), (8, 20)])
def test_matmul_nbits(bits, rows, dtype, rng):
    inputs = {
        "a": normal(rng, rows, 128, dtype=dtype),
        "b": rng.integers(0, 256, (72, 4, 4 * bits), np.uint8),
        "scales": normal(rng, 72, 4, dtype=dtype),
        "zero_points": normal(rng, 72, 4, dtype=dtype) if bits == 8 else None,
        "g_idx": None,
        "bias": normal(rng, 72, dtype=dtype),
    }
    sizes = {"K": 128, "N": 72, "bits": bits, "block_size": 32}
    check_stock(StockNode("com.microsoft.MatMulNBits", inputs, list(inputs)[1:], **sizes), FP16)


def test_gather_block_quantized(rng):
    inputs = {
        "data": rng.integers(0, 256, (50, 64), np.uint8),
        "ids": np.array([[3, -1, 49]]),
        "scales": normal(rng, 50, 4, dtype=np.float16),
    }
    check_stock(
        StockNode("com.microsoft.GatherBlockQuantized", inputs, ["data", "scales"], block_size=32), FP16
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [50, 5000])
def test_stock_norms(width, dtype, rng):
    x, skip = (normal(rng, 2, 3, width, dtype=dtype) + dtype(2) for _ in range(2))
    gamma, beta, bias = normal(rng, 3, width, dtype=dtype)
    plain = {"x": x, "gamma": gamma, "beta": beta}
    check_stock(StockNode("LayerNormalization", plain, outputs=("y", "mean", "deviation")), 0)
    added = {"x": x, "skip": skip, "gamma": gamma, "beta": beta, "bias": bias}
    check_stock(StockNode("com.microsoft.SkipLayerNormalization", added, outputs=("y", "", "", "sum")), 0)
