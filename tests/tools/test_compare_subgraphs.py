"""compare looks inside If, Loop and Scan, takes every branch, and says what it could not judge."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from nodes import make_model, normal
from onnx import TensorProto, helper
from onnx.helper import make_node
from planting import FACTORS, PLACES, layer_norm, matmul_nbits, planted

import catlass_ep
from catlass_ep import compare, explain

FIXTURES = Path(__file__).parents[1] / "fixtures"
WHISPER = FIXTURES / "optimum_seq2seq" / "whisper_merged.onnx"
T5 = FIXTURES / "optimum_seq2seq" / "t5_merged.onnx"
LLAMA = FIXTURES / "optimum" / "merged.onnx"
THEN, ELSE = (f"the {branch} branch of If 'optimum::if'" for branch in ("then", "else"))
WIDTH = 24
TYPES = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "go_on": TensorProto.BOOL}


def graph(nodes, inputs=(), outputs=("out",), **constants):
    def declared(names):
        return [
            helper.make_tensor_value_info(n, TYPES.get(n, TensorProto.FLOAT), [] if n in TYPES else None)
            for n in names
        ]

    tensors = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    return helper.make_graph(nodes, "inner", declared(inputs), declared(outputs), tensors)


def norm(name, x="x", y="out"):
    return make_node("LayerNormalization", [x, "gain"], [y], name)


def branch(condition, then, otherwise, y="y", name="choice"):
    return make_node("If", [condition], [y], name, then_branch=then, else_branch=otherwise)


def model_of(nodes, outputs=("y",), shape=(3, 5, WIDTH), opset=23, **inputs):
    rng = np.random.default_rng(0)
    arrays = {"x": normal(rng, *shape), "gain": normal(rng, WIDTH), **inputs}
    return make_model(nodes, arrays, ["gain"], outputs, opset)


def zeros():
    return planted("LayerNormalization", layer_norm, lambda y: y, 0)


def blamed(result):
    return [(node.name, node.place) for node in result.nodes if not node.passed]


def assert_all_judged(result, model, options=None):
    """Its counts are explain's."""
    nodes = explain(model, options)
    ours = sum(node.provider != "CPUExecutionProvider" for node in nodes)
    assert result.passed and not result.unjudged
    assert f"PASSED: {ours} of {len(nodes)} nodes" in result.summary


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("guilty", ["then", "else"])
def test_the_right_branch_is_blamed_whichever_the_inputs_take(flag, guilty):
    choice = branch("flag", graph([norm("then")]), graph([norm("else")]))
    model, feeds = model_of([choice], flag=np.array(flag))
    assert_all_judged(compare(model, feeds), model)
    result = compare(model, feeds, {f"kernel.node.{guilty}": zeros()})
    assert blamed(result) == [(guilty, f"the {guilty} branch of If 'choice'")]
    assert f"'{guilty}' in the {guilty} branch" in result.summary and not result.passed
    assert ("forced" in result.summary) == (flag != (guilty == "then"))


def loop_with_a_late_branch(trips):
    """Only the iteration 70 takes the then branch."""
    body = [
        make_node("Equal", ["i", "late"], ["is_late"]),
        norm("every", "carried", "normed"),
        branch(
            "is_late", graph([norm("late", "normed")]), graph([make_node("Sin", ["normed"], ["out"])]), "z"
        ),
        make_node("Add", ["z", "x"], ["next"]),
        make_node("Less", ["i", "last"], ["go_on"]),
    ]
    inner = graph(body, ["i", "go", "carried"], ["go_on", "next", "normed"], late=70, last=72)
    loop = make_node("Loop", ["trips", "flag", "x"], ["y", "all"], "loop", body=inner)
    return model_of([loop], ["y", "all"], trips=np.array(trips), flag=np.array(True))


