"""compare finds the guilty node, and clears the others."""

import copy
import json
import subprocess
import sys
from html.parser import HTMLParser
from pydoc_data.topics import topics

import numpy as np
import onnx
import pytest
import torch
import transformers
from models import assert_refused, mean_kl, step, torch_logits
from nodes import OneNode, StockNode, make_model, normal, random_weight, stock_session
from onnx.helper import make_node
from planting import layer_norm, planted

import catlass_ep
from catlass_ep import InputError, compare
from catlass_ep import custom_ops as ops
from catlass_ep._tools.compare.distance import exact_in_int8, relative_error
from catlass_ep._tools.compare.results import UNBOUNDED
from catlass_ep.custom_ops._formats.weight import round_activations

TEXT = "Naïve café, 東京.\nA second line.\n\n" + topics["execmodel"][:300]
GUILTY = "model.layers.1.mlp.down_proj"


def spoiled(change):
    def kernel(*inputs, **attributes):
        y = ops.quant_linear(*inputs, **attributes)
        change(y)
        return y

    return kernel


FAULTS = {
    "slightly_large": lambda y: np.multiply(y, 1.002, out=y),
    "one_element": lambda y: np.put(y, -1, y.flat[-1] + 0.1),
    "one_nan": lambda y: np.put(y, 3, np.nan),
    "only_in_decode": lambda y: np.add(y, y.shape[-2] == 1, out=y),
}


@pytest.mark.parametrize(("graph", "nodes"), [("", 22), ("model.onnx", 29)])
def test_a_healthy_decoder_passes_on_one_screen(cli, tiny_export, graph, nodes):
    status, out, _ = cli("compare", tiny_export / graph)
    assert status == 0 and f"PASSED: 17 of {nodes} nodes" in out
    assert out.count("\n") <= 24


@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_faulty_node_is_blamed(cli, tiny_export, fault):
    catlass_ep.register_kernel("QuantLinear", fault, spoiled(FAULTS[fault]))
    status, out, _ = cli("compare", tiny_export, "-o", f"kernel.node.{GUILTY}={fault}", "--json")
    report = json.loads(out, parse_constant=lambda text: pytest.fail(f"{text} is not JSON"))
    assert (status, report["passed"], report["first_bad"]) == (1, False, GUILTY)
    assert [node["name"] for node in report["nodes"] if not node["passed"]] == [GUILTY]
    assert "against float64" in report["summary"]


def test_a_fault_accumulates_downstream_and_ranks_its_layer_first(tiny_export):
    catlass_ep.register_kernel("QuantLinear", "negated", spoiled(lambda y: np.negative(y, out=y)))
    result = compare(tiny_export, options={"kernel.node.model.layers.0.mlp.gate_up_proj": "negated"})
    last = result.nodes[-1]
    assert last.passed and last.own_error < last.tolerance < last.accumulated_error
    assert result.kernel_effects[0].layer == "0"
    assert result.kernel_effects[0].kl > 100 * result.kernel_effects[1].kl


def test_a_users_right_kernel_passes(tiny_export):
    catlass_ep.register_kernel("QuantLinear", "in_numpy", ops.quant_linear)
    result = compare(tiny_export, options={"kernel.op.QuantLinear": "in_numpy"}, tokens=20)
    assert result.passed and sum(node.kernel == "in_numpy" for node in result.nodes) == 9


def test_against_compares_two_kernel_choices(cli, tiny_export):
    same = compare(
        tiny_export, options={"kernel.op.QuantLinear": "basic"}, against={"kernel.op.QuantLinear": "gemv"}
    )
    assert same.passed and same.kernel_error.kl == 0 and not any(node.own_error for node in same.nodes)
    assert compare(tiny_export, against={"compute": "fp32"}).kernel_error.kl > 0
    catlass_ep.register_kernel("QuantLinear", "wrong", spoiled(FAULTS["one_element"]))
    status, out, _ = cli("compare", tiny_export, "--against", f"kernel.node.{GUILTY}=wrong")
    assert status == 1 and f"first bad node is QuantLinear '{GUILTY}'" in out


def test_the_referee_clears_us_when_the_other_side_is_wrong(rng):
    case = OneNode(ops.gated_activation, gate=normal(rng, 4, 40), up=normal(rng, 4, 40))
    next(node for node in case.model.functions[0].node if node.op_type == "Exp").op_type = "Abs"
    result = compare(case.model, case.feeds)
    (node,) = result.nodes
    assert result.passed and node.own_error > 0.1 and "the CPU provider by" in node.verdict


