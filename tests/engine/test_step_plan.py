"""Decode steps that run as one native plan, and the screen that their output layer may use."""

import functools
from unittest import mock

import numpy as np
import pytest
from families import tiny_model
from models import tiny_llama
from numpy.testing import assert_array_equal

from catlass_ep import LLM, InputError, register_kernel
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import Runner, Span
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops._formats.rotated import Rotated
from catlass_ep.export import export_llm
from catlass_ep.export._quantize.schemes import Scheme


def steps(llm, tokens, sizes, only_largest=False):
    """The logits of runs of these sizes after the first, and their cache."""
    cache, rows = Cache(llm._engine.runner, 8), []
    place = cache.allocate(len(tokens), len(tokens))
    for size in sizes:
        end = place.length + size
        span = Span(tokens[place.length : end], end, place.pages, size, end)
        rows.append(cache.run({place: span}, only_largest))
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


@pytest.mark.parametrize("bits", [5, 8])
def test_a_screen_finds_the_largest_logit_exactly(isa, bits, rng, wide_export):
    llm, tokens = LLM(wide_export(bits), {"isa": isa}), rng.integers(0, 40001, 60).tolist()
    sizes = [2, *[1] * 20, 2, 2, *[1] * 20]
    exact, screened = (steps(llm, tokens, sizes, flag)[0] for flag in (False, True))
    assert_array_equal(screened.argmax(axis=1), exact.argmax(axis=1))
    assert_array_equal(screened.max(axis=1), exact.max(axis=1))
    estimated = screened != exact
    assert 0.3 < estimated.mean() < 1 and (screened - exact)[estimated].std() < 0.22 * exact.std()


def test_a_screen_sits_out_after_it_has_saved_nothing(rng, tmp_path):
    model = tiny_llama(vocab_size=40001, hidden_size=192, num_hidden_layers=1)
    # Where all tokens are nearly level, each of them must be scored exactly too.
    table = model.lm_head.weight.data
    table[:] = table[0] + 1e-3 * table
    with mock.patch("catlass_ep.export._llm.scheme_of", lambda *_: Scheme(Rotated(4), table=Rotated(8))):
        folder = export_llm(model, tmp_path, method="rtn")
    plans = (steps(LLM(folder, threads=2), [1] * count, [1] * count, True)[1].plan for count in range(2, 11))
    barriers = [plan.counts()["barriers"] for plan in plans]
    screened, *resting, again = np.diff(barriers)[3:]
    assert screened == again and resting == [screened - 1] * 3


def test_only_plain_greedy_requests_meet_the_screen(wide_export, monkeypatch):
    llm, flags, run = LLM(wide_export(8)), [], Cache.run
    monkeypatch.setattr(
        Cache, "run", lambda cache, spans, flag=False: flags.append(flag) or run(cache, spans, flag)
    )

    def is_screened(**settings):
        flags.clear()
        list(llm._engine.stream(llm._engine.request([1, 2], SamplingParams(3, True, **settings))))
        return any(flags)

    others = [{"temperature": 1}, {"logprobs": 0}, {"logit_bias": {7: 1}}, {"repetition_penalty": 2}]
    assert is_screened() and not any(
        is_screened(**settings) for settings in [*others, {"presence_penalty": 1}]
    )


def export_with_a_screen(folder, bits):
    """A tiny model, but with an output layer that is large enough for a screen."""
    model = tiny_llama(vocab_size=40001, hidden_size=192, num_hidden_layers=1)
    with mock.patch("catlass_ep.export._llm.scheme_of", lambda *_: Scheme(Rotated(4), table=Rotated(bits))):
        return export_llm(model, folder, method="rtn")


@pytest.fixture(scope="module")
def wide_export(tmp_path_factory):
    return functools.cache(lambda bits: export_with_a_screen(tmp_path_factory.mktemp("wide"), bits))