@pytest.mark.parametrize("trips", [0, 3, 100])
def test_a_branch_inside_a_loop(trips):
    model, feeds = loop_with_a_late_branch(trips)
    assert_all_judged(compare(model, feeds), model)
    result = compare(model, feeds, {"kernel.node.late": zeros()})
    assert blamed(result) == [("late", "the then branch of If 'choice' in the body of Loop 'loop'")]
    assert ("iteration 70," in result.summary) == (trips == 100)


def growing_loop():
    """Its norm sees one more token in each iteration, from 2 on."""
    body = [
        make_node("Concat", ["carried", "x"], ["longer"], axis=1),
        norm("inner", "longer", "next"),
        make_node("Identity", ["go"], ["go_on"]),
    ]
    inner = graph(body, ["i", "go", "carried"], ["go_on", "next"])
    return [make_node("Loop", ["trips", "", "x"], ["y"], "loop", body=inner)]


def test_a_fault_in_one_iteration_is_found():
    model, feeds = model_of(growing_loop(), shape=(1, 1, WIDTH), trips=np.array(20))
    kernel = planted("LayerNormalization", layer_norm, lambda y: y if y.shape[1] == 13 else y[:0], 1.02)
    assert "iteration 11," in compare(model, feeds, {"kernel.node.inner": kernel}).summary


def test_a_loop_that_fills_an_empty_sequence():
    body = [
        norm("inner"),
        make_node("SequenceInsert", ["rows", "out"], ["more"]),
        make_node("Identity", ["go"], ["go_on"]),
    ]
    inner = graph(body, ["i", "go"], ["go_on"])
    inner.input.append(helper.make_tensor_sequence_value_info("rows", TensorProto.FLOAT, None))
    inner.output.append(helper.make_tensor_sequence_value_info("more", TensorProto.FLOAT, None))
    nodes = [
        make_node("SequenceEmpty", [], ["empty"]),
        make_node("Loop", ["trips", "", "empty"], ["y"], body=inner),
    ]
    for trips in (0, 3):
        model, feeds = model_of(nodes, trips=np.array(trips))
        assert_all_judged(compare(model, feeds), model)


def scan(**attributes):
    body = [make_node("Add", ["state", "slice"], ["sum"]), norm("inner", "sum", "next")]
    body.append(make_node("Neg", ["next"], ["out"]))
    inner = graph(body, ["state", "slice"], ["next", "out"])
    return make_node(
        "Scan", ["start", "x"], ["end", "y"], "scan", body=inner, num_scan_inputs=1, **attributes
    )


@pytest.mark.parametrize(("axis", "direction"), [(0, 0), (1, 1), (-2, 0)])
def test_a_scan_is_stepped_as_onnxruntime_runs_it(axis, direction):
    node = scan(
        scan_input_axes=[axis],
        scan_input_directions=[direction],
        scan_output_axes=[-1 if axis else 0],
        scan_output_directions=[1 - direction],
    )
    model, feeds = model_of([node], ["end", "y"], (4, 4, WIDTH), start=np.ones((4, WIDTH), np.float32))
    # It passes only if the steps' outputs are those of the whole model.
    assert_all_judged(compare(model, feeds), model)
    assert blamed(compare(model, feeds, {"kernel.node.inner": zeros()})) == [
        ("inner", "the body of Scan 'scan'")
    ]


def in_a_loop(place):
    tokens = {"a late row": 512, "from row 64 on": 70, "only in decode": 1}.get(place, 5)
    body = [norm("inner", "carried", "next"), make_node("Identity", ["go"], ["go_on"])]
    inner = graph(body, ["i", "go", "carried"], ["go_on", "next"])
    loop = make_node("Loop", ["trips", "", "x"], ["y"], "loop", body=inner)
    return model_of([loop], shape=(3, tokens, WIDTH), trips=np.array(2))


@pytest.mark.parametrize(("place", "factor"), list(itertools.product(PLACES, FACTORS)))
def test_planted_faults_in_a_loop(place, factor):
    kernel = planted("LayerNormalization", layer_norm, PLACES[place], FACTORS[factor])
    result = compare(*in_a_loop(place), {"kernel.node.inner": kernel})
    assert blamed(result) == [("inner", "the body of Loop 'loop'")]


