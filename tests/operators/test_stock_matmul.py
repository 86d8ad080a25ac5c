"""Stock matmul and lookup nodes, against float64 or exact references and the CPU provider."""

import ml_dtypes
import numpy as np
import pytest
from cases import maybe, pick, seeds
from hypothesis import given
from nodes import (
    ORT_VERSION,
    StockNode,
    assert_close,
    kernels_of,
    make_model,
    normal,
    our_session,
    quiet_options,
    run_ours,
    step_of,
    stock_session,
)
from numpy.testing import assert_array_equal
from onnx.helper import make_node

import catlass_ep
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops._formats.format import pad_last
from catlass_ep.custom_ops._formats.weight import round_activations

FLOATS = (np.float32, np.float32, np.float16, ml_dtypes.bfloat16)


def pack_bits(codes, bits):
    padded = pad_last(codes, 8 // bits)
    fields = padded.reshape(*codes.shape[:-1], -1, 8 // bits) << (bits * np.arange(8 // bits))
    return fields.sum(axis=-1).astype(np.uint8)


def blocked_weight(rng, n, k, bits, block_size, dtype, zeros):
    """The stored codes, scales and zero points, and the matrix that they stand for."""
    blocks = -(-k // block_size)
    codes = rng.integers(0, 1 << bits, (n, blocks, block_size))
    scales = (normal(rng, n, blocks) / (1 << bits)).astype(dtype)
    zero = np.full((n, blocks), 1 << (bits - 1))
    stored = None
    if zeros == "packed":
        zero = rng.integers(0, 1 << bits, (n, blocks))
        stored = pack_bits(zero, bits)
    elif zeros == "float":
        zero = stored = (rng.random((n, blocks)) * (1 << bits)).astype(dtype)
    matrix = (codes - zero[..., None].astype(np.float64)) * scales[..., None].astype(np.float64)
    return pack_bits(codes, bits), scales, stored, matrix.reshape(n, -1)[:, :k]


def nbits(rng, a, n, bits=4, block_size=32, zeros=None, level=0, bias=None, flat=False, constant=True):
    k = a.shape[-1]
    codes, scales, stored, matrix = blocked_weight(rng, n, k, bits, block_size, a.dtype, zeros)
    if flat:
        scales, stored = scales.ravel(), None if stored is None else stored.ravel()
    inputs = {"a": a, "b": codes, "scales": scales, "zeros": stored, "g_idx": None, "bias": bias}
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block_size, "accuracy_level": level}
    case = StockNode(
        "com.microsoft.MatMulNBits", inputs, ("b", "scales", "zeros") if constant else (), **attributes
    )
    rounded = round_activations(a, min(32, block_size)) if level == 4 else a.astype(np.float64)
    return case, rounded @ matrix.T + (0 if bias is None else bias.astype(np.float64))


@given(seed=seeds)
def test_matmul_nbits_matches_reference(isa, seed):
    rng = np.random.default_rng(seed)
    dtype, n, k = pick(rng, *FLOATS), pick(rng, 1, 15, 17, 63, 65, 200), pick(rng, 16, 70, 192, 1030)
    case, expected = nbits(
        rng,
        normal(rng, *pick(rng, (1,), (2,), (2, 5), (70,)), k, dtype=dtype),
        n,
        bits=pick(rng, 2, 4, 8),
        block_size=pick(rng, 16, 32, 64, 128, 256, 512),
        zeros=pick(rng, None, "packed", "float"),
        level=pick(rng, 0, 1, 2, 3, 4, 4, 4),
        bias=maybe(rng, normal(rng, n, dtype=dtype)),
        flat=rng.random() < 0.3,
        constant=rng.random() < 0.8,
    )
    kernel = pick(rng, *kernels_of("MatMulNBits"))
    (found,) = case.run(isa=isa, threads=pick(rng, 1, 2, 8), **{"kernel.op.MatMulNBits": kernel})
    assert found.dtype == dtype
    assert_close(found, expected, step_of(dtype))


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, "packed")]
)
def test_matmul_nbits_agrees_with_the_cpu_provider(rng, bits, zeros):
    case, _ = nbits(rng, normal(rng, 5, 160), 33, bits, 32, zeros)
    assert_close(case.run()[0], case.run_stock()[0], 1e-5)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
