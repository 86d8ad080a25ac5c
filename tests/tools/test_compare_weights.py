"""compare and explain under the option `weights`."""

import json
import shutil

import numpy as np
import onnx
import pytest
from float_models import WIDTH, distance, residual_blocks
from models import tiny_llama
from nodes import StockNode, normal, run_on, stock_session
from planting import PLACES, planted

from catlass_ep import compare, create_session, explain
from catlass_ep._tools.compare.distance import overall_error
from catlass_ep._tools.compare.results import UNBOUNDED
from catlass_ep._tools.compare.runner import PieceRunner
from catlass_ep.export import export_llm

PRECISIONS = ["bf16", "int8", "int4"]


def spoil(monkeypatch, node, sides, place, factor):
    """Plants a fault in a built-in kernel. A user's kernel cannot stand in, since it gets float weights."""
    run = PieceRunner.__call__

    def spoiled(runner, values):
        results = run(runner, values)
        if runner.piece.name == node and runner.side.title in sides:
            place(next(iter(results.values())))[...] *= factor
        return results

    monkeypatch.setattr(PieceRunner, "__call__", spoiled)


def blamed(result):
    return [node.name for node in result.nodes if not node.passed]


@pytest.mark.parametrize(
    ("weights", "loss"), [("bf16", "NEXT TO NOTHING"), ("int8", "A LITTLE"), ("int4", "A ")]
)
def test_the_kernels_pass_and_the_cost_is_the_true_distance(weights, loss):
    model, feeds = residual_blocks([2, 2])
    result = compare(model, feeds, {"weights": weights})
    found = run_on(create_session(model, {"weights": weights}), feeds)[0]
    true_cost = distance(found, run_on(stock_session(model), feeds)[0])
    assert result.passed and not result.unjudged and result.rounded_nodes == {weights: 4}
    assert result.weights_errors == {"y": pytest.approx(true_cost, rel=1e-3)}
    assert result.quantization_summary.startswith(loss) and f"{true_cost:.2%}" in result.quantization_summary
    assert all(node.weights == weights and node.own_error < node.rounding_error for node in result.nodes)


def test_without_the_option_there_is_one_verdict():
    result = compare(*residual_blocks([1]))
    assert result.passed and result.quantization_summary is None and not result.weights_errors
    assert "rounding" not in result.to_html()


@pytest.mark.parametrize("place", ["the last column", "one head", "an odd length", "only in decode"])
@pytest.mark.parametrize("weights", PRECISIONS)
def test_a_fault_of_2_percent_is_caught_however_much_more_rounding_costs(weights, place, monkeypatch):
    spoil(monkeypatch, "block.1.up", ["this provider"], PLACES[place], 1.02)
    result = compare(residual_blocks([1, 1, 1])[0], options={"weights": weights})
    assert blamed(result) == ["block.1.up"] and "rounds weights and activations" in result.summary


@pytest.mark.parametrize("weights", PRECISIONS)
def test_a_fault_that_the_reference_shares_is_caught(weights, monkeypatch):
    spoil(monkeypatch, "block.0.up", ["this provider", "the float64 reference"], lambda y: y[..., :32], -1)
    result = compare(*residual_blocks([1, 1]), {"weights": weights})
    assert blamed(result) == ["block.0.up"] and "on the inputs' signs" in result.summary


def test_outliers_that_make_rounding_costly_are_no_fault(rng):
    x = normal(rng, 1, 9, WIDTH)
    w = normal(rng, WIDTH, 64)
    x[..., 0] = 1000
    w[0] = 0
    case = StockNode("MatMul", {"x": x, "w": w}, "w")
    result = compare(case.model, case.feeds, {"weights": "int8"})
    assert result.passed and "as it must" in result.nodes[0].verdict
    assert result.quantization_summary.startswith("A LARGE LOSS")


@pytest.mark.parametrize("factor", [1, 1.002])
def test_a_users_kernel_gets_float_weights_and_is_held_to_them(factor):
    kernel = planted("MatMul", np.matmul, PLACES["the last column"], factor)
    result = compare(*residual_blocks([1, 1]), {"weights": "int8", "kernel.node.block.1.down": kernel})
    assert blamed(result) == ([] if factor == 1 else ["block.1.down"])


def test_against_another_precision(monkeypatch):
    model, feeds = residual_blocks([1])
    assert compare(model, feeds, {"weights": "int8"}, against={"weights": "stored"}).weights_errors
    result = compare(model, feeds, {"weights": "int8"}, against={"weights": "int4"})
    assert result.passed and result.quantization_summary is None
    spoil(monkeypatch, "block.0.up", ["weights=int4"], PLACES["one head"], 1.02)
    assert not compare(model, feeds, against={"weights": "int4"}).passed


def test_text_json_and_page_have_both_verdicts(cli, tmp_path):
    onnx.save(residual_blocks([1, 1])[0], path := tmp_path / "model.onnx")
    options = ["-o", "weights=int8", "-o", "weights.node.block.1.*=int4"]
    status, out, err = cli("compare", path, *options, "--html", tmp_path / "page.html")
    found = json.loads(cli("compare", path, *options, "--json")[1])
    assert status == 0 and "random" in err and found["rounded_nodes"] == {"int8": 2, "int4": 2}
    for text in (out, (tmp_path / "page.html").read_text()):
        assert "Are the kernels right?" in text and "What did quantization cost?" in text
        assert f"is {found['weights_errors']['y']:.2%} away" in text and "2 to int8 and 2 to int4" in text


def test_a_decoders_cost_is_that_of_its_predictions(tiny_checkpoint, tmp_path):
    folder = export_llm(tiny_llama(hidden_size=96), tmp_path, "none", portable=True)
    shutil.copy(tiny_checkpoint / "tokenizer.json", folder)
    result = compare(folder, options={"weights": "bf16"}, tokens=16)
    assert result.passed and result.kernel_error.kl > 0 and "perplexity" in result.quantization_summary


def test_explain_shows_each_nodes_precision(cli, tmp_path):
    onnx.save(residual_blocks([1, 1])[0], path := tmp_path / "model.onnx")
    nodes = explain(path, {"weights": "int8", "weights.node.block.1.*": "bf16"})
    precisions = {node.name: node.weights for node in nodes if node.weights}
    assert precisions == {
        "block.0.up": "int8",
        "block.0.down": "int8",
        "block.1.up": "bf16",
        "block.1.down": "bf16",
    }
    out = cli("explain", path, "-o", "weights=int4", "-o", "weights.node.block.1.*=stored")[1]
    rows = {words[0]: words for words in map(str.split, out.splitlines()) if words}
    assert "int4" in rows["block.0.up"] and "stored" in rows["block.1.up"]


@pytest.mark.parametrize(
    ("found", "expected", "error"),
    [
        (np.float32([[3, 0], [0, 5]]), np.float32([[3, 0], [0, 4]]), 0.2),
        (np.float32([-np.inf, 2]), np.float32([-np.inf, 1]), 1),
        (np.float32([np.nan, 1]), np.float32([1, 1]), UNBOUNDED),
        (np.float32([1, 1]), np.float32([[1, 1]]), UNBOUNDED),
        (np.int64([5000, 7]), np.int64([5001, 7]), UNBOUNDED),
        (np.int64([5000, 7]), np.int64([5000, 7]), 0),
        (np.uint8([99]), np.uint8([100]), 0.01),
        ([{"a": 3.0, "b": 5.0}], [{"a": 3.0, "b": 4.0}], 0.2),
    ],
)
def test_the_error_of_an_output(found, expected, error):
    assert overall_error(found, expected) == pytest.approx(error)
