"""Guessing tokens from the earlier text."""

import pytest
from families import tiny_model
from guessing import check_every_guess, guess_with

from catlass_ep import LLM
from catlass_ep._engine.cache import CacheManager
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
