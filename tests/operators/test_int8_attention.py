"""Attention with integer products, on an int8 cache."""

import numpy as np
import pytest
from cases import int8_attention
from hypothesis import given, settings
from hypothesis import strategies as st
from nodes import OneNode, normal, our_session
from numpy.testing import assert_array_equal

from catlass_ep import InputError
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops._attention.kv_cache import stored


def assert_rounds_as_defined(found, rounding, exact):
    """`rounding` rounds as the kernel does, in float64. One code of a weight may still go the other way."""
    one_code = np.abs(exact).max(initial=0) / 127
    assert np.abs(found - rounding).max(initial=0) <= 2 * one_code
    # In fp32 a weight is within 4e-6, so each of up to 450 keys flips its code about once in 2,000 times.
    assert np.count_nonzero(np.abs(found - rounding) > 1e-5) <= 0.25 * found.size + 64
    assert np.linalg.norm(found - exact) <= 0.02 * np.linalg.norm(exact)


@settings(max_examples=settings().max_examples // 2)  # the reference takes most of a second for each
@given(seed=st.integers(0, 2**32))
def test_kernels_round_as_defined_and_stay_near_the_truth(isa, seed):
    case = int8_attention(np.random.default_rng(seed))
    rule = f"kernel.op.{case.op.name}"
    found, *caches = case.run(isa=isa, **{rule: "flash"})
    rounding, *expected_caches = case.run(**{rule: "reference"})
    assert_rounds_as_defined(found, rounding, case.reference()[0])
    assert_array_equal(case.run(isa=isa, threads=3, **{rule: "splitkv"})[0], found)
    assert_array_equal(caches, expected_caches)


def prefill(qkv, key, value, slots=400, **attributes):
    inputs = {"past_key": key, "past_value": value, "attention_mask": np.ones((1, slots), np.int64)}
    return OneNode(ops.cached_attention, qkv=qkv, num_heads=6, compute="int8", **inputs, **attributes)


@pytest.mark.parametrize(("size", "softcap"), [(20, 0.0), (96, 2.0), (128, 0.0), (256, 0.0)])
def test_any_number_of_scales_rounds_as_defined(isa, rng, size, softcap):
    qkv = normal(rng, 1, 6, 10 * size)
    # Each group of 32 elements has a scale of another size.
    key, value = stored(normal(rng, 2, 1, 2, 140, size) / (1 + np.arange(size) // 32), np.int8)
    case = prefill(qkv, key, value, 146, softcap=softcap)
    rounding = case.run(**{"kernel.op.CachedAttention": "reference"})[0]
    assert_rounds_as_defined(case.run(isa=isa)[0], rounding, case.reference()[0])


@pytest.mark.parametrize(("size", "window"), [(64, 0), (128, 150), (40, 0)])
def test_a_row_ignores_the_others_and_the_threads(isa, rng, size, window):
    qkv, empty = normal(rng, 1, 400, 10 * size), np.zeros((1, 2, 0, size + -(-size // 32)), np.int8)
    whole, key, value = prefill(qkv, empty, empty, window=window).run(isa=isa, threads=1)
    for count in [1, 2, 3, 5, 16, 17, 200]:
        found = prefill(qkv[:, -count:], key, value, window=window).run(isa=isa, threads=1 + count % 3)[0]
        assert_array_equal(found, whole[:, -count:])


@pytest.mark.parametrize("head", [6, 8], ids=["key", "value"])
def test_a_nan_reaches_only_the_rows_that_see_it(isa, rng, head):
    qkv, empty = normal(rng, 1, 40, 640), np.zeros((1, 2, 0, 66), np.int8)
    clean = prefill(qkv, empty, empty, 40).run(isa=isa)[0]
    qkv[0, 21, 64 * head + 40] = np.nan
    found = prefill(qkv, empty, empty, 40).run(isa=isa)[0]
    assert np.isnan(found[0, 21:, :192]).all()
    found[0, 21:, :192] = clean[0, 21:, :192]
    assert_array_equal(found, clean)


def test_extreme_codes_do_not_saturate(isa):
    empty = np.zeros((1, 2, 0, 66), np.int8)
    for sign in (1, -1):
        # 127 is a number that the cache holds exactly, with the top code.
        found = prefill(np.full((1, 128, 640), sign * 127, np.float32), empty, empty, 128).run(isa=isa)[0]
        np.testing.assert_allclose(found, sign * 127, rtol=1e-5)


def test_the_option_compute_turns_it_off_and_a_float_cache_is_refused(rng):
    qkv, empty = normal(rng, 1, 9, 640), np.zeros((1, 2, 0, 66), np.int8)
    case = prefill(qkv, empty, empty, 9)
    assert node_records(our_session(case.model))[0].compute == "int8_attention"
    np.testing.assert_allclose(case.run(compute="fp32")[0], case.reference()[0], atol=1e-5)
    halves = np.zeros((1, 2, 0, 64), np.float16)
    with pytest.raises(
        InputError, match="'node': compute is int8, which needs an int8 cache, but that is float16"
    ):
        prefill(qkv, halves, halves, 9).run()
