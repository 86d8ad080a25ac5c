"""Products with enough rows for a matrix unit, which the other kernel tests seldom have."""

import ctypes
import mmap
import struct

import numpy as np
import pytest
from cases import pick, seeds
from hypothesis import given
from ml_dtypes import bfloat16
from nodes import OneNode, StockNode, assert_close, kernels_of, normal, random_weight
from numpy.testing import assert_array_equal

from catlass_ep import custom_ops as ops
from catlass_ep import kernels
from catlass_ep._provider.plugin import describe

needs_amx = pytest.mark.skipif("amx" not in describe()["isas"], reason="needs AMX")
VARIANTS = [name for name in kernels_of("Matmul") if name != "reference"]


def tall_linear(rng, bits):
    rows, k, n = (int(rng.integers(*limits)) for limits in [(96, 300), (1, 700), (1, 200)])
    settings = {"block_size": pick(rng, 16, 32, 64, 256), "zero_points": pick(rng, False, True)}
    weight = random_weight(rng, n, k, bits, **settings)
    if gated := pick(rng, 0, 1):
        up = random_weight(rng, n, k, pick(rng, 4, 8), **settings)
        weight |= {f"{port}_2": array for port, array in up.items()}
    x = normal(rng, rows, k)
    return OneNode(ops.quant_linear, x=x, k=k, gated=gated, block_size=settings["block_size"], **weight)


@needs_amx
@pytest.mark.parametrize("bits", [4, 8])
@given(seed=seeds)
def test_amx_gives_the_bits_of_the_vector_tiles(bits, seed):
    rng = np.random.default_rng(seed)
    case = tall_linear(rng, bits)
    x = case.feeds["x"]
    x[3], x[20, -1], x[40, 0], x[-2] = 0, np.nan, -np.inf, 1e-37
    found, expected = (case.run(isa=isa, threads=pick(rng, 1, 2, 7))[0] for isa in ("amx", "avx512vnni"))
    assert_array_equal(found, expected)
    assert list(np.flatnonzero(np.isnan(found).any(axis=1))) == [20, 40]


@needs_amx
def test_amx_gives_those_bits_from_fp16_too(rng):
    weight = random_weight(rng, 70, 300, 4)
    inputs = {"x": normal(rng, 100, 300, dtype=np.float16), **weight}
    case = StockNode(
        "com.microsoft.MatMulNBits", inputs, weight, K=300, N=70, bits=4, block_size=32, accuracy_level=4
    )
    assert_array_equal(case.run(isa="amx"), case.run(isa="avx512vnni"))


@pytest.mark.parametrize("kernel", ["splitk"])
@given(seed=seeds)
def test_slices_of_k_add_up(kernel, seed):
    rng = np.random.default_rng(seed)
    case = tall_linear(rng, pick(rng, 4, 8))
    (found,) = case.run(threads=pick(rng, 2, 3, 7), **{"kernel.op.QuantLinear": kernel})
    assert_close(found, case.run()[0], 1e-5)


@pytest.mark.parametrize("form", ["int8", "int4", "bfloat16"])
@given(seed=seeds)
def test_whole_numbers_are_summed_exactly(isa, form, seed):
    rng = np.random.default_rng(seed)
    m, n = int(rng.integers(1, pick(rng, 70, 300))), 2 * int(rng.integers(1, 50))
    k = int(rng.integers(1, pick(rng, 200, 4500)))
    # Sums of bf16 products are exact while they stay below 2^24.
    a, b = (
        rng.integers(-limit, limit, shape, np.int8)
        for limit, shape in [(128, (m, k)), (128 if form == "int8" else 8, (k, n))]
    )
    if form == "bfloat16":
        op, arguments = ops.matmul, {"a": a.astype(bfloat16), "b": b.astype(bfloat16), "out_dtype": 1}
    else:
        op, arguments = ops.quant_matmul, {"a": a, "b": b, "out_dtype": 6}
    if form == "int4":
        arguments |= {"b": ops.pack_4bit(b, "int4"), "b_type": "int4"}
    case = OneNode(op, pick(rng, False, True), variant=pick(rng, *VARIANTS), **arguments)
    (found,) = case.run(isa=isa, threads=pick(rng, 1, 2, 5))
    assert_array_equal(found, a.astype(np.float64) @ b.astype(np.float64))


@needs_amx
def test_another_librarys_register_shapes_survive(rng):
    code = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    # ldtilecfg (%rdi); ret; sttilecfg (%rdi); ret
    code.write(bytes.fromhex("c4e2784907c3 c4e2794907c3"))
    start = ctypes.addressof(ctypes.c_char.from_buffer(code))
    apply, read = (ctypes.CFUNCTYPE(None, ctypes.c_char_p)(start + offset) for offset in (0, 6))
    theirs, found = struct.pack("B15x8H16x8B8x", 1, *[32] * 8, *[5] * 8), ctypes.create_string_buffer(64)
    x, weight = normal(rng, 100, 64), random_weight(rng, 16, 64, 4)
    options = {"isa": "amx", "threads": 1}
    apply(theirs)
    kernels.quant_linear(x, k=64, options=options, **weight)
    kernels.matmul(x.astype(bfloat16), x.T.astype(bfloat16), options=options)
    read(found)
    apply(bytes(64))
    assert found.raw == theirs
