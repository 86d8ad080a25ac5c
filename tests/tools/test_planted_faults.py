"""compare fails each kind of fault and names its node, and it passes kernels that are right."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import built_by_genai, tiny_llama
from nodes import OneNode, normal, random_weight
from planting import FACTORS, PLACES, matmul_nbits, planted

import catlass_ep
from catlass_ep import compare
from catlass_ep import custom_ops as ops


def assert_blamed(model, node, kernel):
    result = compare(model, options={f"kernel.node.{node}": kernel})
    assert not result.passed and [found.name for found in result.nodes if not found.passed] == [node]
    assert result.summary.startswith("FAILED") and f"'{node}'" in result.summary


@pytest.mark.parametrize(
    ("place", "factor"),
    [
        # The quick tests have the faintest fault in every place, and every fault in one.
        pytest.param(place, factor, marks=[] if "2%" in factor or "late" in place else [pytest.mark.slow])
        for place, factor in itertools.product(PLACES, FACTORS)
    ],
)
def test_in_a_matmul(tiny_export, place, factor):
    kernel = planted("QuantLinear", ops.quant_linear, PLACES[place], FACTORS[factor])
    # The paged graph lays its sequences end to end.
    graph = tiny_export / "model.onnx" if place == "one batch row" else tiny_export
    assert_blamed(graph, "model.layers.0.self_attn.qkv_proj", kernel)


@pytest.mark.parametrize("place", PLACES)
def test_in_attention(tiny_export, place):
    kernel = planted("CachedAttention", ops.cached_attention, PLACES[place], 1.02)
    assert_blamed(tiny_export / "model.onnx", "model.layers.1.self_attn", kernel)


def test_only_over_a_filled_cache(tiny_export):
    def kernel(qkv, keys, values, mask, *more, **attributes):
        forgetful = {**attributes, "window": 400} if qkv.shape[1] == 1 else attributes
        return ops.cached_attention(qkv, keys, values, mask, *more, **forgetful)

    catlass_ep.register_kernel("CachedAttention", "forgetful", kernel)
    assert_blamed(tiny_export / "model.onnx", "model.layers.0.self_attn", "forgetful")


@pytest.mark.parametrize("place", ["a late row", "one head", "only in decode"])
def test_in_a_paged_export(paged_export, place):
    kernel = planted("PagedAttention", ops.paged_attention, PLACES[place], 1.02)
    assert_blamed(paged_export, "model.layers.0.self_attn", kernel)


def test_in_one_column_of_a_whole_vocabulary(rng):
    case = OneNode(ops.quant_linear, x=normal(rng, 1, 4, 32), k=32, **random_weight(rng, 200_000, 32, 4))
    assert_blamed(
        case.model, "node", planted("QuantLinear", ops.quant_linear, PLACES["the last column"], 1.02)
    )


@pytest.fixture(scope="module")
def foreign(tiny_checkpoint, tmp_path_factory):
    """Each tool's folder, and the name of a MatMulNBits in it."""
    optimum = tmp_path_factory.mktemp("optimum")
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "optimum", optimum, dirs_exist_ok=True)
    shutil.copy(tiny_checkpoint / "tokenizer.json", optimum)
    model = tiny_llama(hidden_size=96, intermediate_size=128)
    genai = built_by_genai(model, tiny_checkpoint, tmp_path_factory.mktemp("genai"), "int4")
    return {
        "optimum": (optimum, "/model/layers.0/mlp/up_proj/MatMul_Q4"),
        "genai": (genai, "/model/layers.0/mlp/up_proj/MatMul_Q4"),
    }


@pytest.mark.parametrize("place", ["a late row", "one batch row", "only in decode"])
@pytest.mark.parametrize("tool", ["optimum", "genai"])
@pytest.mark.slow
def test_in_other_tools_graphs(foreign, tool, place):
    assert_blamed(*foreign[tool], planted("MatMulNBits", matmul_nbits, PLACES[place], 1.02))


