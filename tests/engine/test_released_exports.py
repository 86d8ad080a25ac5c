"""A default export of an earlier release, with its paged graph, gives the results that it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from guessing import check_every_guess
from numpy.testing import assert_allclose

from catlass_ep import LLM

FOLDER = Path(__file__).parents[1] / "fixtures" / "export_v3_paged"
WITH_GUESSER = FOLDER.with_name("export_v4")
OF_GGUF = FOLDER.with_name("export_v5")
ANSWERS = json.loads((FOLDER / "answers.json").read_text())


@pytest.fixture(scope="module")
def llm():
    return LLM(FOLDER)


@pytest.mark.parametrize("folder", [FOLDER, WITH_GUESSER, OF_GGUF], ids=lambda folder: folder.name)
def test_its_logits(folder):
    expected = np.load(folder / "logits.npy")
    found = LLM(folder, {"compute": "fp32"}).logits(list(range(len(expected))))
    assert_allclose(found, expected, rtol=0, atol=2e-3)


def test_it_runs_a_batch_on_its_paged_graph(llm):
    assert llm._engine.is_paged
    assert llm.generate(list(ANSWERS["batch"]), 6) == list(ANSWERS["batch"].values())


def test_it_holds_a_chat(llm):
    messages = []
    for question, answer in ANSWERS["chat"].items():
        messages.append({"role": "user", "content": question})
        result = llm.chat(messages, max_new_tokens=6)
        assert result.text == answer
        messages.append(result.message)


def test_its_guesser_still_saves_steps(tmp_path, monkeypatch, steps):
    check_every_guess(monkeypatch)
    without = shutil.copytree(WITH_GUESSER, tmp_path / "model", ignore=shutil.ignore_patterns("guesser*"))
    answers, counts = [], []
    for llm in (LLM(without), LLM(WITH_GUESSER)):
        steps.clear()
        answers.append([llm.generate(f"Story {number}", 24, ignore_eos=True) for number in range(8)])
        counts.append(len(steps))
    assert answers[0] == answers[1] and counts[1] < 0.9 * counts[0]
