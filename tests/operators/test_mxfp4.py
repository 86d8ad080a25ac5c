"""MXFP4 weights on the integer tiles."""

import numpy as np
import pytest
from nodes import OneNode, assert_close, normal, random_weight
from numpy.testing import assert_array_equal

from catlass_ep import custom_ops as ops
from catlass_ep import explain, kernels
from catlass_ep.custom_ops._formats.weight import Weight


def products(x, weight, isa, compute="int8_fp4", **settings):
    return kernels.quant_linear(x, k=x.shape[1], **weight, compute=compute, options={"isa": isa}, **settings)


@pytest.mark.parametrize("rows", [1, 5, 100])
def test_every_code_is_exact_against_the_largest_activations(isa, rng, rows):
    """Sixteen columns hold one code throughout, which is where a narrow sum would overflow first."""
    weight = random_weight(rng, 40, 96, "mxfp4")
    weight["weight"][:16] = 17 * np.arange(16)[:, None, None]
    x = rng.choice(np.float32([-127, 127]), (rows, 96))
    x[0] = 127
    assert_array_equal(products(x, weight, isa), x @ Weight(*weight.values()).decode(96, 32).T)


@pytest.mark.parametrize("compute", ["int8_fp4", "fp32"])
@pytest.mark.parametrize("highest", [253, 254, 255])
def test_every_scale_keeps_its_value(isa, compute, highest):
    """Up to 253 a packed scale takes one byte. The last two need a wider header."""
    scales = np.arange(highest + 1, dtype=np.uint8)[:, None]
    halves = np.full((len(scales), 1, 16), 0x11, np.uint8)
    x = np.zeros((1, 32), np.float32)
    x[0, :2] = 127, -126
    expected = Weight(halves, scales).decode(32, 32, np.float32)[:, 0]
    # With fp32 activations, a product of 127 would overflow before the next one cancels it.
    given = x if compute == "int8_fp4" else np.eye(1, 32, dtype=np.float32)
    assert_array_equal(products(given, {"weight": halves, "scales": scales}, isa, compute)[0], expected)


@pytest.mark.parametrize("block_size", [16, 32, 64])
def test_a_row_has_the_same_bits_among_any_others(isa, rng, block_size):
    x = normal(rng, 100, 200)
    weight = random_weight(rng, 70, 200, "mxfp4", block_size)
    whole = products(x, weight, isa, block_size=block_size)
    assert_close(whole, ops.quant_linear(x, k=200, **weight, block_size=block_size, compute="int8_fp4"), 1e-5)
    for count in (1, 2, 3, 4, 7, 13):
        assert_array_equal(products(x[:count], weight, isa, block_size=block_size), whole[:count])


@pytest.mark.parametrize(
    ("attribute", "option", "expected"),
    [
        ("int8", "auto", "fp32"),
        ("fp32", "auto", "fp32"),
        ("int8_fp4", "auto", "int8_fp4"),
        ("int8_fp4", "fp32", "fp32"),
        ("fp32", "int8", "int8_fp4"),
    ],
)
def test_activations_are_rounded_only_on_request(rng, attribute, option, expected):
    arguments = {"x": normal(rng, 3, 64), "k": 64, **random_weight(rng, 32, 64, "mxfp4")}
    case = OneNode(ops.quant_linear, **arguments, compute=attribute)
    assert_close(case.run(compute=option)[0], ops.quant_linear(**arguments, compute=expected), 1e-5)
    (node,) = explain(case.model, {"compute": option})
    assert node.compute == expected
    assert node.packed_bytes == arguments["weight"].nbytes + arguments["scales"].nbytes