def each_planted_fault(is_quick):
    return [
        pytest.param(place, factor, marks=[] if is_quick(place, factor) else [pytest.mark.slow])
        for place, factor in itertools.product(PLACES, FACTORS)
    ]


@pytest.mark.parametrize(("place", "factor"), each_planted_fault(lambda place, factor: "2%" in factor))
def test_planted_faults_in_a_merged_whisper(place, factor):
    name = "/model/decoder/layers.0/final_layer_norm/LayerNormalization"
    kernel = planted("LayerNormalization", layer_norm, PLACES[place], FACTORS[factor])
    sizes = {"decoder_sequence_length": 512} if place == "a late row" else None
    result = compare(WHISPER, options={f"kernel.node.{name}": kernel}, sizes=sizes)
    # The branch with a cache takes one token at a time.
    needs_tokens = place in ("a late row", "from row 64 on", "an odd length")
    assert sorted(blamed(result)) == [(name, ELSE), (name, THEN)][: 1 if needs_tokens else 2]


@pytest.mark.parametrize(
    ("place", "factor"), each_planted_fault(lambda place, factor: "2%" in factor and "decode" in place)
)
def test_planted_faults_in_a_merged_llama(place, factor):
    name = "/model/layers.0/mlp/up_proj/MatMul_Q4"
    kernel = planted("MatMulNBits", matmul_nbits, PLACES[place], FACTORS[factor])
    result = compare(LLAMA, options={f"kernel.node.{name}": kernel})
    assert {node for node, _ in blamed(result)} == {name}
    assert (name, THEN if place == "only in decode" else ELSE) in blamed(result)


def test_a_norm_of_zeros_fails_in_both_branches_of_whisper(cli):
    status, out, _ = cli("compare", WHISPER, "-o", f"kernel.op.LayerNormalization={zeros()}")
    assert status == 1 and "FAILED: the first bad node is LayerNormalization" in out and "(8 in all)" in out


@pytest.mark.parametrize("model", [WHISPER, T5, LLAMA], ids=lambda path: path.name)
def test_merged_decoders_pass_with_every_node_judged(model):
    result = compare(model)
    assert_all_judged(result, model)
    places = [node.place for node in result.nodes]
    assert places.count(THEN) == places.count(ELSE) == len(places) / 2


def test_the_cache_branch_gets_a_real_cache_after_given_sizes():
    kernel = planted("LayerNormalization", layer_norm, PLACES["only in decode"], -1)
    sizes = {"decoder_sequence_length": 9}
    result = compare(WHISPER, options={"kernel.op.LayerNormalization": kernel}, sizes=sizes)
    assert {place for _, place in blamed(result)} == {THEN} and "on a decode step after" in result.summary


def test_weights_in_a_file_of_their_own(tmp_path):
    onnx.save(onnx.load(WHISPER), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=64)
    result = compare(tmp_path / "m.onnx", sizes={"decoder_sequence_length": 3})
    assert_all_judged(result, WHISPER)
    assert len(result.nodes) == 12


def test_branches_whose_values_and_constants_share_names():
    def scaled(factor):
        nodes = [make_node("Mul", ["x", "factor"], ["scaled"]), norm("inner", "scaled")]
        return graph(nodes, factor=np.float32(factor))

    for flag in (True, False):
        model, feeds = model_of([branch("flag", scaled(2), scaled(-2))], flag=np.array(flag))
        result = compare(model, feeds)
        assert_all_judged(result, model)
        assert [node.name for node in result.nodes] == ["inner", "inner"]


