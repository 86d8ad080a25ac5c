import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from models import edit_json, save_tiny_llama

from catlass_ep import LLM, InputError
from catlass_ep._engine.answer import Answer
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Sampler
from catlass_ep.export import export_llm


@pytest.fixture(scope="module")
def llm(tiny_export):
    return LLM(tiny_export)


@pytest.fixture
def folder(tiny_export, tmp_path):
    return Path(shutil.copytree(tiny_export, tmp_path / "copy"))


def test_stream_follows_the_logits_across_prefill_chunks(llm):
    prompt = [index % 256 for index in range(600)]
    tokens = list(llm.stream(prompt, 8, ignore_eos=True))
    assert llm.logits(prompt + tokens[:-1])[-8:].argmax(axis=1).tolist() == tokens


def test_stop_token_ends_the_stream(llm, folder):
    settings = {"temperature": 2.0, "seed": 0}
    tokens = list(llm.stream([5], 12, ignore_eos=True, **settings))
    edit_json(
        folder / "genai_config.json", lambda config: config["model"].update(eos_token_id=[999, tokens[6]])
    )
    assert list(LLM(folder).stream([5], 12, **settings)) == tokens[: tokens.index(tokens[6])]
    assert list(LLM(folder).stream([5], 12, ignore_eos=True, **settings)) == tokens


def test_stream_ends_when_the_context_is_full(llm):
    assert len(list(llm.stream([1] * 698, 10**12, ignore_eos=True))) == 3
    assert list(llm.stream([1], 0)) == []


def test_an_open_model_keeps_what_it_opened(llm, folder, tmp_path, monkeypatch):
    def everything(model):
        chat = model.chat([{"role": "user", "content": "hi"}], max_new_tokens=9)
        return model.generate("hi", 9), model.generate("hi", grammar='start: "yes" | "no"'), chat.text

    monkeypatch.chdir(tmp_path)
    opened = [LLM(folder.name), LLM(f"{folder.name}/model.onnx", draft=folder.name)]
    other = save_tiny_llama(tmp_path / "other")
    edit_json(other / "tokenizer_config.json", lambda config: config.update(chat_template="{{ messages }}"))
    edit_json(
        other / "tokenizer.json", lambda file: (ids := file["model"]["vocab"]).update(h=ids["i"], i=ids["h"])
    )
    export_llm(other, folder, "w4a8", method="rtn")
    monkeypatch.chdir(other)
    assert everything(opened[0]) == everything(llm) != everything(LLM(folder))
    shutil.rmtree(folder)
    assert opened[1].generate("hi", 9) == LLM(llm._engine.folder.path / "model.onnx").generate("hi", 9)


CAPPED_CHAT = """
import os, resource, sys, catlass_ep
llm = catlass_ep.LLM(sys.argv[1], threads=1)
in_use = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_AS, (in_use + (400 << 20), resource.RLIM_INFINITY))
result = llm.chat([{"role": "user", "content": "hi"}], grammar='start: "yes"')
print(result.text, llm._engine.longest * llm._engine.runner.bytes_per_token >> 20)
"""


@pytest.mark.memory
def test_under_a_limit_on_address_space_the_default_cache_is_smaller(tiny_checkpoint, tmp_path):
    checkpoint = shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint")
    edit_json(checkpoint / "config.json", lambda config: config.update(max_position_embeddings=1 << 24))
    folder = export_llm(checkpoint, tmp_path / "out", method="rtn")
    for graph in (folder, folder / "model.onnx"):
        text, megabytes = subprocess.check_output([sys.executable, "-c", CAPPED_CHAT, graph]).split()
        assert text == b"yes" and 50 < int(megabytes) <= 400 / 3