def test_one_row_equals_the_first_of_two(rng, isa, block_size, level):
    a = normal(rng, 2, 192)
    one, two = (
        nbits(np.random.default_rng(1), rows, 40, 4, block_size, "packed", level)[0] for rows in (a[:1], a)
    )
    assert_array_equal(one.run(isa=isa)[0][0], two.run(isa=isa)[0][0])


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_no_form_of_one_row_takes_a_slow_path(rng, level, dtype, zeros):
    """benchmarks/single_nodes.py times the same forms."""
    case, _ = nbits(rng, normal(rng, 1, 2048, dtype=dtype), 2048, zeros=zeros, level=level)
    session = our_session(case.model, {"threads": 2})
    run_ours(session, case.feeds)
    (record,) = node_records(session)
    assert (record.compute, record.lanes) == ("int8" if level else "fp32", 2)
    assert record.bytes_read < 2048 * 2048 * 0.8  # the weight stays at 4 bits


def test_outliers_and_nan_in_matmul_nbits(rng, isa):
    a = normal(rng, 4, 1024)
    a[:, [3, 700]] *= 1000
    a[1, 9] = np.nan
    (case, _), (_, exact) = (nbits(np.random.default_rng(1), a, 20, level=level) for level in (4, 0))
    (found,) = case.run(isa=isa, compute="fp32")
    np.testing.assert_allclose(found, exact, rtol=0, atol=1e-6 * np.nanmax(np.abs(exact)))
    rounded = case.run(isa=isa)[0]
    assert np.isnan(rounded).all(axis=1).tolist() == np.isnan(rounded).any(axis=1).tolist() == [0, 1, 0, 0]
    assert np.nanmax(np.abs(rounded - exact)) > 1e-4 * np.nanmax(np.abs(exact))


def test_wrong_matmul_nbits_is_named(rng):
    case, _ = nbits(rng, normal(rng, 2, 70), 8)
    next(a for a in case.model.graph.node[0].attribute if a.name == "K").i = 100
    case.model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "k"
    with pytest.raises(
        catlass_ep.InputError, match="MatMulNBits 'node': the weight has 384 elements, but N=8, K=100"
    ):
        case.run()
    codes, scales, _, _ = blocked_weight(rng, 8, 70, 4, 32, np.float32, None)
    inputs = {"a": normal(rng, 2, 70), "b": codes, "scales": scales[:, :2]}
    with pytest.raises(
        catlass_ep.InputError, match=r"'node': scales has 16 elements.* need 24 \(8 rows x 3 blocks\)"
    ):
        StockNode("com.microsoft.MatMulNBits", inputs, ("b", "scales"), K=70, N=8, block_size=32).run()


def test_node_in_a_branch_with_an_outer_weight_packs_it_once(rng):
    a, w = normal(rng, 3, 8, dtype=np.float16), normal(rng, 8, 8, dtype=np.float16)
    branches = {
        f"{side}_branch": make_model([make_node("MatMul", ["a", "w"], [side])], {}, (), [side])[0].graph
        for side in ("then", "else")
    }
    model, feeds = make_model(
        [make_node("If", ["c"], ["y"], **branches)], {"c": True, "a": a, "w": w}, ["w"], ["y"]
    )
    session = catlass_ep.create_session(model, None, quiet_options())
    assert_close(session.run(None, feeds)[0], a.astype(np.float64) @ w, step_of(np.float16))
    records = [node for node in node_records(session) if node.op_type == "MatMul"]
    assert sorted(node.runs for node in records) == [0, 1] and all(node.packed_bytes for node in records)


