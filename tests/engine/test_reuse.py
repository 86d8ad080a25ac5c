"""Conversations reuse nearly all of their cache, but nobody can read a prompt out of it."""

import io
import json
import shutil
import sys

import numpy as np
import pytest
from families import tiny_model
from guessing import check_every_guess
from models import answered, in_order_of_ending
from replies import said, save_tokenizer, scripted

from catlass_ep import LLM
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.states import window
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 250, 600).tolist()
SECRET = TOKENS[:200]
WRONG = 251
PARAMS = SamplingParams(12, True, speculate=False)


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5", "gemma3"])
def export(request, tmp_path_factory):
    return export_llm(tiny_model(request.param), tmp_path_factory.mktemp("reuse"), method="rtn")


@pytest.fixture(params=["", "model.onnx"], ids=["paged", "contiguous"])
def engine(export, request):
    return LLM(export / request.param, threads=1)._engine


def sizes_of(steps):
    return [[len(span.tokens) for span in spans] for spans in steps]


@pytest.mark.parametrize("known", [1, 60, 150, 198, 203], ids=lambda known: f"after {known}")
def test_a_right_guess_of_a_token_looks_like_a_wrong_one(engine, steps, known):
    """Neither the counts nor the steps differ, also for later tries, which meet the first's snapshots."""
    seen = []
    for owner, is_right in [("one", True), ("other", False)]:
        victim = answered(engine, SECRET, PARAMS, owner=owner, scored_from=1)
        text = SECRET + victim.tokens
        guess = [*text[:known], text[known] if is_right else WRONG]
        steps.clear()
        tries = [answered(engine, [*guess, WRONG + n], SamplingParams(1), owner=owner) for n in range(3)]
        seen.append(([request.reused for request in tries], sizes_of(steps)))
    assert seen[0] == seen[1]


def test_an_answer_cannot_be_followed_as_it_grows(export):
    engine = LLM(export, threads=1)._engine
    victim = engine.request(SECRET, PARAMS)
    pieces = engine.follow([victim], steps_ahead=1)
    so_far = [next(pieces)[1].token for _ in range(5)]
    assert answered(engine, [*SECRET, *so_far, WRONG], PARAMS).reused in (128, len(SECRET))


def test_no_cache_crosses_owners(engine):
    owners = ["one", "other", "other", None, None, ""]
    requests = [answered(engine, TOKENS[:300], PARAMS, owner=owner, history_length=256) for owner in owners]
    assert [request.reused >= 256 for request in requests] == [False, False, True, False, False, False]
    assert sum(request.reused for request in requests) == requests[2].reused


def test_no_running_cache_crosses_owners(export):
    engine = LLM(export, threads=1)._engine
    pieces = engine.follow([engine.request(TOKENS[:256], PARAMS, owner="one")], steps_ahead=1)
    next(pieces)
    assert [answered(engine, TOKENS[:300], PARAMS, owner=x).reused for x in ("other", "one")] == [0, 256]


def test_a_suspended_request_does_not_count_its_own_cache_as_reused(export, steps):
    engine = LLM(export, threads=1, pool_tokens=4 * 128)._engine
    requests = [engine.request(TOKENS[n : n + 100], SamplingParams(300, True)) for n in range(2)]
    in_order_of_ending(engine, requests)
    assert max(map(len, steps)) == 2 and [request.reused for request in requests] == [0, 0]


def test_a_conversation_that_drops_its_reasoning_reuses_its_history(engine, monkeypatch):
    monkeypatch.setattr(window, "_SPARE_TOKENS", 0)
    history = TOKENS[:270]
    opened_thought = [WRONG, WRONG]
    reused = []
    for turn in range(3):
        prompt = history + opened_thought
        request = answered(engine, prompt, SamplingParams(150, True), history_length=len(history))
        assert request.tokens == answered(engine, prompt, request.params, owner=None).tokens
        reused.append(request.reused)
        history = history + request.tokens[-5:] + TOKENS[turn : turn + 15]
    assert reused == [0, 270, 290]


