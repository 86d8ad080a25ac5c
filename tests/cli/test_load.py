"""Every path of the server at once, while its models take turns in a small budget of memory."""

import contextlib
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from saved_encoders import SAVED
from servers import ENCODER, serving

from catlass_ep._model.footprint import weight_bytes
from catlass_ep.export import export_llm

LANGUAGE_MODELS = ("first", "tuned", "second")
# The last is long enough to be saved.
TEXTS = ("a", "some more words", "a long prompt " * 38)
GREEDY = {"temperature": 0}
# What differs between two replies to one request.
PASSING = {"id", "created", "created_at", "completed_at", "item_id", "usage", "sequence_number"}


def bodies_of_language_models(text):
    messages = [{"role": "user", "content": text}]
    for stream in (False, True):
        yield "/v1/completions", {"prompt": text, "max_tokens": 6, "stream": stream, **GREEDY}
        yield "/v1/chat/completions", {"messages": messages, "max_tokens": 6, "stream": stream, **GREEDY}
        yield "/v1/responses", {"input": text, "max_output_tokens": 6, "stream": stream, **GREEDY}
        yield "/v1/messages", {"messages": messages, "max_tokens": 6, "stream": stream, **GREEDY}
    yield "/v1/messages/count_tokens", {"messages": messages}
    yield "/tokenize", {"prompt": text}
    yield "/detokenize", {"tokens": list(text.encode())}


def all_requests():
    for text in TEXTS:
        for model in LANGUAGE_MODELS:
            yield from ((path, body | {"model": model}) for path, body in bodies_of_language_models(text))
        yield "/v1/embeddings", {"model": "embedder", "input": text, "dimensions": 4, "truncate": True}
        yield "/v1/rerank", {"model": "reranker", "query": "a", "documents": ["b", text[:20]]}


def streamed_text(reply):
    """A stream may be cut into chunks anywhere, so only their sum can be compared."""
    pieces = []
    for line in reply.split("\n"):
        event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
        choice = (event.get("choices") or [event])[0]
        delta = choice.get("delta", choice)
        pieces.append(delta if isinstance(delta, str) else delta.get("content") or delta.get("text") or "")
    return "".join(pieces)


def gist(body, reply):
    if body.get("stream"):
        return streamed_text(reply)
    return json.loads(reply, object_hook=lambda fields: {k: v for k, v in fields.items() if k not in PASSING})


@pytest.fixture
def server(tiny_checkpoint, tiny_export, tiny_adapters, tmp_path):
    second = export_llm(tiny_checkpoint, tmp_path / "second", "none")
    models = [f"first={tiny_export}", f"second={second}", f"embedder={ENCODER}"]
    models.append(f"reranker={SAVED / 'qwen3_classifier_reranker'}")
    budget = -(-weight_bytes(second) // 10**6)
    flags = [f"--adapter=tuned@first={tiny_adapters[0]}", f"--prompt-cache={tmp_path / 'prompts'}"]
    with serving(*models, *flags, f"--memory-mb={budget}", "--batch-size=4", "--queue=4") as started:
        yield started


@pytest.mark.parametrize("count", [300, pytest.param(6000, marks=pytest.mark.slow)])
def test_each_request_gets_its_own_answer_or_a_clear_refusal(server, count, tmp_path):
    requests = []
    for path, body in all_requests():
        status, reply = server.ask(path, body)
        assert status == 200, reply
        requests.append((path, body, gist(body, reply)))
    streams = {(body["model"], answer) for _, body, answer in requests if body.get("stream")}
    assert len({answer for _, answer in streams}) > len(streams) / 2 and all(answer for _, answer in streams)

    refusals = []

    def client(seed):
        choose = random.Random(seed).choice
        kind = choose(["good"] * 5 + ["bad", "unknown", "leaving", "page"])
        path, body, expected = choose(requests)
        if kind == "leaving":
            with contextlib.closing(server.send(path, body)):
                time.sleep(choose([0, 0.01]))
            return kind
        if kind == "page":
            assert server.ask(choose(["/", "/v1/models", "/metrics"]))[0] == 200
            return kind
        spoiled = {key: value if key == "model" else [{}] for key, value in body.items()}
        sent = {"good": body, "bad": spoiled, "unknown": body | {"model": "x"}}[kind]
        status, reply = server.ask(path, sent)
        # Asking again makes the number of answers, and so of loads, independent of the machine's speed.
        while status == 429:
            refusals.append(json.loads(reply)["error"]["message"])
            time.sleep(0.02)
            status, reply = server.ask(path, sent)
        assert status == {"good": 200, "bad": 400, "unknown": 404}[kind], reply
        assert gist(body, reply) == expected if kind == "good" else json.loads(reply)["error"]["message"]
        return kind

    outcomes, resident = Counter(), []
    loads = server.metric("model_loads")
    with ThreadPoolExecutor(10) as pool:
        for half in (range(count // 2), range(count // 2, count)):
            outcomes.update(pool.map(client, half))
            resident.append(server.resident_megabytes())
    loads = server.metric("model_loads") - loads
    print(outcomes, f"{len(refusals)} times full; {loads:.0f} loads; resident MB: {resident}")
    assert outcomes.keys() >= {"good", "bad", "unknown", "leaving", "page"} and loads > 8
    assert all(refusals) and resident[1] - resident[0] < 20
    assert list((tmp_path / "prompts").rglob("*.piece"))
    server.await_in_flight(0)
    assert not server.metric('requests_total{outcome="internal')