def test_a_node_passes_if_its_inputs_last_bit_explains_both_sides_errors(rng):
    case = StockNode("LayerNormalization", {"x": normal(rng, 8, 256) + 1e4, "w": normal(rng, 256)}, ["w"])
    (node,) = compare(case.model, case.feeds).nodes
    assert node.passed and node.own_error > node.tolerance and "the last bit" in node.verdict
    kernel = planted("LayerNormalization", layer_norm, lambda y: y, 1.02)
    assert not compare(case.model, case.feeds, {"kernel.node.node": kernel}).passed


def test_an_output_whose_length_hangs_on_a_rounding_says_so(cli, tmp_path, rng):
    nodes = [
        make_node("LayerNormalization", ["x", "w"], ["normed"], "norm"),
        make_node("Greater", ["normed", "limit"], ["is_large"]),
        make_node("NonZero", ["is_large"], ["y"]),
    ]
    x = np.tile(np.float32([1, -1]), (1, 8)) * 1e3
    model, feeds = make_model(
        nodes, {"x": x, "w": np.ones(16, np.float32), "limit": np.float32(1.00001)}, ["w"], ["y"]
    )
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **feeds)
    for factor, expected_status in [(1.00002, 0), (1.02, 1)]:
        rule = "kernel.node.norm=" + planted("LayerNormalization", layer_norm, lambda y: y, factor)
        status, out, _ = cli("compare", tmp_path / "m.onnx", "--inputs", tmp_path / "x.npz", "-o", rule)
        assert status == expected_status and "unbounded" not in out
        assert "the output 'y' is [2, 8] on this provider and [2, 0] on the other" in out
        assert ("That is no failure" in out) == (status == 0)


def test_outlier_channels_show_the_int8_loss(rng):
    x, weight = normal(rng, 4, 1024), random_weight(rng, 64, 1024, 4)
    x[:, [5, 700]] *= 1000
    case = OneNode(ops.quant_linear, x=x, k=1024, **weight)
    rounded, exact = (compare(case.model, case.feeds, {"compute": c}).nodes[0] for c in ("int8", "fp32"))
    assert rounded.own_error > 1e-3 > 1e-5 > rounded.exact_input_error
    assert exact.own_error < 1e-5 and exact.tolerance < rounded.tolerance


def test_it_fails_if_no_node_ran_here(cli, tmp_path, rng):
    onnx.save(StockNode("Relu", {"x": normal(rng, 3)}).model, tmp_path / "relu.onnx")
    status, out, _ = cli("compare", tmp_path / "relu.onnx", "--html", tmp_path / "report.html")
    assert status == 1 and "no node ran" in out and "no node ran" in (tmp_path / "report.html").read_text()


def test_fused_groups_subgraphs_and_sequences(rng):
    branch = onnx.helper.make_graph(
        [make_node("RMSNormalization", ["scaled", "gain"], ["normed"], "inner")],
        "then",
        [],
        [onnx.helper.make_tensor_value_info("normed", 1, None)],
    )
    otherwise = onnx.helper.make_graph(
        [make_node("Neg", ["scaled"], ["negated"])],
        "else",
        [],
        [onnx.helper.make_tensor_value_info("negated", 1, None)],
    )
    nodes = [
        make_node("SplitToSequence", ["x"], ["rows"]),
        make_node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero"]),
        make_node("MatMulInteger", ["codes", "w", "zero"], ["whole"], "product"),
        make_node("Cast", ["whole"], ["floats"], to=1),
        make_node("Mul", ["floats", "scale"], ["scaled"]),
        make_node("If", ["flag"], ["chosen"], then_branch=branch, else_branch=otherwise),
        make_node("ConcatFromSequence", ["rows"], ["again"], axis=0),
        make_node("Add", ["chosen", "again"], ["y"]),
    ]
    arrays = {"x": normal(rng, 3, 32), "gain": normal(rng, 32), "flag": np.array(True)}
    model, feeds = make_model(nodes, arrays | {"w": rng.integers(0, 256, (32, 32), np.uint8)}, ["w"], ["y"])
    result = compare(model, feeds)
    assert result.passed and [node.name for node in result.nodes] == ["codes", "product", "inner"]
    assert result.output_errors["y"] < 1e-5
    ours = [node for node in catlass_ep.explain(model) if node.provider != "CPUExecutionProvider"]
    assert len(ours) == 5 and "PASSED: 5 of 10 nodes ran on this provider, fused into 3," in result.summary


