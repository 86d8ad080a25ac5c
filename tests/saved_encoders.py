"""Tiny models that sentence-transformers saved, and the results that it gave."""

import json
from pathlib import Path

from numpy.testing import assert_allclose

SAVED = Path(__file__).parent / "fixtures" / "sentence_transformers"


def recorded(name):
    return json.loads((SAVED / name / "expected.json").read_text())


def scores_of(name, encoder, prompt_name=None):
    """For each recorded query, the scores of the recorded texts in their own order."""
    record = recorded(name)
    keywords = {"truncate": True, "prompt_name": prompt_name}
    ranks = [encoder.rerank(query, record["texts"], **keywords) for query in record["queries"]]
    return [[entry.score for entry in sorted(ranked)] for ranked in ranks]


def assert_results_of(name, encoder):
    record = recorded(name)
    for prompt_name, expected in record["by_prompt_name"].items():
        if "reranker" in name:
            found = scores_of(name, encoder, prompt_name or None)
        else:
            found = encoder.embed(record["texts"], truncate=True, prompt_name=prompt_name or None)
        assert_allclose(found, expected, rtol=0, atol=2e-5, err_msg=f"prompt {prompt_name!r}")
