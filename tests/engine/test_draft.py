"""Guessing tokens with a smaller model."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from families import tiny_model
from guessing import check_every_guess, guess_with
from models import assert_refused, edit_json, tiny_llama

from catlass_ep import LLM, InputError
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.proposers.draft import Draft
from catlass_ep._engine.proposers.guesser_proposer import GuesserProposer
from catlass_ep._engine.proposers.model_proposer import MAX_NEW_TOKENS, MAX_PASS_GUESSES
from catlass_ep._engine.proposers.pass_costs import PassCosts
from catlass_ep._engine.proposers.speculator import Speculator
from catlass_ep.export import export_llm


@pytest.fixture
def eager(monkeypatch):
    """A tiny draft saves no time, so the clock is overruled."""
    check_every_guess(monkeypatch)


@pytest.fixture
def runs(monkeypatch):
    """For each folder, the number of tokens in each run of its graph."""
    sizes, run = {}, CacheManager.run

    def counted(cache, spans, *rest):
        sizes.setdefault(cache._runner.folder.path, []).append(sum(len(own.tokens) for own in spans.values()))
        return run(cache, spans, *rest)

    monkeypatch.setattr(CacheManager, "run", counted)
    return sizes


@pytest.mark.parametrize("family", ["qwen2", "gemma3", "phi3 longrope", "qwen3_5"])
def test_a_rough_copy_as_draft_gives_the_same_tokens_in_fewer_steps(family, tmp_path, eager, runs):
    model, draft = (export_llm(tiny_model(family), tmp_path / q, q, method="rtn") for q in ("none", "w8a8"))
    plain, drafted = LLM(model), LLM(model, draft=draft)
    for sampling in ({}, {"top_k": 3, "seed": 1}, {"temperature": 0.2, "seed": 2}):
        expected = list(plain.stream([5, 6, 7], 140, True, speculate=False, **sampling))
        runs.clear()
        assert list(drafted.stream([5, 6, 7], 140, True, **sampling)) == expected
        assert len(runs[model]) < 90 and len(runs[draft]) > 10


def test_a_draft_proposes_trees_and_corrects_earlier_guesses(tiny_export, tmp_path, monkeypatch, runs):
    """The draft is the model itself. An earlier proposer knows two tokens, so one pass gives a third."""
    draft = shutil.copytree(tiny_export, tmp_path / "draft")
    expected = list(LLM(tiny_export).stream([1, 2], 41, True, speculate=False))
    guess_with(monkeypatch, lambda known: expected[len(known) - 2 :][:2])
    best_pass = Draft._best_pass
    monkeypatch.setattr(PassCosts, "needs_trial", False)
    monkeypatch.setattr(
        Draft,
        "_best_pass",
        lambda self, growth, room: None if growth.depths else best_pass(self, growth, room),
    )
    runs.clear()
    assert list(LLM(tiny_export, draft=draft).stream([1, 2], 41, True)) == expected
    assert len(runs[tiny_export]) <= 12 and len(runs[draft]) < len(runs[tiny_export])
    assert max(runs[tiny_export]) > 4


def test_a_draft_without_trees_proposes_chains(tmp_path, eager, runs):
    model = export_llm(tiny_model("qwen3_5"), tmp_path / "model", method="rtn")
    draft = shutil.copytree(model, tmp_path / "draft")
    expected = list(LLM(model).stream([5, 6, 7], 40, True, speculate=False))
    runs.clear()
    assert list(LLM(model, draft=draft / "model.onnx").stream([5, 6, 7], 40, True)) == expected
    assert len(runs[model]) < 20


def test_a_draft_that_takes_one_token_in_a_run(tmp_path, eager, runs):
    model = Path(__file__).parents[1] / "fixtures" / "optimum"
    draft = shutil.copytree(model, tmp_path / "draft")
    expected = list(LLM(model).stream([5, 6, 7], 20, True, speculate=False))
    runs.clear()
    assert list(LLM(model, draft=draft / "merged.onnx").stream([5, 6, 7], 20, True)) == expected
    assert len(runs[model]) < 12 and set(runs[draft][1:]) == {1}


def test_a_slow_first_pass_is_forgotten_and_a_dear_draft_is_tried_again():
    costs = PassCosts()
    for seconds in (5, 1, 0.01, 3):
        assert costs.needs_trial
        costs.time_pass(1, seconds)
    assert costs.seconds(1) == pytest.approx(0.01) and costs.seconds(8) > 0.011
    for _ in range(33):
        assert not costs.needs_trial
        costs.start_step()
    assert costs.needs_trial


def test_reading_a_prompt_is_no_cost_of_guessing(tiny_export, tmp_path, eager, monkeypatch):
    """Or guessing would rest after each chunk of a long prompt. Here the reading seems to take an hour."""
    hours = []
    prepare = Draft._prepare
    clock = time.perf_counter
    costs = []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 3600 * len(hours))
    monkeypatch.setattr(Draft, "_prepare", lambda *arguments: hours.append(1) or prepare(*arguments))
    monkeypatch.setattr(
        Speculator, "learn", lambda self, *_: costs.extend(a.cost for a in self._attempts.values())
    )
    list(LLM(tiny_export, draft=tiny_export).stream([1, 2], 9, True))
    assert hours and 0 < max(costs) < 1000


def test_a_draft_that_is_always_wrong_is_soon_left_out(tiny_export, tmp_path, monkeypatch, runs):
    """A pass costs a fifth of a token. Each sequence finds out by itself that this does not pay."""
    draft = export_llm(tiny_llama(num_hidden_layers=1), tmp_path, method="rtn")
    check_every_guess(monkeypatch)
    time_pass = PassCosts.time_pass
    monkeypatch.setattr(PassCosts, "time_pass", lambda costs, rows, _: time_pass(costs, rows, 2e5))
    monkeypatch.setattr(GuesserProposer, "propose", lambda *_: None)
    llm = LLM(tiny_export, draft=draft)
    for prompt in ([1, 2], [3, 4]):
        runs.clear()
        list(llm.stream(prompt, 120, True))
        assert 5 < len(runs[draft]) < 50


def test_a_useless_draft_changes_nothing_and_speculate_turns_it_off(tiny_export, tmp_path, eager, runs):
    draft = export_llm(tiny_llama(num_hidden_layers=1, max_position_embeddings=30), tmp_path, method="rtn")
    llm = LLM(tiny_export, draft=draft / "model.onnx")
    expected = list(llm.stream([1, 2], 60, True, speculate=False))
    assert draft not in runs
    assert list(llm.stream([1, 2], 60, True)) == expected and len(runs[draft]) > 20


def test_threads_share_a_draft_and_a_later_turn_reuses_its_cache(tiny_export, tmp_path, eager, runs):
    draft = shutil.copytree(tiny_export, tmp_path / "draft")
    prompts, llm = [f"Story {n} " * 9 for n in range(7)], LLM(tiny_export, draft=draft)
    expected = LLM(tiny_export).generate(prompts, 40, speculate=False, ignore_eos=True)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda text: llm.generate(text, 40, ignore_eos=True), prompts)) == expected
    runs.clear()
    assert llm.generate(prompts[-1], 40, ignore_eos=True) == expected[-1]
    assert max(runs[draft]) <= MAX_NEW_TOKENS + MAX_PASS_GUESSES < len(prompts[-1])


def test_a_draft_with_other_tokens_is_refused(tiny_export, tmp_path, cli):
    other = export_llm(tiny_llama(vocab_size=300), tmp_path / "other", method="rtn")
    with pytest.raises(InputError, match="the model has 258 tokens, and the draft 300"):
        LLM(tiny_export, draft=other)
    swapped = shutil.copytree(tiny_export, tmp_path / "swapped")
    edit_json(
        swapped / "tokenizer.json",
        lambda file: (ids := file["model"]["vocab"]).update(a=ids["b"], b=ids["a"]),
    )
    assert_refused(cli("generate", tiny_export, "-p", "Hi", "--draft", swapped), "swapped", "the token 'a'")
    assert_refused(
        cli("generate", tiny_export, "--prompts", "p.txt", "--draft", swapped), "--draft cannot go"
    )
    with pytest.raises(InputError, match="draft is a bool"):
        LLM(tiny_export, draft=True)


def test_the_command_takes_a_draft(tiny_export, tmp_path, cli, eager, runs):
    draft, command = (
        shutil.copytree(tiny_export, tmp_path / "draft"),
        ["generate", tiny_export, "-p", "Hi", "-n", 20],
    )
    assert cli(*command, "--draft", draft)[:2] == cli(*command, "--no-speculate")[:2] and runs[draft]