UNREACHABLE = {
    "forcing it fails": [make_node("Reshape", ["x", "rows"], ["spoiled"])],
    "not finite": [make_node("Log", ["x"], ["spoiled"])],
    "empty": [make_node("Slice", ["x", "none", "none"], ["spoiled"])],
    "by zero": [
        make_node("Div", ["rows", "none"], ["quotient"]),
        make_node("Reshape", ["x", "quotient"], ["spoiled"]),
    ],
}


def with_an_unreachable_branch(reason):
    otherwise = graph([*UNREACHABLE[reason], norm("never", "spoiled")])
    nodes = [branch("flag", graph([norm("taken")]), otherwise)]
    return model_of(nodes, flag=np.array(True), rows=np.array([7, WIDTH]), none=np.array([0]))


@pytest.mark.parametrize("reason", UNREACHABLE)
def test_a_node_that_cannot_run_is_reported_and_not_counted(reason):
    result = compare(*with_an_unreachable_branch(reason))
    (unjudged,) = result.unjudged
    assert (unjudged.name, unjudged.place) == ("never", "the else branch of If 'choice'")
    assert reason in unjudged.reason and [node.name for node in result.nodes] == ["taken"]
    assert result.summary.startswith("PASSED: 1 of") and "NOT JUDGED: 1 node(s)" in result.summary


def test_every_report_names_it_and_a_rule_for_it_fails(cli, tmp_path):
    model, feeds = with_an_unreachable_branch("forcing it fails")
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", **feeds)
    command = ["compare", tmp_path / "m.onnx", "--inputs", tmp_path / "x.npz"]
    status, out, _ = cli(*command, "--html", tmp_path / "page.html")
    assert status == 0 and "not judged" in out and "NOT JUDGED" in out and "'never'" in out
    assert '<td class="name">never<' in (tmp_path / "page.html").read_text().split("<h2>Not judged")[1]
    assert [node["name"] for node in json.loads(cli(*command, "--json")[1])["unjudged"]] == ["never"]
    for flag in ("-o", "--against"):
        status, out, _ = cli(*command, flag, "kernel.node.never=basic")
        assert status == 1 and "FAILED: the option kernel.node.never=" in out


def test_nodes_inside_an_op_that_cannot_be_stepped_through_are_reported(rng):
    inner = graph(
        [make_node("MatMul", ["slice", "w"], ["out"], "inner")],
        ["slice"],
        w=normal(rng, 8, 8).astype(np.float16),
    )
    inner.input[0].type.tensor_type.elem_type = inner.output[0].type.tensor_type.elem_type = (
        TensorProto.FLOAT16
    )
    old_scan = make_node("Scan", ["", "x"], ["y"], "scan", body=inner, num_scan_inputs=1)
    result = compare(*make_model([old_scan], {"x": normal(rng, 1, 3, 2, 8, dtype=np.float16)}, [], ["y"], 8))
    assert not result.passed and "cannot step through this Scan" in result.summary


def test_a_forced_loop_that_never_ends_is_given_up():
    body = [norm("inner", "carried", "next"), make_node("Identity", ["go"], ["go_on"])]
    inner = graph(body, ["i", "go", "carried"], ["go_on", "next"])
    otherwise = graph([make_node("Loop", ["", "flag", "x"], ["looped"], body=inner), norm("never", "looped")])
    result = compare(*model_of([branch("flag", graph([norm("taken")]), otherwise)], flag=np.array(True)))
    assert [node.name for node in result.unjudged] == ["never"] and "64 iterations" in result.summary


def test_a_fault_that_only_a_whole_run_shows_fails():
    """The two whole runs come first, and each ends in a wrong call."""

    def kernel(x, *inputs, **attributes):
        return layer_norm(x, *inputs, **attributes) * (-1 if next(calls) in (1, 3) else 1)

    calls = itertools.count()
    catlass_ep.register_kernel("LayerNormalization", "stateful", kernel)
    result = compare(*in_a_loop("one head"), {"kernel.node.inner": "stateful"})
    assert result.first_bad is None and "FAILED: the whole model's output 'y'" in result.summary
