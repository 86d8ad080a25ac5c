"""Kernels that do less than the dense product: 2:4 sparse weights, and Winograd's convolution."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from nodes import OneNode, normal, our_session
from numpy.testing import assert_array_equal
from test_definitions import assert_matches

from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records


def sparse(rng, a, n):
    k = a.shape[1]
    dense = (
        rng.integers(-128, 128, (n, k), np.int8) if a.dtype == np.int8 else normal(rng, n, k, dtype=a.dtype)
    )
    kept = rng.random((n, k // 4, 4)).argsort() < rng.integers(0, 3, (n, k // 4, 1))
    values, index = ops.compress_2_4(np.where(kept.reshape(n, k), dense, 0).astype(a.dtype))
    return OneNode(ops.sparse_matmul, a=a, values=values, index=index)


@pytest.mark.parametrize(("dtype", "share"), [(np.int8, 5 / 8), (np.float16, 9 / 16)])
def test_a_sparse_weight_stays_compressed(rng, dtype, share):
    case = sparse(rng, np.ones((1, 256), dtype), 128)
    assert (
        node_records(our_session(case.model))[0].packed_bytes == share * 128 * 256 * np.dtype(dtype).itemsize
    )


@pytest.mark.parametrize("kernel", ["auto", "splitk"])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 30])
def test_sparse_products_are_exact_at_every_height(isa, rng, rows, kernel):
    case = sparse(rng, rng.choice(np.int8([-128, 127, -3, 50]), (rows, 4200)), 70)
    assert_array_equal(case.run(isa=isa, **{"kernel.op.SparseMatmul": kernel})[0], case.reference()[0])


def convolution(rng, x, kernel, dtype, **settings):
    w = (normal(rng, 26, x.shape[1], *kernel) / 16).astype(dtype)
    return OneNode(ops.conv, x=x.astype(dtype), w=w, bias=normal(rng, 26), **settings)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(
    ("image", "kernel", "settings"),
    [
        ((2, 25, 9, 17), (3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 24, 14, 40), (3, 2), {"pads": [2, 0, 0, 3], "dilations": [1, 2]}),
        ((1, 24, 10, 16), (3, 1), {}),
        ((2, 24, 3, 11, 19), (2, 3, 3), {"pads": [1, 0, 1, 0, 1, 1]}),
    ],
)
def test_winograd_matches_the_reference(isa, rng, dtype, image, kernel, settings):
    case = convolution(rng, normal(rng, *image), kernel, dtype, **settings)
    found = case.run(isa=isa, threads=2)
    assert_matches(case, found, case.reference())
    # It rounds otherwise than the direct sum, which shows that it ran.
    assert dtype == bfloat16 or (found[0] != case.run(isa=isa, **{"kernel.op.Conv": "basic"})[0]).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_only_its_own_outputs(rng, value):
    x = normal(rng, 1, 24, 12, 20)
    x[0, 3, 5, 9] = value
    found = convolution(rng, x, (3, 3), np.float16, pads=[1] * 4).run()[0]
    assert np.count_nonzero(~np.isfinite(found)) == 26 * 9
