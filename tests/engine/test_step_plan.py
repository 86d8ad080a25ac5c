"""Decode steps that run as one native plan."""

import numpy as np
import pytest
from families import tiny_model
from numpy.testing import assert_array_equal

from catlass_ep import LLM, InputError, register_kernel
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.step import Span
from catlass_ep._provider.session import node_records
from catlass_ep.export import export_llm


def steps(llm, tokens, sizes):
    """The logits of runs of these sizes after the first, and their cache."""
    cache, rows = CacheManager(llm._engine.runner, 8), []
    place = cache.allocate(len(tokens), len(tokens))
    for size in sizes:
        end = place.length + size
        span = Span(tokens[place.length : end], end, place.pages, size, end)
        rows.append(cache.run({place: span})["logits"])
    return np.concatenate(rows[1:]), cache


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "granitemoe", "qwen3_5", "lfm2"])
def test_a_plan_gives_the_bits_of_onnxruntime(family, tmp_path, monkeypatch):
    llm, tokens = LLM(export_llm(tiny_model(family), tmp_path, method="rtn")), list(range(200))
    sizes = [120, 1, 1, 7, 1, 32, 1]
    planned, cache = steps(llm, tokens, sizes)
    assert cache.plan.counts()["runs"] == len(sizes) - 1
    assert {node.runs for node in node_records(llm._engine.session) if node.kernel} == {len(sizes)}
    monkeypatch.setattr(Runner, "may_plan", False)
    assert_array_equal(planned, steps(llm, tokens, sizes)[0])


def test_a_graph_with_another_providers_node_runs_without_a_plan(tmp_path):
    llm = LLM(export_llm(tiny_model("gemma2"), tmp_path, method="rtn"))
    rows, cache = steps(llm, list(range(9)), [5, 1, 1])
    assert cache.plan.refusal == "only onnxruntime can compute 'logits.tanh.y'"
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
