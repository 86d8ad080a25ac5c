"""Decode steps that run as one native plan."""

import json
import shutil

import numpy as np
import onnx
import pytest
from families import FAMILIES, LONG_AFTER, tiny_model
from numpy.testing import assert_array_equal

from catlass_ep import LLM, InputError, explain, register_kernel
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.step import Span
from catlass_ep._provider.session import node_records
from catlass_ep.export import export_llm
from catlass_ep.export._quantize.schemes import _SCHEMES


def steps(llm, tokens, sizes, is_announced=True):
    """The logits of runs of these sizes after the first, and their cache."""
    cache, rows = CacheManager(llm._engine.runner, 8), []
    place = cache.allocate(len(tokens), len(tokens))
    for size in sizes:
        end = place.length + size
        span = Span(tokens[place.length : end], end, place.pages, size, len(tokens) if is_announced else 0)
        rows.append(cache.run({place: span})["logits"].copy())
    return np.concatenate(rows[1:]), cache


def assert_planned_like_onnxruntime(folder, monkeypatch):
    llm, tokens = LLM(folder), list(range(200))
    sizes = [120, 1, 1, 7, 1, 32, 1]
    planned, cache = steps(llm, tokens, sizes)
    assert cache.plan.counts()["runs"] == len(sizes) - 1
    assert {node.runs for node in node_records(llm._engine.session) if node.kernel} == {len(sizes)}
    monkeypatch.setattr(Runner, "may_plan", False)
    assert_array_equal(planned, steps(llm, tokens, sizes)[0])


@pytest.mark.parametrize("quant", ["rotated", "none"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gets_a_plan_with_the_bits_of_onnxruntime(family, quant, tmp_path, monkeypatch):
    method = {} if quant == "none" else {"method": "rtn"}
    assert_planned_like_onnxruntime(export_llm(tiny_model(family), tmp_path, quant, **method), monkeypatch)


@pytest.mark.parametrize("quant", [name for name in _SCHEMES if name not in ("rotated", "none")])
def test_every_quant_gets_a_plan(quant, tmp_path, monkeypatch):
    folder = export_llm(tiny_model("qwen3_5_moe"), tmp_path, quant, method="rtn")
    assert_planned_like_onnxruntime(folder, monkeypatch)


def test_a_plan_raises_the_error_of_a_stock_node(tmp_path):
    llm = LLM(export_llm(tiny_model("phi3 longrope"), tmp_path, "none"))
    with pytest.raises(InputError, match=r"Gather '.*(stale|again|cache).*out of data bounds"):
        steps(llm, list(range(50)), [LONG_AFTER, 1], is_announced=False)


def test_explain_says_why_a_graph_has_no_plan(tiny_export, paged_export, tmp_path, cli):
    assert explain(tiny_export).step_plan and not explain(tiny_export).step_plan_reason
    assert "Decode steps run as a step plan" in cli("explain", tiny_export)[1]
    assert "no input block_table" in explain(tiny_export / "model.onnx").step_plan_reason
    for options in ({"pool": "onnxruntime"}, {"kernel.op.RmsNorm": "cpu_ep"}):
        assert "needs pool=own" in explain(tiny_export, options).step_plan_reason

    edited = shutil.copytree(paged_export, tmp_path / "edited")
    model = onnx.load(edited / "model.onnx", load_external_data=False)
    next(node for node in model.graph.node if "logits" in node.output).output[0] = "raw"
    model.graph.node.append(onnx.helper.make_node("Softsign", ["raw"], ["logits"], "squash"))
    onnx.save(model, edited / "model.onnx")
    reason = "only onnxruntime can run Softsign 'squash'"
    assert f"No step plan: {reason}" in cli("explain", edited)[1]
    result = json.loads(cli("explain", edited, "--json")[1])
    assert (result["step_plan"], result["step_plan_reason"]) == (False, reason)
    llm = LLM(edited)
    rows, cache = steps(llm, list(range(9)), [5, 1, 1])
    assert cache.plan is None
    assert_array_equal(rows, llm.logits(range(7))[5:])


def test_a_plan_runs_the_kernels_that_rules_choose_and_names_a_failing_node(tiny_export):
    calls = []

    def counted(x, weight, residual=None, *, epsilon):
        calls.append(len(x))
        if len(calls) == 4:
            raise ValueError("enough")
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * weight

    register_kernel("RmsNorm", "counted", counted)
    llm = LLM(tiny_export, {"kernel.node.model.norm": "counted"})
    assert steps(llm, list(range(9)), [5, 1, 2])[1].plan.counts()["runs"] == 2 and calls == [5, 1, 2]
    with pytest.raises(InputError, match=r"paged-\w+\.onnx: RmsNorm 'model\.norm': ValueError: enough"):
        steps(llm, [1], [1])