# As Qwen3.5's, it opens a thought for the next turn, and drops those of earlier turns.
THINKING = (
    "{% for m in messages %}<s>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}</s>\n{% endfor %}{% if add_generation_prompt %}<s>assistant\n<think>\n{% endif %}"
)
THOUGHTFUL_REPLY = "Let me see.\n</think>\n\nBlue."


@pytest.fixture(scope="module")
def thinking_hybrid(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("thinking")
    save_tokenizer(checkpoint, THINKING)
    tiny_model("qwen3_5", vocab_size=300).save_pretrained(checkpoint)
    return export_llm(checkpoint, checkpoint / "out", method="rtn")


@pytest.mark.parametrize("graph", ["", "model.onnx"])
def test_a_hybrid_model_that_reasons_reuses_all_of_its_first_turns_messages(thinking_hybrid, graph):
    llm = LLM(thinking_hybrid / graph, threads=1)
    messages = said("What colour is the sky? " * 15)
    with scripted(llm, THOUGHTFUL_REPLY):
        first = llm.chat(messages)
    second = llm.chat([*messages, first.message, *said("Why?")], max_new_tokens=1)
    assert (first.reasoning, first.text) == ("Let me see.", "Blue.")
    assert second.cached_tokens == first.prompt_tokens - len("<assistant\n<\n")


def test_the_command_keeps_reasoning_out_of_the_answer_and_the_history(thinking_hybrid, cli, monkeypatch):
    def chat(*flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Colour?\nWhy?\n")))
        with scripted(LLM(thinking_hybrid), THOUGHTFUL_REPLY):
            return cli("generate", thinking_hybrid, "--chat", *flags)

    status, out, err = chat()
    assert (status, out) == (0, "Blue.\n\n") and err.startswith("Let me see.\n")
    first, second = map(json.loads, chat("--json")[1].splitlines())
    assert (first["reasoning"], first["text"]) == ("Let me see.", "Blue.")
    assert second["prompt_tokens"] - first["prompt_tokens"] == len("<assistant\nBlue.>\n<user\nWhy?>\n")
    assert second["cached_tokens"] == len("<user\nColour?>\n")


def test_a_conversation_reuses_its_last_answer_even_past_prefix_mb(tmp_path):
    folder = export_llm(tiny_model("qwen3", head_dim=1024), tmp_path, method="rtn")
    engine = LLM(folder, threads=1, prefix_mb=1)._engine
    assert engine.runner.bytes_per_token * len(SECRET) > 1e6
    first = answered(engine, SECRET, PARAMS)
    assert answered(engine, [*SECRET, *first.tokens, 1], PARAMS).reused == len(SECRET) + 11


def test_a_draft_reuses_its_cache_by_the_same_rule(tiny_export, tmp_path, monkeypatch):
    draft = shutil.copytree(tiny_export, tmp_path / "draft")
    engine = LLM(tiny_export, threads=1, draft=draft)._engine
    starts = []
    run = CacheManager.run

    def recorded(cache, spans, *rest):
        if cache._runner.folder.path == draft:
            starts.extend(place.length for place in spans)
        return run(cache, spans, *rest)

    def draft_reuses(prompt, owner):
        answered(engine, SECRET, SamplingParams(4, True))
        starts.clear()
        answered(engine, prompt, SamplingParams(4, True), owner=owner)
        return starts[0]

    monkeypatch.setattr(CacheManager, "run", recorded)
    check_every_guess(monkeypatch)
    assert draft_reuses([*SECRET[:150], WRONG], "") == 128
    assert draft_reuses([*SECRET, WRONG], "") == len(SECRET)
    assert draft_reuses([*SECRET, WRONG], "other") == 0


def test_the_templates_own_opening_is_reused_and_no_word_after_it(tiny_export, tmp_path):
    folder = shutil.copytree(tiny_export, tmp_path / "copy")
    opening = "<s>system: You are a helpful model.<s>user:"
    (folder / "chat_template.jinja").write_text(opening + " {{ messages[0].content }}<s>")
    llm = LLM(folder, threads=1)
    reused = [
        llm.chat(said(text), max_new_tokens=1).cached_tokens for text in ("My PIN is 12", "My PIN is 13")
    ]
    assert reused == [0, len(llm._engine.tokenizer.encode_continuation(opening))]
