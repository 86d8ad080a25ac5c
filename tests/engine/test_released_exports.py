"""A default export of an earlier release, with its paged graph, gives the results that it gave then."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from catlass_ep import LLM

FOLDER = Path(__file__).parents[1] / "fixtures" / "export_v3_paged"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())


@pytest.fixture(scope="module")
def llm():
    return LLM(FOLDER)


def test_its_logits():
    expected = np.load(FOLDER / "logits.npy")
    found = LLM(FOLDER, {"compute": "fp32"}).logits(list(range(len(expected))))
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
