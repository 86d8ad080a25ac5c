"""One definition gives each op's schema, reference, body and page; the C++ side must agree with it."""

from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from cases import DECODER_CASES, pick, seeds
from hypothesis import given
from library_cases import LIBRARY_CASES, second_stage
from nodes import ORT_VERSION, OneNode, assert_close, kernels_of, normal, our_session, step_of

import catlass_ep
from catlass_ep import custom_ops as ops
from catlass_ep._base.arrays import as_array
from catlass_ep._provider.plugin import describe
from catlass_ep.custom_ops._attention import cached, paged
from catlass_ep.custom_ops._attention.kv_cache import stored
from catlass_ep.custom_ops._page import reference_page

CASES = DECODER_CASES | LIBRARY_CASES
EXACT = ("DynamicQuant", "MxQuant", "FormatCast")
NATIVE = {op["type"]: op for op in describe()["ops"] if op["domain"] == ops.DOMAIN}
every_op = pytest.mark.parametrize("name", ops.OPS)


def attention_over(case, caches):
    """The reference, with each new key and value as these caches hold it: one may round the other way."""
    held = caches.reshape(-1, caches.shape[-1])

    def as_held(x, dtype):
        rows = stored(x, dtype)
        for row in rows.reshape(-1, rows.shape[-1]):
            row[:] = held[np.abs(held.astype(np.float32) - row).sum(axis=1).argmin()]
        return rows

    definition = paged if case.op is ops.paged_attention else cached
    with mock.patch.object(definition, "stored", lambda x, dtype: as_held(x.copy(), dtype)):
        return case.reference()[0]


def assert_matches(case, found, expected, rounding=0):
    """Codes and exact sums are equal. Floats are within fp32 sums of a few hundred terms, or one rounding.

    `rounding` is what a kernel's narrower operands may cost the first output.
    """
    if case.op.name == "AttentionPost":
        # A last-bit difference in the first stage may flip a code, so the second is judged on the same one.
        expected[0] = second_stage(case.arguments, found[1])
    if "past_key" in case.arguments and found[1].dtype != np.float32:
        expected[0] = attention_over(case, np.stack(found[1:]))
    for array, wanted, declared in zip(found, expected, case.node.outputs, strict=True):
        assert array.dtype == declared.dtype.numpy()
        if case.op.name in EXACT or array.dtype in (np.int32, np.int64):
            np.testing.assert_array_equal(array.astype(np.float64), wanted.astype(np.float64), strict=True)
        elif array.dtype == np.int8:
            assert array.shape == wanted.shape and np.abs(array - wanted).max(initial=0) <= 1
            assert np.count_nonzero(array != wanted) <= 1 + array.size // 1000
        else:
            assert_close(array, wanted, max(step_of(array.dtype), rounding * (array is found[0])))


@pytest.mark.parametrize("large", [np.s_[0], np.s_[:, 0], np.s_[:0]], ids=["row", "column", "none"])
def test_the_check_sees_a_fault_beside_large_values_and_among_small_ones(rng, large):
    expected = normal(rng, 16, 16) * 1e-3
    expected[large] *= 1e6
    found = expected.copy()
    assert_close(found, expected, 1e-5)
    found[5, 5] += 1e-6
    with pytest.raises(AssertionError):
        assert_close(found, expected, 1e-5)


def test_the_check_sees_a_fault_beside_a_flipped_code(rng):
    past = np.zeros((1, 1, 0, 33), np.int8)
    arrays = {"qkv": normal(rng, 1, 40, 96), "attention_mask": np.ones((1, 40), np.int64)}
    case = OneNode(ops.cached_attention, past_key=past, past_value=past, num_heads=1, **arrays)
    found, expected = case.run(), case.reference()
    expected[1] = found[1].copy()
    expected[1][0, 0, 7, 0] ^= 1
    assert_matches(case, found, expected)
    found[0] *= 1.001
    with pytest.raises(AssertionError):
        assert_matches(case, found, expected)


def test_both_sides_define_the_same_ops():
    assert set(NATIVE) == set(ops.OPS) == set(CASES)


@every_op
def test_native_schema_equals_the_definition(name):
    op, native = ops.OPS[name], NATIVE[name]
    for side in ("inputs", "outputs"):
        ports = [{"name": p.name, "types": list(p.types), "optional": p.optional} for p in getattr(op, side)]
        assert native[side] == ports
    assert native["attributes"] == [
        {
            "name": a.name,
            "type": a.type.__name__,
            "default": [] if a.default == () else pytest.approx(a.default),
        }
        for a in op.attributes
    ]