def test_a_users_kernel_for_a_dynamically_quantized_matmul_is_the_one_judged(rng):
    def kernel(a, b, a_zero, *_):
        return (a.astype(np.int32) - a_zero) @ b.astype(np.int32) + fault

    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero"]),
        make_node("MatMulInteger", ["codes", "w", "zero"], ["whole"], "product"),
        make_node("Cast", ["whole"], ["floats"], to=1),
        make_node("Mul", ["floats", "scale"], ["y"]),
    ]
    arrays = {"x": normal(rng, 3, 32), "w": rng.integers(0, 256, (32, 32), np.uint8)}
    model, feeds = make_model(nodes, arrays, ["w"], ["y"])
    catlass_ep.register_kernel("MatMulInteger", "mine", kernel)
    options = {"kernel.op.MatMulInteger": "mine"}
    assert [node.kernel for node in catlass_ep.explain(model, options) if node.kernel] == ["basic", "mine"]
    for fault in (0, 1):
        result = compare(model, feeds, options)
        assert [(node.kernel, node.passed) for node in result.nodes] == [("basic", True), ("mine", not fault)]


@pytest.mark.parametrize("form", [np.float16, np.float32])
def test_tolerance_follows_the_type(rng, form):
    case = StockNode(
        "MatMul", {"a": normal(rng, 5, 64, dtype=form), "b": normal(rng, 64, 9, dtype=form)}, ["b"]
    )
    result = compare(case.model, options={"strict": 1})
    assert result.passed and result.nodes[0].tolerance == (4e-3 if form == np.float16 else 1e-4)


def test_divergences_equal_those_computed_directly(tiny_export, tiny_checkpoint):
    result = compare(tiny_export / "model.onnx", text=TEXT, source=tiny_checkpoint)
    llm, source = (
        catlass_ep.LLM(tiny_export / "model.onnx"),
        transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint),
    )
    ids = llm._engine.tokenizer.encode(TEXT, False, None)
    ours, exact = llm.logits(ids), torch_logits(source, ids)
    stock = step(stock_session(tiny_export / "model.onnx"), [ids])[0][0]
    pairs = [
        (result.kernel_error, stock, ours),
        (result.quantization_error, exact, stock),
        (result.total_error, exact, ours),
    ]
    for found, expected, logits in pairs:
        loss = torch.nn.functional.cross_entropy(torch.from_numpy(logits[:-1]), torch.tensor(ids[1:]))
        assert found.tokens == len(ids)
        assert found.kl == pytest.approx(mean_kl(expected, logits), rel=1e-2)
        assert found.top1 == pytest.approx((expected.argmax(1) == logits.argmax(1)).mean(), abs=0.01)
        assert found.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
    paged = compare(tiny_export, text=TEXT, source=tiny_checkpoint).total_error
    assert paged.kl == pytest.approx(mean_kl(exact, catlass_ep.LLM(tiny_export).logits(ids)), rel=1e-2)
    # The export is smoothed, yet each of its matrices is found.
    assert len(result.matrix_effects) == 2 * 7 + 1
    assert 0.5 < sum(effect.kl for effect in result.matrix_effects) / result.quantization_error.kl < 2


def test_matrices_are_ranked_by_their_effect_and_not_their_noise(tiny_checkpoint, tmp_path):
    source = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
    with torch.no_grad():
        source.model.layers[0].mlp.down_proj.weight *= 0.01
    folder = catlass_ep.export.export_llm(source, tmp_path, method="rtn")
    effects = compare(folder, text=TEXT, source=source).matrix_effects
    assert {(e.layer, e.projection) for e in effects[-3:]} == {
        ("0", f"{p}_proj") for p in ("gate", "up", "down")
    }


