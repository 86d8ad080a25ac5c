"""Rules, strict, explain and users' own kernels."""

import fnmatch
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis.strategies import text
from models import assert_refused
from nodes import (
    OneNode,
    StockNode,
    assert_close,
    normal,
    our_session,
    quiet_options,
    random_weight,
    run_ours,
)
from numpy.testing import assert_array_equal

import catlass_ep
from catlass_ep import LLM, InputError, _native, explain, register_kernel
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records

DOWN = "model.layers.1.mlp.down_proj"
TOKENS = list(range(20))


def kernels(nodes):
    return {node.name: node.kernel for node in nodes}


def test_node_rule_changes_that_node_and_no_other(tiny_export):
    rule = {f"kernel.node.{DOWN}": "splitk"}
    assert kernels(explain(tiny_export, rule)) == kernels(explain(tiny_export)) | {DOWN: "splitk"}

    calls = []
    register_kernel(
        "QuantLinear",
        "spy",
        lambda *inputs, **attributes: (
            calls.append(attributes["k"]) or ops.quant_linear(*inputs, **attributes)
        ),
    )
    llm = LLM(tiny_export, {f"kernel.node.{DOWN}": "spy", "compute": "int8"})
    assert_close(llm.logits(TOKENS), LLM(tiny_export).logits(TOKENS), 1e-4)
    assert calls == [100]
    assert [
        node.name for node in node_records(llm._engine.session) if node.kernel == "spy" and node.runs
    ] == [DOWN]


def test_narrower_rule_wins(tiny_export):
    rules = {
        "kernel.op.QuantLinear": "basic",
        "kernel.node.*_proj": "gemv",
        "kernel.node.*.mlp.*_proj": "streamk",
    }
    found = kernels(explain(tiny_export, rules | {f"kernel.node.{DOWN}": "reference"}))
    names = ["lm_head", "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.down_proj", DOWN]
    assert [found[name] for name in names] == ["basic", "gemv", "streamk", "reference"]


def test_split_k_sums_in_another_order(rng):
    case = OneNode(ops.quant_linear, x=normal(rng, 3, 2048), k=2048, **random_weight(rng, 16, 2048, 4))
    results = {
        name: case.run(threads=2, **{"kernel.op.QuantLinear": name})[0]
        for name in ("basic", "gemv", "splitk", "streamk")
    }
    assert_array_equal(results["basic"], results["gemv"])
    assert_array_equal(results["splitk"], results["streamk"])
    assert (results["basic"] != results["splitk"]).any()


@pytest.mark.parametrize(
    "key", ["kernel.op.QuantLinear", "kernel.op.CachedAttention", f"kernel.node.{DOWN}", "kernel.node.*"]
)
def test_cpu_ep_on_our_own_ops_runs_their_bodies(tiny_export, key):
    llm = LLM(tiny_export, {key: "cpu_ep", "compute": "fp32"})
    plain = LLM(tiny_export, {"compute": "fp32"})
    assert llm._engine.is_paged
    assert_close(llm.logits(TOKENS), plain.logits(TOKENS), 1e-3)
    assert list(llm.stream(TOKENS, 4, True)) == list(plain.stream(TOKENS, 4, True))
    inlined = [node for node in node_records(llm._engine.session) if "/body/" in node.name]
    assert inlined and not any(node.kernel for node in inlined)


def test_rules_as_session_config_entries(rng):
    case = OneNode(ops.rms_norm, x=normal(rng, 2, 8), weight=normal(rng, 8))
    prefix = "ep.catlassexecutionprovider.kernel."
    assert node_records(our_session(case.model, **{f"{prefix}node.n*": "reference"}))[0].kernel == "reference"
    session = catlass_ep.create_session(case.model, None, quiet_options(**{f"{prefix}op.RmsNorm": "cpu_ep"}))
    assert not any(node.kernel for node in node_records(session))
    with pytest.raises(InputError, match="RmsNorm 'node': cpu_ep needs this node's function body inlined"):
        our_session(case.model, **{f"{prefix}node.node": "cpu_ep"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernal.op.MatMulNBits": "basic"}, "did you mean 'kernel.op.MatMulNBits'"),
        ({"kernel.op.MatMulNbits": "basic"}, "did you mean 'MatMulNBits'"),
        ({"kernel.op.QuantLinear": "split"}, "did you mean 'splitk'.* auto, basic, gemv"),
        ({"kernel.node.lm_head": "flash"}, "QuantLinear 'lm_head': .*'flash'.* auto, basic, gemv"),
        ({"kernel.node.lm_hed": "basic"}, "matches no node.*did you mean 'lm_head'"),
        (
            {"kernel.node.model.layers.1.wanted": "basic"},
            "Gather .*asks for the kernel 'basic', but there is no kernel",
        ),
        ({"strict": "yes"}, "strict is 'yes'.*0, 1"),
        ({"backend": "rocm"}, "backend is 'rocm'"),
    ],
)
def test_bad_rule(tiny_export, options, message):
    with pytest.raises(InputError, match=message):
        explain(tiny_export, options)


@pytest.mark.parametrize(
    "command", [["generate", "--prompt=a"], ["explain"], ["bench"], ["compare"], ["tune"]]
)
def test_cuda_is_refused_with_the_way_to_a_gpu(tiny_export, cli, command):
    assert_refused(cli(*command, tiny_export, "-obackend=cuda"), "CUDA", "export --portable")


def test_only_the_cpus_kernels_are_tuned(tiny_export, cli):
    assert_refused(cli("tune", tiny_export, "-obackend=ascend"), "tune", "backend=ascend")


