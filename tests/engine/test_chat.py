"""LLM.chat and LLM.score, sampling settings, and the batch that all threads share."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from families import tiny_model
from models import answered, edit_json, tiny_llama

from catlass_ep import LLM, InputError
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Sampler
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 400).tolist()
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module", params=["", "model.onnx"], ids=["paged", "contiguous"])
def llm(tiny_export, request):
    return LLM(tiny_export / request.param)


def test_chat_gives_what_generate_does_and_reuses_the_conversation(llm):
    result = llm.chat(said("hello"), max_new_tokens=20, ignore_eos=True)
    assert result.text == llm.generate("hello", 20, ignore_eos=True)
    assert (result.finish, result.completion_tokens) == ("length", 20)
    assert "".join(llm.chat(said("hello"), max_new_tokens=20, ignore_eos=True, stream=True)) == result.text
    later = llm.chat([*said("hello"), result.message, *said("more")], max_new_tokens=1)
    assert later.prompt_tokens > later.cached_tokens >= len("<user: hello\n")


def test_a_stream_can_be_cancelled(llm):
    stream = llm.chat(said("a"), stream=True, ignore_eos=True)
    for _ in stream:
        stream.cancel()
    assert stream.result().finish == "cancelled" and stream.result().completion_tokens < 50
    assert llm.chat(said("a"), max_new_tokens=3, ignore_eos=True).completion_tokens == 3


def test_the_models_own_sampling_is_the_default_of_chat_alone(tiny_checkpoint, tmp_path):
    folder, settings = shutil.copytree(tiny_checkpoint, tmp_path / "copy"), {"temperature": 3.0, "top_k": 9}
    edit_json(folder / "generation_config.json", lambda config: config.update(settings, do_sample=True))
    llm = LLM(export_llm(folder, tmp_path / "out", "none"))
    sampled, greedy = (
        llm.chat(said("a"), max_new_tokens=30, seed=1, **own).text for own in ({}, {"temperature": 0})
    )
    assert llm.generate("a", 30, seed=1, **settings) == sampled != greedy == llm.generate("a", 30)


def test_scores_and_logprobs_follow_the_logits(llm, monkeypatch):
    context, texts, encode = "the start of it " * 12, ["one", "", " and two"], llm._engine.tokenizer.encode
    expected = []
    for ids in (encode(context + text, False) for text in texts):
        logprobs = torch.tensor(llm.logits(ids)).log_softmax(-1)
        expected.append(sum(logprobs[i - 1, ids[i]].item() for i in range(len(context), len(ids))))
    sizes, run = [], CacheManager.run
    monkeypatch.setattr(
        CacheManager,
        "run",
        lambda cache, spans, *rest: sizes.extend(spans.values()) or run(cache, spans, *rest),
    )
    assert llm.score(context, texts) == pytest.approx(expected, abs=1e-4)
    assert sum(len(span.tokens) for span in sizes) <= len(context) + 12
    (first,) = llm.chat(said("a"), max_new_tokens=1, logprobs=3, ignore_eos=True).logprobs
    best = torch.tensor(llm.logits(encode("a"))[-1]).log_softmax(-1).topk(3)
    assert [*first.top] == best.indices.tolist() and first.top[first.token] == first.logprob
    assert [*first.top.values()] == pytest.approx(best.values.tolist(), abs=1e-5)


def test_the_repetition_penalty_is_transformers(tmp_path):
    model, prompt = tiny_llama(), TOKENS[:9]
    settings = transformers.GenerationConfig(max_new_tokens=30, repetition_penalty=1.7, eos_token_id=999)
    engine = LLM(export_llm(model, tmp_path, "none"))._engine
    found = answered(engine, prompt, SamplingParams(30, True, repetition_penalty=1.7)).tokens
    assert found == model.generate(torch.tensor([prompt]), settings)[0, 9:].tolist()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"logit_bias": {2: 9}}, [2] * 5),
        ({"min_p": 0.4, "seed": 0}, [0] * 5),
    ],
)
def test_penalties_bias_and_min_p(settings, expected):
    sampler = Sampler(SamplingParams(**settings))
    assert [sampler.pick(np.array([3, 2, 0.5], np.float32)) for _ in expected] == expected


def test_a_schema_or_a_grammar_holds_a_random_model(llm):
    for seed in range(3):
        result = llm.chat(said("a"), json_schema=SCHEMA, temperature=2, seed=seed)
        assert json.loads(result.text)["city"] in ("Oslo", "Rome") and result.finish == "stop"
    for grammar in ('start: "yes" | "no"', 'root ::= "yes" | "no"'):
        assert llm.generate("a", grammar=grammar) in ("yes", "no")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "nothing"}}, "json_schema cannot be used"),
        ({"grammar": "start: ("}, "grammar cannot be used"),
        ({"logit_bias": {999: 1}}, "token 999"),
        ({"logprobs": 21}, "logprobs is 21"),
        ({"tools": [{"function": {"name": "f"}}]}, "takes no tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"max_tokens": 1}, "max_new_tokens"),
    ],
)
def test_bad_settings(llm, settings, message):
    with pytest.raises(InputError, match=message):
        llm.chat(said("a"), **settings)


def followed(engine, prompt):
    request = engine.request(prompt, SamplingParams(12, True, temperature=1, seed=len(prompt)))
    assert [piece.token for _, piece in engine.follow([request])] == [*request.tokens, None]
    return request


@pytest.mark.parametrize(
    ("family", "paged"), [("qwen3", True), ("qwen3_5", True), ("gemma3", True), ("lfm2", False)]
)
def test_tokens_are_the_same_alone_in_a_crowd_and_with_a_reused_prefix(family, paged, tmp_path, monkeypatch):
    folder = export_llm(tiny_model(family), tmp_path, method="rtn") / ("" if paged else "model.onnx")
    prompts = [[*TOKENS[:300], index, *TOKENS[:index]] for index in range(8)]
    alone = [followed(LLM(folder, prefix_mb=0)._engine, prompt) for prompt in prompts]
    engine = LLM(folder)._engine
    reusing = [followed(engine, prompt) for prompt in prompts]
    # A recurrent state is kept from the second on.
    assert [request.reused for request in reusing[2:]] == [256] * 6
    widths, run = [], CacheManager.run
    monkeypatch.setattr(
        CacheManager, "run", lambda cache, spans, *rest: widths.append(len(spans)) or run(cache, spans, *rest)
    )
    with ThreadPoolExecutor(8) as pool:
        crowd = list(pool.map(lambda prompt: followed(engine, prompt), prompts * 3))
    assert [request.tokens for request in reusing + crowd] == [request.tokens for request in alone] * 4
    assert (max(widths) > 1) == paged


def test_kept_prompts_give_way_to_running_ones_and_to_the_budget(paged_export):
    engine = LLM(paged_export, pool_tokens=512)._engine
    assert [followed(engine, TOKENS[start:]).reused for start in (0, 1, 2, 0, 0)] == [0, 0, 0, 0, 399]
    engine = LLM(paged_export, prefix_mb=1)._engine
    for start in range(14):
        followed(engine, TOKENS[start:])
    assert [followed(engine, TOKENS[start:]).reused > 300 for start in (13, 0)] == [True, False]
