"""Guessing with recurrent layers, whose states cannot forget a token."""

import numpy as np
import pytest
from families import tiny_model
from guessing import check_every_guess, guess_with
from models import answered
from numpy.testing import assert_array_equal

from catlass_ep import LLM, InputError, kernels
from catlass_ep._engine.bindings import PlanBinding
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.step import ROOT, Span
from catlass_ep.export import _finishing, export_llm

PROMPT = [(7 * index) % 250 for index in range(20)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export_llm(tiny_model("qwen3_5"), tmp_path_factory.mktemp("qwen"), method="rtn")


def guess_two_right_and_one_wrong(monkeypatch, texts):
    def guess(known):
        text = next(text for text in texts if text[: len(known)] == known)
        right = text[len(known) : len(known) + 3]
        return [*right[:2], (right[-1] + 1) % 250]

    guess_with(monkeypatch, guess)


@pytest.mark.parametrize("options", [{}, {"pool": "onnxruntime"}, {"kernel.op.CausalConv": "cpu_ep"}])
def test_a_wrong_guess_costs_no_token_a_second_run(folder, options, monkeypatch, steps):
    engine = LLM(folder, options)._engine
    prompts = [PROMPT[:3], PROMPT[5:], PROMPT[9:12]]
    lengths = [31, 13, 22]  # the batch changes while others have accepted guesses
    plain = [
        answered(engine, prompt, SamplingParams(length, True, speculate=False), owner=None)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    guess_two_right_and_one_wrong(monkeypatch, [request.prompt + request.tokens for request in plain])
    requests = [
        engine.request(prompt, SamplingParams(length, True), owner=None)
        for prompt, length in zip(prompts, lengths, strict=True)
    ]
    steps.clear()
    list(engine.follow(requests))
    assert [request.tokens for request in requests] == [request.tokens for request in plain]
    assert len(steps) == 11
    assert all(len(span.tokens) == span.guesses + 1 for spans in steps[1:] for span in spans)


def test_a_later_prompt_goes_on_from_accepted_guesses(folder, monkeypatch):
    plain = LLM(folder, prefix_mb=0)
    text = PROMPT + list(plain.stream(PROMPT, 12, True, speculate=False))
    guess_two_right_and_one_wrong(monkeypatch, [text])
    engine = LLM(folder)._engine
    answered(engine, PROMPT, SamplingParams(10, True))
    for prompt in ([*text[:30], 3], [*text[:30], 4]):
        request = answered(engine, prompt, SamplingParams(5, True, speculate=False))
        assert request.reused == 29
        assert request.tokens == list(plain.stream(prompt, 5, True, speculate=False))


def test_the_slots_grow_and_a_failed_run_leaves_no_way_back_among_them(folder, monkeypatch):
    engine = LLM(folder)._engine
    manager = CacheManager(engine.runner, 1)
    cache = manager.allocate(100, 100)

    def run(tokens, guesses):
        end = cache.length + len(tokens)
        return manager.run({cache: Span(tokens, end, cache.pages, 1, end, guesses=guesses)})["logits"][
            0
        ].copy()

    tokens = PROMPT * 3
    run(tokens[:6], 3)
    manager.roll_back(cache, 5)
    assert_array_equal(run(tokens[5:35], 29), engine.forward(tokens[:35])[-1])
    manager.roll_back(cache, 30)
    assert cache.length == 30
    monkeypatch.setattr(PlanBinding, "run", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run([1], 0)
    assert cache.length == 0


def test_guessing_is_on_by_default_only_where_it_is_cheap(folder, tmp_path, monkeypatch, steps):
    check_every_guess(monkeypatch)
    monkeypatch.setattr(_finishing, "add_step_io", lambda *_: None)  # as before there were optional inputs
    older = export_llm(tiny_model("qwen3_5"), tmp_path, method="rtn")
    for path, speculate, guesses in [(folder, None, True), (older, None, False), (older, True, True)]:
        steps.clear()
        params = SamplingParams(12, True, speculate=speculate, logit_bias={5: 100})
        assert answered(LLM(path)._engine, [5] * 8, params).tokens == [5] * 12
        assert any(span.guesses for spans in steps for span in spans) == guesses


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"guess_counts": [4]}, r"guess_counts\[0\] is 4, but the sequence has 3 new tokens"),
        ({"guess_counts": [3]}, "past_guesses has 2 slots"),
        ({"guess_counts": [1, 1]}, r"guess_counts has shape \[2\], but needs \[1\] or \[0\]"),
        ({"parents": [ROOT, ROOT, 1]}, "parents holds -1 for new token 1 .* only guesses can branch"),
        ({"parents": [ROOT, 0, 2]}, "parents holds 2 for new token 2"),
        ({"accepted": [[0, 2]]}, "accepted holds 2"),
        ({"accepted": [[0]]}, r"accepted has shape \[1, 1\]"),
        ({"past_guesses": np.zeros((1, 2, 5), np.float32)}, r"needs \[1 or 0, slots, 4\]"),
        ({"accepted": None}, "go together"),
    ],
)
def test_wrong_guess_inputs_are_named(changes, words):
    floats = {"x": (3, 4), "weight": (2, 4), "past": (1, 1, 4), "past_guesses": (1, 2, 4)}
    inputs = {name: np.zeros(shape, np.float32) for name, shape in floats.items()}
    inputs |= {"q_lens": [3], "parents": [ROOT, 0, 0], "guess_counts": [2], "accepted": [[0, 1]]}
    assert len(kernels.causal_conv(**inputs)) == 3
    with pytest.raises(InputError, match=words):
        kernels.causal_conv(**inputs | changes)