def test_one_weight_serves_two_nodes_and_an_output(rng):
    arrays = {"a": normal(rng, 3, 64), "w": normal(rng, 64, 64)}
    nodes = [
        make_node("MatMul", ["a", "w"], ["h"]),
        make_node("MatMul", ["h", "w"], ["y"]),
        make_node("Gather", ["w", "i"], ["r"]),
    ]
    model, feeds = make_model(nodes, arrays | {"i": np.array([5])}, ("w",), ("y", "r"))
    y, row = run_ours(catlass_ep.create_session(model, {"strict": 1}, quiet_options()), feeds)
    assert_close(y, arrays["a"].astype(np.float64) @ arrays["w"] @ arrays["w"], 1e-5)
    assert_array_equal(row, arrays["w"][5:6])


@given(seed=seeds)
def test_matmul_and_gemm_with_float_weights(isa, seed):
    rng = np.random.default_rng(seed)
    dtype, m, n, k = pick(rng, *FLOATS), pick(rng, 1, 7, 100), pick(rng, 1, 17, 130), pick(rng, 1, 40, 300)
    a, b = normal(rng, m, k, dtype=dtype), normal(rng, k, n, dtype=dtype)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    if rng.random() < 0.3:
        case, expected = StockNode("MatMul", {"a": a[None], "b": b}, ("b",)), expected[None]
    else:
        c = maybe(rng, normal(rng, *pick(rng, (), (n,), (1, n), (m, 1), (m, n)), dtype=dtype))
        alpha, beta, trans_a, trans_b = (
            pick(rng, 1.0, 0.5),
            pick(rng, 1.0, 0.0, 2.0),
            pick(rng, 0, 1),
            pick(rng, 0, 1),
        )
        inputs = {"a": a.T.copy() if trans_a else a, "b": b.T.copy() if trans_b else b, "c": c}
        case = StockNode("Gemm", inputs, ("b", "c"), alpha=alpha, beta=beta, transA=trans_a, transB=trans_b)
        expected = alpha * expected + (0 if c is None else beta * c.astype(np.float64))
    (found,) = case.run(isa=isa, **{f"kernel.op.{case.op_type}": pick(rng, *kernels_of("Gemm"))})
    assert_close(found, expected, step_of(dtype))


