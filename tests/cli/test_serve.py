"""`catlass-ep serve`: who gets in, its limits, and that one client cannot harm another."""

import asyncio
import contextlib
import http.client
import json
import random
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import llguidance
import pytest
from fuzz.server import call, catalog_of
from models import assert_refused, edit_json
from servers import ENCODER, HELLO, KEY, OTHER_KEY, serving, with_tools

from catlass_ep import LLM
from catlass_ep._encoder_opening import open_encoder
from catlass_ep._opening import open_engine
from catlass_ep._serve import transport
from catlass_ep._serve.app import make_app
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.models import EncoderModel, LanguageModel
from catlass_ep._serve.openai import generation
from catlass_ep._serve.openai.completions import Completion
from catlass_ep._serve.retrieval import embeddings
from catlass_ep.export import export_llm

# Its reply of some 10 MB is more than the buffers of a socket hold.
FLOOD = {"prompt": "a" * 690, "echo": True, "logprobs": 20, "n": 24, "max_tokens": 1}
HEAVY_ARGUMENTS = json.dumps({"a": [[]] * 60_000})
HEAVY_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": HEAVY_ARGUMENTS}}]}


@pytest.fixture(scope="module")
def folder(tiny_export, tmp_path_factory):
    return with_tools(tiny_export, tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--encoder", ENCODER, "--batch-size=4", "--queue=4", STALL_SECONDS=1) as started:
        yield started


@pytest.fixture(scope="module")
def language(folder):
    return LanguageModel("org/tiny", open_engine(folder, threads=1))


def test_a_draft_changes_no_answer(folder, cli):
    settings = {"temperature": 0.5, "seed": 3}
    expected = LLM(folder).chat(HELLO, max_new_tokens=40, speculate=False, **settings)
    with serving(folder, "--draft", folder) as server:
        reply = server.client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=40, **settings)
    assert reply.choices[0].message.content == expected.text
    assert_refused(cli("serve", folder, "--draft", ENCODER), ENCODER.name)


def test_a_models_name_may_have_a_slash(language):
    app = make_app(catalog_of(language), 1)
    status, text = asyncio.run(call(app, "models/org/tiny"))
    assert (status, json.loads(text)["id"]) == (200, "org/tiny")