@pytest.mark.parametrize("tool", ["optimum", "genai"])
def test_right_kernels_pass_on_other_tools_graphs(foreign, tool):
    catlass_ep.register_kernel("MatMulNBits", "in_numpy", matmul_nbits)
    for options in ({}, {"compute": "fp32"}, {"kernel.op.MatMulNBits": "in_numpy"}):
        result = compare(foreign[tool][0] / "model.onnx", options=options)
        assert result.passed and (result.inputs, result.kernel_error.tokens) == ("the sample text", 512)


def test_right_kernels_pass_on_our_exports(tiny_export, paged_export, isa):
    assert (
        compare(tiny_export, options={"isa": isa}).passed
        and compare(paged_export, options={"isa": isa}).passed
    )


def test_a_right_kernel_passes_however_much_int8_loses(rng):
    x, weight = normal(rng, 4, 64), random_weight(rng, 16, 64, 4)
    # The outlier takes all of its group's range, and meets only zeros.
    x[:, 0], weight["weight"][:, 0, 0] = 1e4, 0x88
    case = OneNode(ops.quant_linear, x=x, k=64, **weight)
    (node,) = compare(case.model, case.feeds).nodes
    assert node.passed and node.own_error > 0.5 and "compute=fp32" in node.verdict


def test_a_fault_on_one_word_of_a_long_text_is_found_and_named(tiny_export):
    def kernel(ids, *inputs, **attributes):
        return ops.quant_embedding(ids, *inputs, **attributes) * np.where(ids == rare, -1, 1)[..., None]

    (rare,) = catlass_ep.LLM(tiny_export)._engine.tokenizer.encode("#", False, None)
    catlass_ep.register_kernel("QuantEmbedding", "wrong_word", kernel)
    result = compare(
        tiny_export, options={"kernel.op.QuantEmbedding": "wrong_word"}, text="ab " * 400 + "#c" * 9
    )
    assert result.first_bad.name == "model.embed_tokens"


def test_a_fault_that_only_the_whole_model_shows_fails(tiny_export):
    calls = itertools.count()
    kernel = planted("QuantLinear", ops.quant_linear, lambda y: y[:0] if next(calls) else y, -1)
    result = compare(tiny_export, options={"kernel.node.lm_head": kernel})
    assert not result.passed and result.first_bad is None and "the whole model" in result.summary


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_fails_even_on_both_sides(rng, value):
    case = OneNode(ops.gated_activation, gate=normal(rng, 4, 40), up=normal(rng, 4, 40))
    case.feeds["up"][1, 2] = value
    assert "NaN or an infinity on both sides; its inputs" in compare(case.model, case.feeds).summary


def test_generated_inputs_come_in_batches_and_odd_lengths_too(rng):
    case = OneNode(ops.gated_activation, gate=normal(rng, 1, 1, 40), up=normal(rng, 1, 1, 40))
    for value in [*case.model.graph.input, *case.model.graph.output]:
        value.type.tensor_type.shape.dim[0].dim_param, value.type.tensor_type.shape.dim[1].dim_param = "bs"
    for place in ("one batch row", "an odd length", "only in decode"):
        assert_blamed(
            case.model, "node", planted("GatedActivation", ops.gated_activation, PLACES[place], 1.02)
        )


def test_a_source_gives_two_verdicts(cli, tiny_checkpoint, tmp_path):
    for quant, words in [("w8a8", "NEXT TO NOTHING"), ("mxfp4", "LOSS")]:
        folder = catlass_ep.export.export_llm(tiny_checkpoint, tmp_path / quant, quant, method="rtn")
        status, out, _ = cli("compare", folder, "--source", tiny_checkpoint, "--html", tmp_path / "page.html")
        question, kernels, other_question, cost = out.splitlines()[-4:]
        assert (status, question, other_question) == (
            0,
            "Are the kernels right?",
            "What did quantization cost?",
        )
        assert "PASSED" in kernels and words in cost and cost.strip() in (tmp_path / "page.html").read_text()
    report = json.loads(cli("compare", folder, "--source", tiny_checkpoint, "--json")[1])
    assert report["quantization_summary"] == cost.strip()