@given(seed=seeds)
def test_weight_behind_dequantize_linear(isa, seed):
    rng = np.random.default_rng(seed)
    dtype, n, k, gemm = (
        pick(rng, np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4),
        pick(rng, 3, 40),
        pick(rng, 33, 96),
        pick(rng, 0, 1),
    )
    info, block_size = ml_dtypes.iinfo(dtype), pick(rng, 0, 0, 16, 32, 48)
    shape = (-(-k // block_size), n) if block_size else pick(rng, (), (n,))
    codes, zero = (np.asarray(rng.integers(info.min, info.max + 1, size)) for size in ((k, n), shape))
    zero, scale, a = maybe(rng, zero), np.asarray(normal(rng, *shape)), normal(rng, 5, k)

    def spread(table):
        return np.repeat(table, block_size, axis=0)[:k] if block_size else table

    matrix = (codes - (0 if zero is None else spread(zero))) * spread(scale).astype(np.float64)
    stored = {"codes": codes.astype(dtype), "scale": scale} | (
        {} if zero is None else {"zero": zero.astype(dtype)}
    )
    stored = {name: array.T.copy() if gemm else array for name, array in stored.items()}
    nodes = [
        make_node(
            "DequantizeLinear",
            list(stored),
            ["w"],
            axis=int(bool(block_size) == bool(gemm)),
            block_size=block_size,
        ),
        make_node("Gemm", ["a", "w"], ["y"], transB=1) if gemm else make_node("MatMul", ["a", "w"], ["y"]),
    ]
    model, feeds = make_model(nodes, {"a": a} | stored, stored, ["y"])
    rule = {f"kernel.op.{nodes[1].op_type}": pick(rng, *kernels_of("Gemm"))}
    exact = our_session(model, {"isa": isa} | rule, **{"session.qdq_matmulnbits_accuracy_level": "0"})
    assert_close(run_ours(exact, feeds)[0], a @ matrix, 1e-5)
    rounded = a if gemm else round_activations(a, 16 if block_size % 32 else 32)
    assert_close(run_ours(our_session(model, {"isa": isa} | rule), feeds)[0], rounded @ matrix, 1e-5)


def random_bytes(rng, dtype, *shape):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)


@pytest.mark.parametrize(
    ("a", "b", "total"),
    [(np.uint8(255), 127, 2072640), (np.uint8(255), -128, -2088960), (np.int8(-128), -128, 1048576)],
)
def test_matmul_integer_does_not_saturate(isa, a, b, total):
    case = StockNode("MatMulInteger", {"a": np.full((2, 64), a), "b": np.full((64, 17), b, np.int8)}, ("b",))
    assert_array_equal(case.run(isa=isa)[0], np.full((2, 17), total))


@given(seed=seeds)
def test_integer_matmuls_are_exact(isa, seed):
    rng = np.random.default_rng(seed)
    a_type, b_type = pick(rng, np.int8, np.uint8), pick(rng, np.int8, np.uint8)
    m, n, k = pick(rng, 1, 7, 110), pick(rng, 1, 15, 17, 63, 65, 140), pick(rng, 1, 30, 64, 259)
    a, b = random_bytes(rng, a_type, 2, m, k), random_bytes(rng, b_type, k, n)
    a_zero, b_zero = (
        maybe(rng, random_bytes(rng, a_type)),
        maybe(rng, random_bytes(rng, b_type, *pick(rng, (), (n,)))),
    )
    exact = (a.astype(int) - (0 if a_zero is None else a_zero)) @ (
        b.astype(int) - (0 if b_zero is None else b_zero)
    )
    kernel = pick(rng, *kernels_of("MatMulInteger"))
    zeros = {"a_zero": a_zero, "b_zero": b_zero}
    case = StockNode("MatMulInteger", {"a": a, "b": b} | zeros, ("b",))
    assert_array_equal(case.run(isa=isa, **{"kernel.op.MatMulInteger": kernel})[0], exact)

    scales, bias = {"a_scale": np.float32(0.01), "b_scale": normal(rng, pick(rng, 1, n))}, normal(rng, n)
    case = StockNode(
        "com.microsoft.MatMulIntegerToFloat", {"a": a, "b": b} | scales | zeros | {"bias": bias}, ("b",)
    )
    assert_close(case.run(isa=isa)[0], exact * 0.01 * scales["b_scale"] + bias, 1e-6)


@pytest.mark.parametrize("kernel", ["auto", "basic", "padding", "splitk", "gemv", "reference"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_integer_matmuls_take_a_zero_point_for_each_row_and_wrap_around(rng, kernel, dtype):
    m, n, k = 5, 3, 40_000
    a, b = random_bytes(rng, dtype, m, k), random_bytes(rng, dtype, k, n)
    a_zero, b_zero = random_bytes(rng, dtype, m), random_bytes(rng, dtype, n)
    a[0] = b[:, 0] = np.iinfo(dtype).max
    a_zero[0] = b_zero[0] = np.iinfo(dtype).min
    exact = (a.astype(int) - a_zero[:, None]) @ (b.astype(int) - b_zero)
    assert exact[0, 0] > 2**31
    case = StockNode("MatMulInteger", {"a": a, "b": b, "a_zero": a_zero, "b_zero": b_zero}, ("b",))
    (found,) = case.run(threads=3, **{"kernel.op.MatMulInteger": kernel})
    assert_array_equal(found, exact.astype(np.int32))


@pytest.mark.parametrize("per_channel", [False, True])
def test_what_quantize_dynamic_writes_runs_as_one_kernel(rng, isa, per_channel):
    # Weights of 7 bits, since the CPU provider saturates on 8 with AVX2.
    shape = (50,) if per_channel else ()
    weights = {
        "b": random_bytes(rng, np.int8, 70, 50) // 2,
        "b_scale": np.asarray(normal(rng, *shape)),
        "b_zero": np.zeros(shape, np.int8),
        "bias": normal(rng, 50),
    }
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["a", "a_scale", "a_zero"]),
        make_node("Mul", ["a_scale", "b_scale"], ["scale"]),
        make_node("MatMulInteger", ["a", "b", "a_zero", "b_zero"], ["sums"], "product"),
        make_node("Cast", ["sums"], ["floats"], to=1),
        make_node("Mul", ["floats", "scale"], ["scaled"]),
        make_node("Add", ["bias", "scaled"], ["y"]),
    ]
    inputs = {"x": normal(rng, 2, 9, 70)} | weights
    model, feeds = make_model(nodes, inputs, weights, ["y"])
    (expected,) = stock_session(model).run(None, feeds)
    session = catlass_ep.create_session(model, {"isa": isa}, quiet_options())
    assert_close(run_ours(session, feeds)[0], expected, 1e-6)
    assert [node.fused_into for node in node_records(session)].count("product") == 5
    assert_close(
        StockNode("com.microsoft.DynamicQuantizeMatMul", inputs, weights).run(isa=isa)[0], expected, 1e-6
    )

    # A value that something else needs ends the group.
    model, _ = make_model(nodes, inputs, weights, ["y", "floats"])
    session = catlass_ep.create_session(model, {"isa": isa}, quiet_options())
    assert_close(run_ours(session, feeds)[0], expected, 1e-6)
    assert not any(node.fused_into for node in node_records(session))


@given(seed=seeds)
def test_gather_block_quantized_agrees_with_the_cpu_provider(isa, seed):
    rng = np.random.default_rng(seed)
    block_size, dtype, bits = pick(rng, 16, 32, 128), pick(rng, np.float32, np.float16), pick(rng, 2, 4, 8)
    blocks = pick(rng, 1, 3)
    if ORT_VERSION < (1, 30) and bits < 8:
        # Its CPU provider has no 2-bit tables, and misreads rows with an odd count of packed zero points.
        bits, blocks = 4, blocks + 1
    k, indices = block_size * blocks, rng.integers(-21, 21, (2, 9)).astype(pick(rng, np.int32, np.int64))
    codes, scales, zeros, _ = blocked_weight(rng, 21, k, bits, block_size, dtype, pick(rng, None, "packed"))
    data = codes.reshape(21, -1)
    if nibbles := pick(rng, None, None, ml_dtypes.int4, ml_dtypes.uint4):
        bits, data = 4, rng.integers(0, 16, (21, k - 3)).astype(nibbles)
        zeros = maybe(rng, rng.integers(0, 16, scales.shape).astype(nibbles))
    inputs = {"data": data, "indices": indices, "scales": scales, "zeros": zeros}
    case = StockNode(
        "com.microsoft.GatherBlockQuantized",
        inputs,
        ("data", "scales", "zeros"),
        bits=bits,
        block_size=block_size,
    )
    rule = {"kernel.op.GatherBlockQuantized": pick(rng, "basic", "reference")}
    assert_close(case.run(isa=isa, **rule)[0], case.run_stock()[0], step_of(dtype))


def test_gather_starts_each_row_of_zero_points_on_a_byte():
    inputs = {
        "data": np.zeros((4, 16), np.uint8),
        "indices": np.arange(4),
        "scales": np.ones((4, 1), np.float32),
        "zeros": np.uint8([[1], [2], [3], [4]]),
    }
    case = StockNode("com.microsoft.GatherBlockQuantized", inputs, ("data", "scales", "zeros"), block_size=32)
    assert case.run()[0].tolist() == [[-zero] * 32 for zero in (1, 2, 3, 4)]


def test_gather_names_a_bad_id(rng):
    inputs = {
        "data": np.zeros((49, 16), np.uint8),
        "indices": np.array([60000]),
        "scales": normal(rng, 49, 1),
    }
    with pytest.raises(Exception, match=r"GatherBlockQuantized 'node': id 60000 .* -49 to 48"):
        StockNode("com.microsoft.GatherBlockQuantized", inputs, ("data", "scales"), block_size=32).run()
