"""`catlass-ep serve` in a process of its own on loopback, through the openai package."""

import contextlib
import http.client
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from models import TEMPLATE, assert_refused

from catlass_ep import LLM, Encoder

ENCODER = Path(__file__).parents[1] / "fixtures" / "encoder_v3"
KEY = "a key for the tests"
HELLO = [{"role": "user", "content": "a private word"}]
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/name"}}, "required": ["city"]}
CITY |= {"additionalProperties": False, "$defs": {"name": {"enum": ["Oslo"]}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "catlass_ep", "serve", *arguments, "--port=0", "--json", "--threads=1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"CATLASS_EP_API_KEY": KEY}, **pipes) as process:
        try:
            client = openai.OpenAI(
                base_url=json.loads(process.stdout.readline())["url"], api_key=KEY, max_retries=0
            )
            yield SimpleNamespace(process=process, client=client, port=client.base_url.port)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def folder(tiny_export, tmp_path_factory):
    folder = shutil.copytree(tiny_export, tmp_path_factory.mktemp("served") / "tiny")
    (folder / "chat_template.jinja").write_text(
        "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}" + TEMPLATE
    )
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--encoder", ENCODER, "--batch-size=4", "--queue=4") as own:
        yield own


def send(server, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {KEY}"} | headers
    )
    return connection


def ask(*arguments, **headers):
    with contextlib.closing(send(*arguments, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name):
    lines = ask(server, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"catlass_ep_{name}"))


def test_chat_whole_and_streamed(server, folder):
    settings = {"temperature": 1, "seed": 3, "presence_penalty": 0.5}
    expected = LLM(folder).chat(HELLO, max_new_tokens=20, logprobs=2, **settings)
    settings |= {"model": "tiny", "messages": HELLO, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    reply = server.client.chat.completions.create(**settings, n=2)
    first, second = reply.choices
    assert (first.message.content, first.finish_reason) == (expected.text, expected.finish)
    assert second.message.content != expected.text
    assert [own.logprob for own in first.logprobs.content] == [own.logprob for own in expected.logprobs]
    *chunks, last = server.client.chat.completions.create(
        **settings, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert last.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


def test_a_draft_changes_no_answer(folder, cli):
    settings = {"temperature": 0.5, "seed": 3}
    expected = LLM(folder).chat(HELLO, max_new_tokens=40, speculate=False, **settings)
    with serving(folder, "--draft", folder) as own:
        reply = own.client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=40, **settings)
    assert reply.choices[0].message.content == expected.text
    assert_refused(cli("serve", folder, "--draft", ENCODER), ENCODER.name)


def test_tools_and_schemas(server):
    create = server.client.chat.completions.create
    (choice,) = create(model="tiny", messages=HELLO, tools=TOOLS, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, call.function.arguments) == (
        "tool_calls",
        "weather",
        '{"city": "Oslo"}',
    )
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    assert (
        create(model="tiny", messages=messages, response_format=form).choices[0].message.content
        == '{"city": "Oslo"}'
    )
    with server.client.chat.completions.stream(
        model="tiny", messages=HELLO, tools=TOOLS, tool_choice=TOOLS[0]
    ) as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls[0].function.name == "weather"


def test_completions_with_the_prompts_logprobs(server, folder):
    llm, create = LLM(folder), server.client.completions.create
    reply = create(model="tiny", prompt=["one two", "three"], max_tokens=5, echo=True, logprobs=1)
    assert reply.choices[1].text == "three" + llm.generate("three", 5, chat_template=False)
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens[:7] == list("one two") and logprobs.token_logprobs[0] is None
    assert [sum(logprobs.token_logprobs[3:7])] == pytest.approx(llm.score("one", [" two"]))
    assert create(model="tiny", prompt=[1, 2], max_tokens=0).usage.total_tokens == 2


def test_embeddings_and_models(server):
    reply = server.client.embeddings.create(model="any", input=["a cat", "b"])
    assert np.array_equal([own.embedding for own in reply.data], Encoder(ENCODER).embed(["a cat", "b"]))
    assert [own.id for own in server.client.models.list()] == ["tiny", "encoder_v3"]


def test_strangers_are_refused(server, cli, folder, monkeypatch):
    assert ask(server, "/v1/models", Host="rebound.example")[0] == 403
    assert ask(server, "/v1/models", Origin="http://page.example")[0] == 403
    assert [
        ask(server, path, Authorization="Bearer é")[0] for path in ("/v1/models", "/metrics", "/health")
    ] == [401, 401, 200]
    monkeypatch.delenv("CATLASS_EP_API_KEY", raising=False)
    assert_refused(cli("serve", folder, "--host", "0.0.0.0"), "CATLASS_EP_API_KEY")


BAD = [
    ("{", "invalid_json"),
    ("[" * 100000, "invalid_json"),
    ({"prompt": "a" * 900}, "context_length_exceeded"),
    *(({"prompt": prompt}, "invalid_request") for prompt in ([[1], [2, [3]]], "\ud800", [], {}, [2**80])),
    *(
        ({"prompt": "a", key: value}, "invalid_request")
        for key, value in [
            ("n", 999),
            ("temperature", 10**400),
            ("stop", [1]),
            ("top_p", "x"),
            ("best_of", 2),
            ("logit_bias", {"x": 1}),
        ]
    ),
]


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_under_load_each_request_gets_its_answer_or_a_clear_refusal(server, folder, count):
    llm = LLM(folder)
    expected = {
        f"text {i} " * i: llm.generate(f"text {i} " * i, 8, chat_template=False) for i in range(1, 30)
    }

    def client(seed):
        choose = random.Random(seed).choice
        kind, prompt = choose(["good", "good", "bad", "large", "leaving"]), choose(list(expected))
        if kind == "leaving":
            body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "stream": choose([True, False])}
            with contextlib.closing(send(server, "/v1/completions", body)):
                time.sleep(choose([0, 0.02]))
            return kind
        body, code = choose(BAD) if kind == "bad" else ({"prompt": prompt, "max_tokens": 8}, "body_too_large")
        status, text = ask(
            server, "/v1/completions", body, **({"Content-Length": "9000000"} if kind == "large" else {})
        )
        reply = json.loads(text)
        if status == 429:
            return reply["error"]["code"]
        assert (
            reply["choices"][0]["text"] == expected[prompt]
            if kind == "good"
            else reply["error"]["code"] == code
        )
        return kind

    outcomes, resident = Counter(), []
    with ThreadPoolExecutor(12) as pool:
        for half in (range(count // 2), range(count // 2, count)):
            outcomes.update(pool.map(client, half))
            resident.append(
                int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * 4096 / 1e6
            )
    print(outcomes, f"resident MB: {resident}")
    assert (
        set(outcomes) == {"good", "bad", "large", "leaving", "queue_full"} and resident[1] - resident[0] < 20
    )
    deadline = time.monotonic() + 30
    while metric(server, "requests_in_flight"):
        assert time.monotonic() < deadline
    assert metric(server, 'requests_total{outcome="abandoned"}') and not metric(
        server, 'requests_total{outcome="internal'
    )


def test_sigterm_lets_an_answer_end_and_nothing_was_logged(folder):
    with serving(folder) as own:
        chunks = own.client.chat.completions.create(
            model="tiny", messages=HELLO, max_tokens=600, stream=True, extra_body={"ignore_eos": True}
        )
        next(chunks)
        own.process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in chunks][599:] == ["length"]
        assert own.process.communicate(timeout=60) == ("", "")
