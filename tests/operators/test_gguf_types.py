"""The block types of GGUF against the gguf package's decoding, on every instruction set."""

import gguf
import numpy as np
import pytest
from cases import pick, seeds
from gguf_variants import FILES
from gguf_weights import gguf_case, random_blocks, with_scales
from hypothesis import given
from nodes import OneNode, assert_close, kernels_of, normal, run_on, stock_session
from numpy.testing import assert_array_equal
from test_definitions import assert_matches

from catlass_ep import InputError
from catlass_ep import custom_ops as ops
from catlass_ep.custom_ops._formats.gguf import GGUF_TYPES
from catlass_ep.custom_ops._formats.weight import Weight, round_activations


def decoded(kind, weight):
    rows = weight.view(np.uint8).reshape(len(weight), -1)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[kind])


def depth_for(kind):
    """More than a slab, and no multiple of one."""
    return 768 if GGUF_TYPES[kind].size == 256 else 608


def assert_rows_are_exact(kind, weight, **options):
    expected = decoded(kind, weight)
    case = OneNode(ops.quant_embedding, ids=np.arange(len(weight)), weight=weight, k=expected.shape[1])
    assert_array_equal(case.run(**options)[0], expected)
    return case, expected


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_the_references_and_bodies_decode_exactly(kind, rng):
    weight = random_blocks(rng, kind, 5, 512)
    case, expected = assert_rows_are_exact(kind, weight, **{"kernel.op.QuantEmbedding": "reference"})
    assert_array_equal(case.reference()[0], expected)
    assert_array_equal(run_on(stock_session(case.model), case.feeds)[0], expected)
    x = normal(rng, 3, 512)
    case = OneNode(ops.quant_linear, x=x, weight=weight, k=512, compute="int8_fp4")
    assert_close(run_on(stock_session(case.model), case.feeds)[0], x @ expected.T, 1e-5)
    rounded = round_activations(x, 32) @ expected.T
    assert_close(case.reference()[0], rounded, 1e-6)
    assert_close(case.run(**{"kernel.op.QuantLinear": "reference"})[0], rounded, 1e-6)


def test_the_blocks_of_llama_cpps_quantizer_keep_their_values(isa):
    tensors = {
        tensor.tensor_type.name: tensor for tensor in gguf.GGUFReader(FILES / "quantized.gguf").tensors
    }
    tensors["MXFP4"] = next(
        tensor
        for tensor in gguf.GGUFReader(FILES / "gpt_oss.gguf").tensors
        if "down_exps.weight" in tensor.name
    )
    for kind, known in GGUF_TYPES.items():
        rows = tensors[kind].data.reshape(-1, tensors[kind].data.shape[-1])
        assert_rows_are_exact(kind, known.tensor_of(np.array(rows[:20])), isa=isa)


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_products_are_right_and_do_not_depend_on_the_other_rows(kind, isa, rng):
    k = depth_for(kind)
    weight = random_blocks(rng, kind, 53, k)
    matrix = assert_rows_are_exact(kind, weight, isa=isa)[1]
    x = normal(rng, 19, k)
    for compute, met in (("int8_fp4", round_activations(x, 32)), ("fp32", x.astype(np.float64))):

        def product(rows, compute=compute, **options):
            case = OneNode(ops.quant_linear, x=x[:rows], weight=weight, k=k, compute=compute)
            return case.run(isa=isa, **options)[0]

        y = product(19)
        assert_close(y, met @ matrix.T, 1e-5)
        for rows in (1, 2, 3, 4, 7, 11):
            assert_array_equal(product(rows), y[:rows])
        assert_close(product(5, threads=2, **{"kernel.op.QuantLinear": "splitk"}), y[:5], 1e-5)


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_the_largest_codes_and_activations_do_not_overflow(kind, isa):
    known = GGUF_TYPES[kind]
    blocks = np.tile(np.uint8([255, 0, 128, 127])[:, None, None], (1, 256 // known.size, known.bytes))
    weight = with_scales(kind, blocks, np.full(blocks.shape[:2], 0.5))
    x = np.float32([[1], [-1]] * 2).repeat(256, axis=1)
    for rows in (2, 4):
        case = OneNode(ops.quant_linear, x=x[:rows], weight=weight, k=256, compute="int8_fp4")
        assert_close(case.run(isa=isa)[0], x[:rows].astype(np.float64) @ decoded(kind, weight).T, 1e-6)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("compute", ["int8", "fp32"])
def test_a_node_may_mix_types(rows, compute, isa, rng):
    weights = [random_blocks(rng, kind, 24, 256) for kind in ("Q4_K", "Q6_K", "Q8_0")]
    inputs = {"x": normal(rng, rows, 256), "k": 256, "compute": compute, "weight": weights[0]}
    experts = {"experts": rng.integers(0, 3, (rows, 2)), "num_experts": 3}
    for case in (
        OneNode(ops.quant_linear, weight_2=weights[1], weight_3=weights[2], **inputs),
        OneNode(ops.quant_linear, weight_2=normal(rng, 24, 256), **inputs),
        OneNode(ops.quant_linear, weight_2=weights[1], gated=1, activation="silu", **inputs),
        OneNode(ops.expert_linear, weight_2=weights[1], activation="silu", **experts, **inputs),
    ):
        assert_close(case.run(isa=isa)[0], case.reference()[0], 1e-5)


@given(seed=seeds)
def test_every_kernel_matches_the_reference(isa, seed):
    rng = np.random.default_rng(seed)
    case = gguf_case(rng)
    rule = {f"kernel.op.{case.op.name}": pick(rng, *kernels_of(case.op.name))}
    assert_matches(case, case.run(isa=isa, threads=pick(rng, 1, 3), **rule), case.reference())


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_an_infinite_activation_spoils_only_its_row(kind, isa, rng):
    x = normal(rng, 5, 256)
    x[1, 40] = np.inf
    (y,) = OneNode(ops.quant_linear, x=x, weight=random_blocks(rng, kind, 16, 256), k=256).run(isa=isa)
    assert np.isnan(y[1]).all() and np.isfinite(np.delete(y, 1, axis=0)).all()


def test_a_wrong_weight_is_refused(rng):
    weight = random_blocks(rng, "Q4_K", 4, 256)

    def run(**inputs):
        OneNode(ops.quant_linear, **{"x": normal(rng, 1, 256), "weight": weight, "k": 256} | inputs).run()

    with pytest.raises(InputError, match="2 blocks of Q4_K in a row, each for 256 elements, but K is 256"):
        run(weight=weight.reshape(2, 2, -1))
    with pytest.raises(InputError, match="int8_token needs 8-bit weights"):
        run(compute="int8_token")
    with pytest.raises(InputError, match="Q4_K takes no zero points"):
        run(block_size=256)
    with pytest.raises(InputError, match="Q4_K weight has a scale that is not finite"):
        run(weight=with_scales("Q4_K", weight, np.full((4, 1), np.inf)))
    with pytest.raises(ValueError, match="no GGUF type has blocks of 143 uint8"):
        Weight(weight[..., 1:]).decode(256, 32)