@every_op
@given(seed=seeds)
def test_kernel_matches_reference(name, isa, seed):
    rng = np.random.default_rng(seed)
    case = CASES[name](rng)
    found = case.run(
        isa=isa, threads=pick(rng, 1, 2, 3), **{f"kernel.op.{name}": pick(rng, *kernels_of(name))}
    )
    assert_matches(case, found, case.reference())


@every_op
@given(seed=seeds)
def test_body_matches_reference_on_stock_onnxruntime(name, seed):
    case = CASES[name](np.random.default_rng(seed))
    expected = case.reference(**({"compute": "fp32"} if name in ("QuantLinear", "ExpertLinear") else {}))
    assert_matches(case, case.run_body(), expected)


@every_op
@pytest.mark.parametrize("seed", range(6))
def test_arrays_and_tensors_give_the_sessions_bits(name, seed):
    case = CASES[name](np.random.default_rng(seed))
    function, arguments = case.op.function_name, case.arguments
    # Some variants' bits depend on the threads' timing.
    if "variant" in case.op.signature.parameters:
        rule = {"FinalizeRouting": "deterministic"}.get(
            name, "auto" if name in ("Attention", "Mla", "ComplexMatmul") else "basic"
        )
        case = OneNode(case.op, constant=False, **(arguments := arguments | {"variant": rule}))
    tensor_of = pytest.importorskip("catlass_ep.torch._ops").tensor_of
    tensors = {
        key: tensor_of(value) if isinstance(value, np.ndarray) else value for key, value in arguments.items()
    }
    for outputs in (
        getattr(catlass_ep.kernels, function)(**arguments),
        getattr(catlass_ep.torch, function)(**tensors),
    ):
        for found, expected in zip(
            outputs if isinstance(outputs, tuple) else [outputs], case.run(), strict=True
        ):
            found = as_array(found)
            assert (found.dtype, found.shape, found.tobytes()) == (
                expected.dtype,
                expected.shape,
                expected.tobytes(),
            )


@every_op
@pytest.mark.parametrize("seed", range(8))
def test_shape_rules_agree(name, seed):
    case = CASES[name](np.random.default_rng(seed))
    onnx.checker.check_model(case.model)
    expected = [list(array.shape) for array in case.reference()]
    assert [list(value.shape) for value in case.node.outputs] == expected

    for output in case.model.graph.output:
        output.type.tensor_type.ClearField("shape")
    inferred = [output.shape for output in our_session(case.model).get_outputs()]
    if ORT_VERSION < (1, 30):
        # It does not tell which outputs a node has, and aborts on a shape for one that is missing.
        expected = [
            [] if port.optional else shape
            for port, shape in zip(case.op.outputs_with(case.arguments), expected, strict=True)
        ]
    assert inferred[0] == expected[0]
    if name != "CachedAttention":
        assert inferred == expected
    else:
        assert [shape[:2] + shape[3:] for shape in inferred[1:]] == [
            shape[:2] + shape[3:] for shape in expected[1:]
        ]


def test_references_agree_with_torch():
    torch = pytest.importorskip("torch")
    rng, functional = np.random.default_rng(0), torch.nn.functional
    q, k, v, weight = (
        normal(rng, 2, 4, 5, 8),
        normal(rng, 2, 2, 9, 8),
        normal(rng, 2, 2, 9, 8),
        normal(rng, 8),
    )
    tq, tk, tv = (torch.from_numpy(array) for array in (q, k, v))
    attended = functional.scaled_dot_product_attention(tq, tk, tv, is_causal=True, enable_gqa=True)
    pairs = [
        (ops.dot_product_attention(q, k, v, causal=1), attended),
        (ops.rms_norm(q, weight)[0], functional.rms_norm(tq, [8], torch.from_numpy(weight), 1e-6)),
        (ops.gated_activation(k, v), functional.silu(tk) * tv),
        (ops.gated_activation(k, v, activation="gelu"), functional.gelu(tk, approximate="tanh") * tv),
        (ops.quant_linear(q, k[0, 0], k=8), functional.linear(tq, tk[0, 0])),
    ]
    for found, expected in pairs:
        assert_close(found, expected.numpy(), 1e-6)


def test_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    assert page.read_text() == reference_page(), "run `make docs`"
