"""Guessing tokens from the earlier text."""

import numpy as np
import pytest
from families import tiny_model
from guessing import check_every_guess, guess_with

from catlass_ep import LLM, _native
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.guesser import Guesser
from catlass_ep.export import export_llm


@pytest.fixture
def runs(monkeypatch):
    """The number of tokens in each run of the graph."""
    sizes, run = [], CacheManager.run
    monkeypatch.setattr(
        CacheManager,
        "run",
        lambda memory, spans, *rest: (
            sizes.append(sum(len(span.tokens) for span in spans.values())) or run(memory, spans, *rest)
        ),
    )
    return sizes


@pytest.fixture(scope="module")
def copies_after(tiny_export):
    """The guesses of a guesser that has learnt nothing, as (token, parent, confidence)."""
    guesser = Guesser({}, LLM(tiny_export)._engine.runner, {})

    def guess(tokens, history=None, allowed=b"", can_branch=True):
        limits = 5, 0.001, can_branch
        return guesser.guess(
            history or _native.History(), tokens, np.zeros(0), [], allowed, limits, (0, 0, 0)
        )

    return guess


def test_copying_grows_surer_with_the_repeat(copies_after):
    text = list(range(40))
    assert not copies_after(text)
    confidences = []
    for length in range(1, 20):
        guesses = copies_after(text + text[:length])
        assert [guess[:2] for guess in guesses] == [(length + index, index - 1) for index in range(5)]
        confidences.append(guesses[0][2])
    assert confidences == sorted(set(confidences)) and confidences[0] < 0.2 and confidences[-1] > 0.9


def test_copies_that_differ_make_a_tree_within_what_a_grammar_allows(copies_after):
    text = [2, 3, 50, 9, 3, 60, 8, 2, 3]
    assert [token for token, parent, _ in copies_after(text) if parent == -1] == [50, 60]
    assert [parent for _, parent, _ in copies_after(text, can_branch=False)] == [-1, 0, 1, 2, 3]
    only_60 = (1 << 60).to_bytes(33, "little")
    assert [token for token, parent, _ in copies_after(text, allowed=only_60) if parent == -1] == [60]


def test_a_high_temperature_makes_guesses_unlikely(tiny_export):
    guesser, text = Guesser({}, LLM(tiny_export)._engine.runner, {}), [1, 2, 3, 4, 1, 2, 3]

    def mean_confidence(temperature):
        trees = (
            guesser.guess(_native.History(), text, np.zeros(0), [], b"", (1, 0, True), (temperature, key, 0))
            for key in range(200)
        )
        return np.mean([tree[0][2] for tree in trees])

    assert mean_confidence(10) < 0.2 < 0.4 < mean_confidence(0.7) < mean_confidence(0)


def test_a_long_copy_is_found_behind_many_short_ones(copies_after):
    quote = [11, 12, 13, 14, 15, 16, 7]
    filler = [token for number in range(100, 250) for token in (7, number)]
    assert copies_after([*quote, 99, *filler, *quote])[0][0] == 99


def test_guessing_leaves_a_history_as_it_was(copies_after, rng):
    text, history = rng.integers(4, size=200).tolist(), _native.History()
    for length in range(1, 200, 3):
        assert copies_after(text[:length], history) == copies_after(text[:length])


def test_what_a_grammar_forces_is_a_sure_guess(tiny_export, runs, monkeypatch):
    check_every_guess(monkeypatch)
    llm, grammar = LLM(tiny_export), 'start: "abcdefghijklmnopqrst" /[0-9]/ "ABCDEFGHIJKLMNOPQRST"'
    expected = llm.generate("Hi", 60, grammar=grammar, speculate=False)
    runs.clear()
    assert llm.generate("Hi", 60, grammar=grammar) == expected and len(expected) == 41 and len(runs) < 7


@pytest.mark.parametrize(
    ("family", "paged"), [("gemma3", False), ("phi3 longrope", False), ("deepseek_v2", True)]
)
@pytest.mark.parametrize("sampling", [{}, {"top_k": 2, "seed": 1}])
def test_any_guesses_leave_the_tokens_as_they_are(family, paged, sampling, tmp_path, monkeypatch, rng, runs):
    llm, prompt = (
        LLM(export_llm(tiny_model(family), tmp_path, method="rtn", paged=paged) / "model.onnx"),
        [5, 6, 7],
    )
    expected = list(llm.stream(prompt, 150, True, speculate=False, **sampling))

    def mostly_right(known):
        truth = expected[len(known) - len(prompt) :][:7]
        return [token if rng.random() < 0.8 else 0 for token in truth]

    guess_with(monkeypatch, mostly_right)
    runs.clear()
    assert list(llm.stream(prompt, 150, True, speculate=True, **sampling)) == expected and len(runs) < 75


def test_a_real_model_quotes_in_few_steps(smollm, runs, monkeypatch):
    check_every_guess(monkeypatch)
    llm, line = (
        LLM(smollm("w8a8")),
        "The quick brown fox jumps over the lazy dog, and then it runs far away.\n",
    )
    expected = llm.generate(line * 3, 60, chat_template=False, stop="never", speculate=False)
    runs.clear()
    assert llm.generate(line * 3, 60, chat_template=False, stop="never") == expected
    assert expected.startswith(line) and len(runs) < 15