def test_declined_node_has_a_reason_and_fails_strict(rng):
    case = StockNode("MatMul", {"a": normal(rng, 2, 3), "b": normal(rng, 3, 4)})
    (node,) = explain(case.model)
    assert (node.provider, node.reason) == ("CPUExecutionProvider", "the weight is not a constant")
    with pytest.raises(InputError, match=r"MatMul 'node': strict is set.*not a constant"):
        explain(case.model, {"strict": 1})
    with pytest.raises(InputError, match=r"FusedMatMul 'node': strict is set.*no kernel"):
        explain(StockNode("com.microsoft.FusedMatMul", case.feeds).model, {"strict": 1})


@pytest.mark.parametrize("op_type", ["Attention", "MatMul"])
def test_fp32_node_is_taken_only_on_request(rng, op_type):
    arrays = {name: normal(rng, 1, 2, 8, 8) for name in "qkv"}
    inputs = arrays if op_type == "Attention" else {"q": arrays["q"], "w": normal(rng, 8, 8)}
    case = StockNode(op_type, inputs, ("w",))
    assert "as fast in fp32" in explain(case.model)[0].reason
    assert_close(case.run(**{f"kernel.op.{op_type}": "auto"})[0], case.run_stock()[0], 1e-5)


def test_cpu_ep_rule_leaves_a_stock_node_alone(rng):
    case = StockNode("LayerNormalization", {"x": normal(rng, 2, 8), "w": normal(rng, 8)}, ("w",))
    assert explain(case.model)[0].provider == catlass_ep.get_ep_name()
    assert explain(case.model, {"kernel.op.LayerNormalization": "cpu_ep"})[0].reason == "a rule says cpu_ep"


def test_user_kernel_on_a_stock_node_may_keep_its_inputs(rng):
    kept = []
    register_kernel(
        "Gemm",
        "numpy",
        lambda a, b, **attributes: kept.append(a) or attributes["alpha"] * a.astype(float) @ b,
    )
    a, b = normal(rng, 2, 3, dtype=np.float16), normal(rng, 3, 4, dtype=np.float16)
    (found,) = StockNode("Gemm", {"a": a, "b": b}, ("b",), alpha=2.0).run(**{"kernel.op.Gemm": "numpy"})
    assert_array_equal(found, (2 * a.astype(float) @ b).astype(np.float16), strict=True)
    assert_array_equal(kept, [a])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda *_, **__: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda x, *_, **__: x, "no array for output 1"),
    ],
)
def test_error_in_a_user_kernel_names_the_node(rng, function, message):
    register_kernel("RmsNorm", "broken", function)
    case = OneNode(ops.rms_norm, x=normal(rng, 2, 8), weight=normal(rng, 8))
    with pytest.raises(Exception, match=f"RmsNorm 'node': .*{message}"):
        run_ours(our_session(case.model, {"kernel.op.RmsNorm": "broken"}), case.feeds)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Relu", "a", abs), "op is 'Relu'"),
        (("Gemm", "basic", abs), "built-in"),
        (("Gemm", "a b", abs), "letters"),
        (("Gemm", "a", 1), "function"),
    ],
)
def test_bad_registration(arguments, message):
    with pytest.raises(InputError, match=message):
        register_kernel(*arguments)


def test_explain_fits_thirty_layers_on_one_screen(cli, smollm):
    status, out, _ = cli("explain", smollm("w4a8"))
    assert status == 0 and len(out.splitlines()) <= 24
    assert "model.layers.*.mlp.down_proj 30 QuantLinear auto int8 14.9" in " ".join(out.split())
    assert "there is no kernel for this op: 3 Gather, 1 ScatterND" in out
    assert len(cli("explain", smollm("w4a8"), "--nodes")[1].splitlines()) > 7 * 30


def test_profile_counts_the_work_of_each_node(cli, tiny_export):
    result = json.loads(cli("explain", tiny_export, "--profile", "--prefill", 10, "--json")[1])
    index = [node["name"] for node in result["nodes"]].index("model.layers.0.mlp.down_proj")
    for phase, rows in (("prefill 10", 10), ("decode", 1)):
        measured = result["profile"][phase]
        assert measured["operations"][index] == 2 * rows * 100 * 72
        assert measured["bytes_read"][index] == result["nodes"][index]["packed_bytes"]
        assert measured["node_seconds"][index] > 0


def test_profile_of_any_model_shows_names_as_text(cli, rng, tmp_path):
    case = StockNode("LayerNormalization", {"x": normal(rng, 2, 8), "w": normal(rng, 8)}, ("w",))
    case.model.graph.node[0].name = '[bold]"norm"'
    model = tmp_path / "model.onnx"
    model.write_bytes(case.model.SerializeToString())
    assert cli("explain", model, "--profile")[1].count('[bold]"norm"') == 2
    np.savez(tmp_path / "wrong.npz", y=np.ones(2))
    assert_refused(cli("explain", model, "--profile", "--inputs", tmp_path / "wrong.npz"), "wrong.npz", "'x'")
    assert_refused(cli("explain", model, "--profile", "--inputs", model), ".npz")
    assert_refused(cli("explain", model, "--profile", "--dim", "batch=2"), "no dynamic size 'batch'")


@settings(max_examples=2000)
@given(text("ab*?[]!é", min_size=1, max_size=6), text("ab[]!é", max_size=4))
@example("layers.[1-3]?.*", "layers.21.mlp")
@example("layers.[!1-3]", "layers.2")
def test_a_rules_pattern_matches_as_a_shells_does(pattern, name):
    found = _native.rule_for({f"kernel.node.{pattern}": "basic"}, "", name)
    assert bool(found) == (fnmatch.fnmatchcase(name, pattern) or name == pattern)