def test_seed_decides_the_sample(llm):
    texts = [llm.generate("hello", 20, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_list_and_threads_give_what_each_prompt_gives_alone(llm):
    prompts = ["one", "a second prompt", "три"] * 3
    alone = [llm.generate(prompt, 12) for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert (
            llm.generate(prompts, 12)
            == list(pool.map(lambda prompt: llm.generate(prompt, 12), prompts))
            == alone
        )


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ((1.0, None, None), [0.1, 0.5, 0.25, 0.15]),
        ((0.5, None, None), np.array([0.01, 0.25, 0.0625, 0.0225]) / 0.345),
        ((None, 2, None), [0, 2 / 3, 1 / 3, 0]),
        ((None, None, 0.8), np.array([0, 0.5, 0.25, 0.15]) / 0.9),
        ((None, None, None), [0, 1, 0, 0]),
    ],
)
def test_sampler_draws_from_the_right_distribution(settings, shares):
    sampler, logits = (
        Sampler(SamplingParams(1, False, (), *settings, seed=0)),
        np.log(np.array([0.1, 0.5, 0.25, 0.15], np.float32)),
    )
    counts = np.bincount([sampler.pick(logits) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, shares, rtol=0.15)


def test_chat_template_wraps_the_prompt_as_text(llm):
    def rendered(*arguments):
        return llm._engine.tokenizer._tokenizer.decode(
            llm._engine.tokenizer.encode(*arguments), skip_special_tokens=False
        )

    assert (
        rendered("{{ 1 + 1 }}", True, "Be brief.") == "<s>system: Be brief.\n<s>user: {{ 1 + 1 }}\nassistant:"
    )
    assert rendered("plain", False, None) == "plain"


def test_chat_template_runs_in_a_sandbox(folder):
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match=r"chat template .* unsafe"):
        LLM(folder).generate("hi")


def test_streamed_text_never_splits_a_character(llm):
    text = "naïve 日本語 🙂!"
    answer = Answer(llm._engine.tokenizer, [5], ())
    pieces = [answer.add(token) or answer.take() for token in llm._engine.tokenizer.encode(text, False, None)]
    assert list(filter(None, pieces)) == list(text)


def test_stop_string_may_span_pieces():
    pieces = SimpleNamespace(decode=lambda tokens, shown: "".join(tokens), special_tokens_in=lambda _: ())
    stopped, cut_short = Answer(pieces, [], ["END"]), Answer(pieces, [], ["END"])
    steps = [(stopped.add(piece), stopped.take()) for piece in ["a E", "N", "x EN", "D b"]]
    assert steps == [(False, "a "), (False, ""), (False, "ENx "), (True, "")] and not stopped.take(last=True)
    assert not any(map(cut_short.add, ["a E", "N"])) and cut_short.take(last=True) == "a EN"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.stream([]), "no tokens"),
        (lambda llm: llm.stream([1, 60000]), "token id 60000 .* 0 to 257"),
        (lambda llm: llm.logits([1.5]), "flat list of integers"),
        (lambda llm: llm.logits([1] * 701), "701 tokens.* 700"),
        (lambda llm: llm.generate("a", -1), "max_new_tokens is -1"),
        (lambda llm: llm.generate([[1, 2]]), "must be text"),
        (lambda llm: llm.generate({"role": "user", "content": "Hi"}), "is a dict, but must be text"),
        (lambda llm: llm.generate([{"role": "user", "content": "Hi"}]), "give a message's content"),
        (lambda llm: llm.generate({"a", "b"}), "is a set"),
        (lambda llm: llm.generate(None), "is a NoneType"),
        (lambda llm: llm.generate("Hi", max_tokens=3), "did you mean 'max_new_tokens'"),
        (lambda llm: llm.stream([1], max_tokens=3), "did you mean 'max_new_tokens'"),
        (lambda llm: llm.generate("a", system=["b"]), "system is a list"),
        (lambda llm: llm.generate("a", stop=5), "stop is 5"),
        (lambda llm: llm.generate("a", temperature="1"), "temperature is '1'"),
        (lambda llm: llm.generate("a", temperature=-1), "temperature is -1"),
        (lambda llm: llm.generate("a", top_p=1.5), "top_p is 1.5"),
        (lambda llm: llm.generate("a\udcff"), "not valid Unicode"),
        (lambda llm: llm.generate("a", system="b", chat_template=False), "needs the chat template"),
    ],
)
def test_bad_argument(llm, call, message):
    with pytest.raises(InputError, match=message):
        call(llm)