def test_the_smoothing_of_one_channel_does_not_count_as_rounding(tiny_checkpoint, tmp_path):
    source = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
    layer = source.model.layers[0]
    with torch.no_grad():
        layer.post_attention_layernorm.weight[3] *= 30
    smoothed = copy.deepcopy(source)
    with torch.no_grad():
        layer = smoothed.model.layers[0]
        layer.post_attention_layernorm.weight[3] /= 3
        layer.mlp.gate_proj.weight[:, 3] *= 3
        layer.mlp.up_proj.weight[:, 3] *= 3
    folder = catlass_ep.export.export_llm(smoothed, tmp_path, "w8a16", method="rtn")
    found, exact = (compare(folder, text=TEXT, source=model).matrix_effects for model in (source, smoothed))
    assert found[0].kl < 2 * exact[0].kl


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_as_people_save_it(tiny_export, tmp_path, encoding):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    found, clean = (compare(tiny_export, text=text, tokens=60) for text in (tmp_path / "text", TEXT))
    assert (found.nodes, found.kernel_error) == (clean.nodes, clean.kernel_error)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "0 token"),
        (b"caf\xe9 au lait", "utf-8 in line 1"),
        ("text".encode("utf-32"), "save it as UTF-8"),
    ],
)
def test_bad_text_is_refused(cli, tiny_export, tmp_path, content, words):
    (tmp_path / "notes.txt").write_bytes(content)
    assert_refused(cli("compare", tiny_export, "--text", tmp_path / "notes.txt"), "notes.txt", words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda feeds: feeds.update(gaet=feeds.pop("gate")), ["no input 'gaet'", "'gate'"]),
        (lambda feeds: feeds.pop("up"), ["'up' is missing"]),
        (lambda feeds: feeds.update(up=np.zeros((4, 40))), ["'up' is float64", "float32"]),
        (lambda feeds: feeds.update(up=feeds["up"].T), ["'up' has shape [40, 4]", "[4, 40]"]),
        (lambda feeds: feeds.update(up=feeds["up"][0]), ["'up' has shape [40]"]),
    ],
)
def test_wrong_feeds_are_named(cli, tmp_path, rng, change, words):
    case = OneNode(ops.gated_activation, gate=normal(rng, 4, 40), up=normal(rng, 4, 40))
    onnx.save(case.model, tmp_path / "model.onnx")
    change(case.feeds)
    np.savez(tmp_path / "x.npz", **case.feeds)
    assert_refused(cli("compare", tmp_path / "model.onnx", "--inputs", tmp_path / "x.npz"), *words)


def test_arguments_that_cannot_apply_are_refused(cli, tiny_export, tmp_path):
    with pytest.raises(InputError, match="text needs a decoder's folder"):
        compare((tiny_export / "model.onnx").read_bytes(), text="hello")
    assert_refused(cli("compare", tiny_export, "--html", tmp_path / "no" / "r.html"), "r.html")
    assert_refused(cli("compare", tiny_export, "--against", "kernel.node.nothing=gemv"), "matches no node")
    assert_refused(cli("compare", tiny_export, "--source", tmp_path), "cannot load the source")


def test_a_decoder_without_its_config_gets_valid_inputs(tiny_export, tmp_path):
    for name in ("model.onnx", "model.onnx.data"):
        (tmp_path / name).write_bytes((tiny_export / name).read_bytes())
    result = compare(tmp_path / "model.onnx")
    assert result.passed and len(result.nodes) == 17 and result.kernel_error is None


def test_names_stay_text_in_the_page(rng):
    case = OneNode(ops.gated_activation, gate=normal(rng, 4, 40), up=normal(rng, 4, 40))
    name = case.model.graph.node[0].name = "\"></title><script>alert(1)</script><img src='x'>{{ 7 * 7 }}"
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(compare(case.model).to_html())
    assert name in texts and [tag for tag, _ in tags].count("script") == 1
    assert not any("src" in found or found.get("href", "#")[0] != "#" for _, found in tags)


@pytest.mark.memory
@pytest.mark.slow
def test_memory_does_not_grow_with_the_number_of_nodes(tmp_path, rng):
    def peak(count):
        nodes = [
            make_node("RMSNormalization", [f"v{i}", "gain"], [f"v{i + 1}"], f"n{i}") for i in range(count)
        ]
        arrays = {"v0": normal(rng, 512, 2048), "gain": np.ones(2048, np.float32)}
        onnx.save(make_model(nodes, arrays, ["gain"], [f"v{count}"])[0], tmp_path / "chain.onnx")
        program = (
            "import sys, catlass_ep; assert catlass_ep.compare(sys.argv[1]).passed;"
            "print(*[line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line])"
        )
        return 1024 * int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "chain.onnx"]))

    # Keeping each node's 4 MB would add 240 MB for each side.
    assert peak(64) - peak(4) < 40e6


def test_a_massive_row_hides_no_error_in_another():
    expected = np.ones((3, 8))
    expected[0] *= 1e6
    assert relative_error(expected + 0.01, expected) == pytest.approx(0.01)
    assert relative_error(expected[:2], expected) == relative_error(expected * np.nan, expected) == UNBOUNDED
    assert relative_error(expected * np.inf, expected * np.inf) == 0


@pytest.mark.parametrize("run", [16, 32, 100])
def test_probe_inputs_lose_nothing_in_int8(rng, run):
    probe = exact_in_int8(normal(rng, 3, 100) * np.float32(1e3))
    np.testing.assert_allclose(round_activations(probe, run), probe, rtol=1e-6)