def test_strangers_are_refused(server, cli, folder, monkeypatch):
    assert server.ask("/v1/models", Host="rebound.example")[0] == 403
    assert server.ask("/v1/models", Origin="http://page.example")[0] == 403
    assert [
        server.ask(path, Authorization="Bearer é")[0] for path in ("/v1/models", "/metrics", "/health")
    ] == [401, 401, 200]
    monkeypatch.delenv("CATLASS_EP_API_KEY", raising=False)
    assert_refused(cli("serve", folder, "--host", "0.0.0.0"), "CATLASS_EP_API_KEY")
    monkeypatch.setenv("CATLASS_EP_API_KEY", "a key, ")
    assert_refused(cli("serve", folder), "an empty key")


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
    llm = LLM(folder, threads=1)
    expected = {
        f"text {i} " * i: llm.generate(f"text {i} " * i, 8, chat_template=False) for i in range(1, 30)
    }

    def client(seed):
        choose = random.Random(seed).choice
        kind, prompt = choose(["good", "good", "bad", "large", "leaving"]), choose(list(expected))
        if kind == "leaving":
            body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "stream": choose([True, False])}
            with contextlib.closing(server.send("/v1/completions", body)):
                time.sleep(choose([0, 0.02]))
            return kind
        body, code = choose(BAD) if kind == "bad" else ({"prompt": prompt, "max_tokens": 8}, "body_too_large")
        status, text = server.ask(
            "/v1/completions", body, **({"Content-Length": "40000000"} if kind == "large" else {})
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
            resident.append(server.resident_megabytes())
    print(outcomes, f"resident MB: {resident}")
    assert (
        set(outcomes) == {"good", "bad", "large", "leaving", "queue_full"} and resident[1] - resident[0] < 20
    )
    server.await_in_flight(0)
    assert server.metric('requests_total{outcome="abandoned"}')
    assert not server.metric('requests_total{outcome="internal')


def cached_tokens(server, prompt, key=KEY, **fields):
    body = {"prompt": prompt, "max_tokens": 1, **fields}
    usage = server.answer("completions", body, Authorization=f"Bearer {key}")["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_no_cache_is_shared_across_keys_or_salts(server):
    prompt = list(range(200))
    callers = [{}, {"key": OTHER_KEY}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    callers.append({"key": OTHER_KEY, "cache_salt": "a"})
    assert [cached_tokens(server, prompt, **caller) for caller in callers] == [0] * 5
    assert [cached_tokens(server, prompt, **caller) for caller in callers] == [199] * 5
    chat = {"messages": [{"role": "user", "content": "a secret " * 30}], "max_tokens": 1}
    replies = [
        server.answer("chat/completions", chat | {"cache_salt": salt}, Authorization=f"Bearer {key}")
        for key, salt in [(KEY, ""), (OTHER_KEY, ""), (KEY, "a"), (KEY, "")]
    ]
    is_cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
    assert is_cached == [False, False, False, True]


@pytest.mark.parametrize("known", [5, 140])
def test_cached_tokens_do_not_say_whether_a_guess_is_right(server, known):
    secret = [(known + 7 * place) % 250 for place in range(160)]
    cached_tokens(server, secret)
    right, wrong = (
        cached_tokens(server, [*secret[:known], guess, 251, 251]) for guess in (secret[known], 252)
    )
    assert right == wrong == known // 128 * 128


def test_one_key_cannot_lock_another_out(server):
    with contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(
                contextlib.closing(server.send("/v1/completions", "{", **{"Content-Length": "9"}))
            )
        server.await_in_flight(8)
        assert server.refusal("completions", {"prompt": "a"}, 429)["code"] == "queue_full"
        assert server.answer("completions", {"prompt": "a"}, Authorization=f"Bearer {OTHER_KEY}")["choices"]
    server.await_in_flight(0)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("embeddings", {"input": ["word " * 700] * 2000}, 400, "characters, but the limit is 4,000,000"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "the limit is 2,048"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, 400, "the limit is 128"),
        ("completions", {"prompt": "a", "n": 128, "logit_bias": dict.fromkeys(range(513), 1)}, 400, "65,536"),
        ("completions", {"prompt": [[]] * 100_000}, 413, "the limit is 100,000"),
        ("chat/completions", {"messages": [HEAVY_CALL] * 2}, 413, "in the arguments of the calls"),
        ("completions", {"prompt": [1] * 1_300_000}, 413, "the limit is 1,200,000"),
        ("completions", {"prompt": '\\"[{:,\\' * 500_000}, 400, "maximum context length"),
    ],
)
def test_a_heavy_request_is_refused_before_any_of_it_runs(server, path, body, status, words):
    before = server.metric("tokens_total")
    assert words in server.refusal(path, body, status)["message"]
    assert server.metric("tokens_total") == before


def test_limits_count_over_all_answers(language, monkeypatch):
    monkeypatch.setattr(generation, "MOST_LOGPROBS", 1000)
    monkeypatch.setattr(generation, "MOST_PROMPT_TOKENS", 1000)
    body = {"prompt": ["a" * 20] * 2, "n": 2, "echo": True, "max_tokens": 100, "ignore_eos": True}
    reply = json.loads(b"".join(Completion(language, body | {"logprobs": 9}, 0).reply()))
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [25] * 4
    with pytest.raises(Refusal, match="1,764 log-probabilities, but the limit is 1,000"):
        Completion(language, body | {"logprobs": 20}, 0)
    with pytest.raises(Refusal, match="1,040 prompt tokens"):
        Completion(language, body | {"n": 26}, 0)


def test_a_grammar_is_compiled_once_for_all_answers(language):
    body = {"prompt": ["a", "b"], "n": 3, "grammar": 'root ::= "yes"'}
    with mock.patch("llguidance.LLMatcher", wraps=llguidance.LLMatcher) as matcher:
        work = Completion(language, body, 0)
    assert [choice["text"] for choice in json.loads(b"".join(work.reply()))["choices"]] == ["yes"] * 6
    assert matcher.call_count == 1


def test_the_limits_admit_a_batch_of_the_harness_and_no_flood(tiny_checkpoint, tmp_path):
    checkpoint = shutil.copytree(tiny_checkpoint, tmp_path / "long")
    edit_json(checkpoint / "config.json", lambda config: config.update(max_position_embeddings=4200))
    model = LanguageModel("long", open_engine(export_llm(checkpoint, tmp_path / "out", "none"), threads=1))
    scoring = {"echo": True, "max_tokens": 1, "temperature": 0, "seed": 1234}
    batch = Completion(model, scoring | {"prompt": [[1] * 4096] * 128, "logprobs": 1}, 0)
    assert batch.token_counts().prompt == 128 * 4096
    with pytest.raises(Refusal, match="the limit is 2,000,000"):
        Completion(model, scoring | {"prompt": [1] * 4000, "logprobs": 20, "n": 128}, 0)


def test_the_event_loop_neither_parses_nor_tokenizes_nor_encodes(monkeypatch):
    threads = []

    def recorded(function):
        return lambda *arguments: threads.append(threading.current_thread()) or function(*arguments)

    runner = open_encoder(ENCODER, threads=1)
    monkeypatch.setattr(transport, "parse", recorded(transport.parse))
    monkeypatch.setattr(runner.texts, "single", recorded(runner.texts.single))
    monkeypatch.setattr(embeddings, "encode", recorded(embeddings.encode))
    app = make_app(catalog_of(EncoderModel("encoder", runner)), 1)
    assert asyncio.run(call(app, "embeddings", b'{"input": ["a", "b"]}'))[0] == 200
    # Each text is tokenized once.
    assert len(threads) == 4 and threading.current_thread() not in threads


def test_a_short_embedding_does_not_wait_for_a_long_one(monkeypatch):
    runner = open_encoder(ENCODER, threads=1)
    model = EncoderModel("encoder", runner)
    long, short = (runner.texts.single(text, runner.texts.prompt()) for text in ("a" * 100, "b"))
    has_begun = threading.Event()
    has_short_ended = threading.Event()
    sizes = []
    run = runner.run

    def counted(inputs):
        sizes.append(len(inputs))
        has_begun.set()
        return run(inputs)

    monkeypatch.setattr(runner, "run", counted)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(model.run, [long] * 50_000, has_short_ended.is_set)
        has_begun.wait()
        model.run([short], lambda: False)
        has_short_ended.set()
    # The long request has 10,000 batches, and it stops when it is cancelled.
    assert 1 in sizes and len(sizes) < 5000


@pytest.mark.parametrize("streams", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_client_that_stops_reading_is_dropped(server, streams):
    with contextlib.closing(server.send("/v1/completions", FLOOD | {"stream": streams})) as connection:
        response = connection.getresponse()
        server.await_in_flight(0)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()


def test_sigterm_lets_an_answer_end_and_nothing_was_logged(folder):
    with serving(folder) as server:
        chunks = server.client.chat.completions.create(
            model="tiny",
            messages=HELLO,
            max_tokens=600,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        *_, last, counts = chunks
        assert (last.choices[0].finish_reason, counts.usage.completion_tokens) == ("length", 600)
        assert server.process.communicate(timeout=60) == ("", "")


@pytest.mark.parametrize(
    ("signals", "seconds", "message"),
    [([signal.SIGTERM], 0.2, ""), ([signal.SIGINT] * 2, 600, "catlass-ep: interrupted\n")],
)
def test_the_end_drops_the_last_clients_without_a_traceback(folder, signals, seconds, message):
    with (
        serving(folder, DRAIN_SECONDS=seconds, STALL_SECONDS=600) as server,
        contextlib.closing(server.send("/v1/completions", FLOOD | {"stream": True})) as unread,
        contextlib.closing(server.send("/v1/completions", "{", **{"Content-Length": "9"})),
    ):
        assert unread.getresponse().status == 200
        for number in signals:
            server.process.send_signal(number)
            time.sleep(0.3)
        assert server.process.communicate(timeout=25) == ("", message)
