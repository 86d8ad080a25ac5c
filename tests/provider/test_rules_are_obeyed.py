"""A rule's kernel runs, wherever the node lies and whoever would fuse it, or the session fails."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download
from nodes import OneNode, StockNode, assert_close, make_model, normal, quiet_options, run_on, stock_session
from onnx.helper import make_graph, make_node
from test_fusion import dequantized_product

from catlass_ep import LLM, InputError, create_session, explain, register_kernel
from catlass_ep import custom_ops as ops
from catlass_ep._provider.machine import cpu_name
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops import cached_attention

FIXTURES = Path(__file__).parents[1] / "fixtures"
MINE = {"kernel.op.MatMulInteger": "mine"}


@pytest.fixture
def integer_calls():
    calls = []

    def multiply(a, b, a_zero=None, b_zero=None):
        calls.append(b.shape)
        shifted = [
            x.astype(np.float64) - (0 if zero is None else zero) for x, zero in ((a, a_zero), (b, b_zero))
        ]
        return np.matmul(*shifted)

    register_kernel("MatMulInteger", "mine", multiply)
    return calls


def dynamic_product(rng):
    """As quantize_dynamic writes it. onnxruntime would make one node of these five."""
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["codes", "x_scale", "zero"]),
        make_node("Mul", ["x_scale", "w_scale"], ["scale"]),
        make_node("MatMulInteger", ["codes", "w", "zero", "w_zero"], ["sums"]),
        make_node("Cast", ["sums"], ["floats"], to=1),
        make_node("Mul", ["floats", "scale"], ["y"]),
    ]
    weights = {
        "w": rng.integers(0, 256, (32, 16), np.uint8),
        "w_scale": np.float32(0.1),
        "w_zero": np.uint8(99),
    }
    return make_model(nodes, {"x": normal(rng, 3, 32)} | weights, weights, ["y"])


def in_branch(model, feeds):
    """Moves the nodes into the taken branch of an If, and leaves their constants outside."""
    (output,) = model.graph.output
    inner = onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, None)
    other = onnx.helper.make_tensor_value_info("other", onnx.TensorProto.FLOAT, None)
    choice = make_node(
        "If",
        ["is_taken"],
        ["chosen"],
        then_branch=make_graph(model.graph.node, "then", [], [inner]),
        else_branch=make_graph([make_node("Identity", [next(iter(feeds))], ["other"])], "else", [], [other]),
    )
    model.graph.ClearField("node")
    model.graph.node.append(choice)
    model.graph.input.append(onnx.helper.make_tensor_value_info("is_taken", onnx.TensorProto.BOOL, []))
    output.CopyFrom(onnx.ValueInfoProto(name="chosen"))
    return model, feeds | {"is_taken": np.array(True)}


@pytest.mark.parametrize("place", ["main graph", "branch"])
def test_a_users_kernel_keeps_a_node_that_onnxruntime_would_fuse(rng, integer_calls, place):
    model, feeds = dynamic_product(rng)
    if place == "branch":
        model, feeds = in_branch(model, feeds)
    (found,) = run_on(create_session(model, MINE, quiet_options()), feeds)
    assert integer_calls == [(32, 16)]
    assert_close(found, stock_session(model).run(None, feeds)[0], 1e-6)


def test_a_users_kernel_runs_all_products_of_a_quantized_minilm(integer_calls):
    session = create_session(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), MINE)
    session.run(None, {value.name: np.ones((1, 4), np.int64) for value in session.get_inputs()})
    assert len(integer_calls) == 36


def test_a_node_that_onnxruntime_takes_away_has_a_reason_and_fails_a_rule(rng, integer_calls):
    model, _ = dynamic_product(rng)
    reasons = {node.op_type: node.reason for node in explain(model, {"fuse": 0})}
    assert reasons["MatMulInteger"] == "onnxruntime fused it with its neighbours"
    with pytest.raises(InputError, match=r"cannot be obeyed for 'sums'.*ORT_ENABLE_BASIC"):
        explain(model, MINE | {"fuse": 0})
    sess_options = quiet_options()
    sess_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert "mine" in {
        node.kernel for node in node_records(create_session(model, MINE | {"fuse": 0}, sess_options))
    }


def test_a_node_that_the_basic_optimizations_replace_is_not_listed(rng):
    """With a function in the model, onnxruntime shows the graph before those too."""
    case = OneNode(ops.rms_norm, x=normal(rng, 2, 8), weight=normal(rng, 8))
    graph = case.model.graph
    graph.node.extend(
        [make_node("MatMul", ["x", "w"], ["product"]), make_node("Add", ["product", "c"], ["sum"])]
    )
    graph.initializer.extend(
        onnx.numpy_helper.from_array(normal(rng, *shape), name)
        for name, shape in [("w", (8, 4)), ("c", (4,))]
    )
    graph.output.append(onnx.ValueInfoProto(name="sum"))
    assert "MatMul" not in {node.op_type for node in explain(case.model, {"strict": 1})}
    with pytest.raises(InputError, match=r"kernel\.op\.MatMul matches no node.*basic optimizations"):
        explain(case.model, {"kernel.op.MatMul": "basic"})


def spelled_attention(rng, constants):
    nodes = [
        make_node("Transpose", ["k"], ["turned"], perm=[0, 1, 3, 2]),
        make_node("MatMul", ["q", "turned"], ["scores"], "scores"),
        make_node("Softmax", ["scores"], ["weights"], "softmax"),
        make_node("MatMul", ["weights", "v"], ["y"], "weighted"),
    ]
    return make_model(nodes, {name: normal(rng, 1, 2, 4, 8) for name in "qkv"}, constants, ["y"])


@pytest.mark.parametrize(("key", "count"), [("kernel.op.MatMul", 2), ("kernel.node.sc*", 1)])
def test_a_users_kernel_keeps_its_nodes_out_of_our_groups(rng, key, count):
    model, feeds = spelled_attention(rng, "")
    assert {node.fused_into for node in explain(model)} == {"", "softmax"}
    calls = []
    register_kernel("MatMul", "counted", lambda a, b: calls.append(a.shape) or a @ b)
    (found,) = run_on(create_session(model, {key: "counted"}, quiet_options()), feeds)
    assert len(calls) == count
    assert_close(found, stock_session(model).run(None, feeds)[0], 1e-5)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"kernel.op.MatMul": "gemv"}, "finds no node .* 'scores', it is fused into 'softmax'"),
        ({"kernel.node.weighted": "gemv"}, "'weighted': a rule asks for .* the weight is not a constant"),
        ({"kernel.op.Softmax": "flash", "fuse": 0}, "finds no node .* no part of a pattern that is fused"),
        ({"kernel.op.QuantLinear": "gemv"}, "kernel.op.QuantLinear matches no node"),
    ],
)
def test_a_rule_without_effect_is_an_error(rng, rule, message):
    with pytest.raises(InputError, match=message):
        explain(spelled_attention(rng, "")[0], rule)


def test_a_rule_in_a_config_entry_must_have_an_effect_too(rng):
    case = StockNode("MatMul", {"a": normal(rng, 2, 3), "b": normal(rng, 3, 4)})
    entry = {"ep.catlassexecutionprovider.kernel.node.n*": "basic"}
    with pytest.raises(InputError, match=r"kernel\.node\.n\* finds no node .* the weight is not a constant"):
        create_session(case.model, None, quiet_options(**entry))


def test_a_rule_for_cached_attention_serves_the_paged_graph(tiny_export):
    nodes = explain(tiny_export, {"kernel.op.CachedAttention": "splitkv"})
    assert {node.kernel for node in nodes if node.op_type == "PagedAttention"} == {"splitkv"}


def test_a_kernel_that_only_cached_attention_has_is_refused_on_pages(tiny_export):
    register_kernel("CachedAttention", "only_cached", cached_attention)
    rule = {"kernel.op.CachedAttention": "only_cached"}
    with pytest.raises(InputError, match=r"CachedAttention matches no node .* or name model\.onnx"):
        LLM(tiny_export, rule)
    assert "only_cached" in {node.kernel for node in explain(tiny_export / "model.onnx", rule)}


def test_a_tuning_file_of_another_model_is_an_error(rng, tmp_path):
    header = f"catlass_ep_tuning 1\ncpu {cpu_name()}\nisa portable\n"
    options = {"tuning_file": tmp_path / "t", "isa": "portable"}
    model, _ = dequantized_product(rng, 1)
    options["tuning_file"].write_text(f"{header}end")
    assert explain(model, options)
    options["tuning_file"].write_text(f"{header}use basic 1 RmsNorm float32 float32[72]\nend")
    with pytest.raises(InputError, match=r"tuning file .* matches no node"):
        explain(model, options)


def test_cpu_ep_inlines_our_op_in_a_branch(rng):
    case = OneNode(ops.rms_norm, x=normal(rng, 2, 8), weight=normal(rng, 8))
    del case.model.graph.node[0].output[1:], case.model.graph.output[1:]
    model, feeds = in_branch(case.model, case.feeds)
    session = create_session(model, {"kernel.op.RmsNorm": "cpu_ep"}, quiet_options())
    assert_close(run_on(session, feeds)[0], case.reference()[0], 1e-5)
    assert not any(node.kernel for node in node_records(session))


def saved_with_data_file(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=100)
    return folder / "m.onnx"


@pytest.mark.parametrize("rule", [{}, MINE])
def test_a_branch_gets_outer_constants_from_a_data_file(rng, tmp_path, integer_calls, rule):
    model, feeds = in_branch(*dynamic_product(rng))
    (expected,) = stock_session(model).run(None, feeds)
    session = create_session(saved_with_data_file(model, tmp_path / "model"), rule, quiet_options())
    assert_close(run_on(session, feeds)[0], expected, 1e-6)
    assert [node.runs for node in node_records(session) if node.op_type == "MatMulInteger"] == [1]


def test_a_merged_decoder_gets_the_same_kernels_with_a_data_file(tmp_path):
    whole = FIXTURES / "optimum" / "merged.onnx"
    split = saved_with_data_file(onnx.load(whole), tmp_path / "model")
    found, expected = (
        sorted((n.name, n.kernel) for n in explain(path) if n.kernel) for path in (split, whole)
    )
    assert found == expected and any("MatMul" in name for name, _ in found)


@pytest.mark.parametrize("damage", ["cut", "linked out"])
def test_a_branch_reads_no_unfit_data_file(rng, tmp_path, damage):
    path = saved_with_data_file(in_branch(*dynamic_product(rng))[0], tmp_path / "model")
    data = path.with_name("m.data")
    if damage == "cut":
        data.write_bytes(data.read_bytes()[:100])
    else:
        data.symlink_to(data.rename(tmp_path / "private"))
    with pytest.raises(InputError, match=r"m\.data"):
        create_session(path, None, quiet_options())
