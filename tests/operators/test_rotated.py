"""Rotated weights, whose sums are exact integers on every path."""

import numpy as np
import pytest
from nodes import OneNode, assert_close, normal, our_session, run_on, run_ours, stock_session

from catlass_ep import InputError, kernels
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops._formats.rotated import Rotated, rotate

BITS = (2, 3, 4, 5, 6, 8)


def any_bytes(rng, n, k, bits, suffix=""):
    """Every pattern of bytes is a valid weight."""
    codes = rng.integers(0, 256, (n, -(-k // 64), 8 * bits + 1), np.uint8)
    return {f"weight{suffix}": codes, f"scales{suffix}": normal(rng, n, 1) / 100}


@pytest.mark.parametrize("bits", BITS)
def test_every_path_gives_the_same_bits(bits, isa, rng):
    """Several slabs, a ragged last group, and every height of tile."""
    case = OneNode(ops.quant_linear, x=normal(rng, 41, 2300), k=2300, **any_bytes(rng, 150, 2300, bits))
    (found,) = case.run(isa=isa)
    assert_close(found, case.reference()[0], 1e-5)
    assert np.array_equal(found, case.run(isa="portable", threads=3)[0])
    for kernel in ("gemv", "basic"):
        for rows in (*range(1, 15), 25):
            part = OneNode(ops.quant_linear, **case.arguments | {"x": case.arguments["x"][:rows]})
            assert np.array_equal(part.run(isa=isa, **{"kernel.op.QuantLinear": kernel})[0], found[:rows])


@pytest.mark.parametrize("rows", [7, 13, 49, 300])
@pytest.mark.parametrize("bits_of_up", [5, 8])
def test_gate_and_up_give_the_same_bits_in_bands_of_any_height(rows, bits_of_up, isa, rng):
    """The columns end in a panel that has no neighbour."""
    parts = any_bytes(rng, 296, 700, 4) | any_bytes(rng, 296, 700, bits_of_up, "_2")
    case = OneNode(ops.quant_linear, x=normal(rng, rows, 700), k=700, gated=1, **parts)
    (found,) = case.run(isa=isa, threads=1)
    assert_close(found, case.reference()[0], 1e-5)
    assert np.array_equal(found, case.run(isa="portable", threads=3)[0])


@pytest.mark.parametrize("kernel", ["splitk", "reference"])
@pytest.mark.parametrize("compute", ["int8", "fp32"])
@pytest.mark.parametrize("rows", [2, 30])
def test_other_kernels_and_mixed_parts(kernel, compute, rows, isa, rng):
    parts = any_bytes(rng, 20, 700, 5) | any_bytes(rng, 70, 700, 8, "_2") | {"weight_3": normal(rng, 9, 700)}
    case = OneNode(ops.quant_linear, x=normal(rng, rows, 700), k=700, compute=compute, **parts)
    (found,) = case.run(isa=isa, threads=3, **{"kernel.op.QuantLinear": kernel})
    assert_close(found, case.reference()[0], 1e-5)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("rows", [2, 20])
def test_no_sum_overflows(bits, rows, isa):
    """The largest codes and sub-scales meet activations that all become 127, or all -127."""
    grid, k = Rotated(bits), 4096
    levels = np.broadcast_to(grid.levels()[[0, -1, 0, -1], None, None], (4, k // 32, 32))
    subs = np.array([grid.sub_scales().max()] * 2 + [grid.sub_scales().min()] * 2)
    weight = grid.store(levels, np.repeat(subs[:, None], k // 32, axis=1))
    signs = np.resize(np.float32([1, -1]), (rows, 1))
    case = OneNode(
        ops.quant_linear,
        x=rotate(signs * np.full(k, 127, np.float32)),
        k=k,
        weight=weight,
        scales=np.ones((4, 1), np.float32),
    )
    assert np.array_equal(case.run(isa=isa)[0], signs * 127 * k * levels[:, 0, 0] * subs)


def test_a_row_that_is_not_finite_spoils_only_itself(isa, rng):
    x = normal(rng, 5, 200)
    x[0, 199], x[1, 70], x[2], x[3] = np.nan, np.inf, 0, x[3] * 1e30
    case = OneNode(ops.quant_linear, x=x, k=200, **any_bytes(rng, 20, 200, 4))
    session = our_session(case.model, {"isa": isa})
    (found,) = run_ours(session, case.feeds)
    assert (
        np.isnan(found[:2]).all()
        and not found[2].any()
        and node_records(session)[0].compute == "int8_rotated"
    )
    with np.errstate(invalid="ignore"):
        assert_close(found[3:] / [[1e30], [1]], case.reference()[0][3:] / [[1e30], [1]], 1e-5)


@pytest.mark.parametrize("tokens", [1, 50])
def test_experts(tokens, isa, rng):
    experts = np.argsort(rng.random((tokens, 4)))[:, :2]
    weights = any_bytes(rng, 4 * 24, 100, 4) | any_bytes(rng, 4 * 24, 100, 6, "_2")
    case = OneNode(
        ops.expert_linear, x=normal(rng, tokens, 100), experts=experts, num_experts=4, k=100, **weights
    )
    assert_close(case.run(isa=isa)[0], case.reference()[0], 1e-5)
    assert_close(run_on(stock_session(case.model), case.feeds)[0], case.reference(compute="fp32")[0], 1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weight": np.zeros((4, 2, 57), np.uint8)}, "7 bits"),
        ({"weight": np.zeros((4, 3, 33), np.uint8)}, r"needs \[N, 2, 8 \* bits \+ 1\]"),
        ({"scales": np.ones((4, 2), np.float32)}, r"scales of shape \[4, 1\]"),
        ({"zero_points": np.ones((4, 1), np.uint8)}, "no zero points"),
    ],
)
def test_a_wrong_weight_is_named(change, words, rng):
    with pytest.raises(InputError, match=words):
        kernels.quant_linear(normal(rng, 1, 100), k=100, **any_bytes(rng, 4, 100, 4) | change)
