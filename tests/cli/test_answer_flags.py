"""The flags of `generate` and `serve` for a chat template, thinking and sampling."""

import dataclasses
import io
import json
import sys

import pytest
from models import assert_refused
from servers import HELLO, serving

from catlass_ep import LLM
from catlass_ep._engine.params import SamplingParams

TEMPLATE = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\n{{ 'é' if enable_thinking is false }}"
SETTINGS = {
    **{"top_k": 200, "top_p": 0.99, "min_p": 0.001, "seed": 4, "logit_bias": {70: 2.0, 71: -1.5}},
    **{"repetition_penalty": 1.2, "presence_penalty": -0.5, "frequency_penalty": 0.3, "max_new_tokens": 30},
}
FLAGS = [
    *(
        "--top-k=200",
        "--top-p=0.99",
        "--min-p=0.001",
        "--seed=4",
        "--logit-bias=70=2",
        "--logit-bias=71=-1.5",
    ),
    *("--repetition-penalty=1.2", "--presence-penalty", "-0.5", "--frequency-penalty=0.3", "-n", "30"),
]


@pytest.fixture(scope="module")
def llm(tiny_export):
    return LLM(tiny_export, threads=1)


@pytest.fixture
def template(tmp_path):
    """As Notepad saves it."""
    path = tmp_path / "my template.jinja"
    path.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    return path


@pytest.mark.parametrize("command", ["generate", "serve"])
def test_each_sampling_setting_has_a_flag(cli, capfd, command):
    with pytest.raises(SystemExit):
        cli(command, "--help")
    text = capfd.readouterr().out
    names = {field.name for field in dataclasses.fields(SamplingParams)}
    without_flag = {name for name in names if f"--{name.replace('_', '-')}" not in text}
    assert without_flag == {"logprobs", "json_schema", "grammar"}


def test_generate_obeys_them_for_a_prompt_a_chat_and_a_job(cli, llm, tiny_export, template, monkeypatch):
    expected = llm.generate("a\né", chat_template=False, **SETTINGS)
    prompts = template.with_name("prompts.txt")
    prompts.write_text("a\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\n")))
    command = ["generate", tiny_export, "--chat-template", template, *FLAGS, "--json", "--threads=1"]
    for source in (["-p", "a"], ["--chat"], ["--prompts", prompts]):
        result = json.loads(cli(*command, "--no-thinking", *source)[1])
        assert (result["text"], result["prompt_tokens"]) == (expected, 4)
    # A job must not take the results of another template for its own.
    keys = {result["key"], json.loads(cli(*command, *source)[1])["key"]}
    template.write_text(TEMPLATE + "!")
    assert len(keys | {json.loads(cli(*command, *source)[1])["key"]}) == 3


def test_a_request_may_override_the_servers_defaults(llm, tiny_export, template):
    with serving(tiny_export, "--chat-template", template, "--no-thinking", "--stop=q", *FLAGS) as server:

        def answer(**fields):
            reply = server.answer("chat/completions", {"messages": HELLO, **fields})
            return reply["choices"][0]["message"]["content"]

        prompt = HELLO[0]["content"] + "\n"
        expected = llm.generate(prompt + "é", chat_template=False, stop="q", **SETTINGS)
        assert answer() == expected
        assert server.answer("messages", {"messages": HELLO})["content"][0]["text"] == expected
        assert server.answer("responses", {"input": HELLO})["output"][0]["content"][0]["text"] == expected
        assert server.answer("completions", {"prompt": prompt + "é"})["choices"][0]["text"] == expected
        changed = {"seed": 5, "top_k": 3, "stop": []}
        expected = llm.generate(prompt, chat_template=False, **SETTINGS | changed | {"max_new_tokens": 40})
        assert answer(reasoning_effort="high", max_tokens=40, **changed) == expected


def test_a_template_without_a_switch_for_thinking_is_reported(cli, tiny_export):
    status, _, notes = cli("generate", tiny_export, "-p", "a", "-n", 1, "--no-thinking")
    assert status == 0 and "has no switch" in notes


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{% for m in messages %}", "failed: Unexpected end"),
        ("", "leaves out message 1"),
        ("{{ .Prompt }}", "failed"),
        (json.dumps({"chat_template": TEMPLATE}), "holds JSON"),
    ],
)
def test_a_bad_template_is_refused_by_its_file(cli, tiny_export, template, source, words):
    template.write_text(source)
    assert_refused(cli("generate", tiny_export, "-p", "a", "--chat-template", template), template.name, words)


def test_bad_flags_are_refused_before_serving(cli, tiny_export, template):
    serve = ("serve", tiny_export, "--port=0")
    assert_refused(cli(*serve, "--chat-template", "absent.jinja"), "cannot read absent.jinja")
    assert_refused(cli(*serve, "--min-p=2"), "min_p is 2.0")
    assert_refused(cli(*serve, "--logit-bias=the"), "--logit-bias 'the'")
    assert_refused(cli(*serve, "--logit-bias=999=1"), "the token 999")
    plain = ("generate", tiny_export, "-p", "a", "--no-chat-template")
    assert_refused(cli(*plain, "--chat-template", template), "cannot go with")
