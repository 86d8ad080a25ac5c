"""Spoils the bodies of requests. The server runs in this process, without a socket."""

import asyncio
import copy
import functools
import json
from pathlib import Path

from cases import pick

from catlass_ep import Encoder
from catlass_ep._opening import open_engine
from catlass_ep._serve.app import Models, make_app
from fuzz.files import spoil_bytes, spoil_json

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["b", 1]}, "c": {"type": "integer"}},
    "required": ["a"],
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "b"},
]
SETTINGS = {
    **{"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 2, "stop": ["ab"]},
    **{"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {"3": 2}},
    "stream": True,
}
BODIES = [
    ("completions", {"prompt": ["ab", "c"], "logprobs": 2}),
    ("completions", {"prompt": [1, 2], "stream": True, "stream_options": {"include_usage": True}}),
    ("chat/completions", {"messages": MESSAGES[:1], "logprobs": True, "top_logprobs": 2}),
    (
        "chat/completions",
        {
            "messages": MESSAGES,
            "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
        },
    ),
    (
        "chat/completions",
        {
            "messages": MESSAGES[:1],
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        },
    ),
    ("embeddings", {"input": ["a", "b c"], "encoding_format": "base64"}),
]


@functools.cache
def app_for(folder):
    encoder = Encoder(Path(__file__).parents[1] / "fixtures" / "encoder_v3")
    return make_app(Models(open_engine(folder, threads=2), "model", encoder, "encoder"), 4, "", ["localhost"])


async def post(app, path, body):
    events, sent = asyncio.Queue(), []
    events.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message)

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": f"/v1/{path}", "headers": headers, "query_string": b""}
    await app(scope, events.get, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent).decode()


def trial(rng, folders):
    path, body = copy.deepcopy(BODIES[rng.integers(len(BODIES))])
    if path != "embeddings":
        body |= {"max_tokens": 3} | {
            key: copy.deepcopy(x) for key, x in SETTINGS.items() if rng.random() < 0.2
        }
    spoils_bytes = pick(rng, False, False, False, True)
    data = (
        spoil_bytes(rng, json.dumps(body).encode())
        if spoils_bytes
        else json.dumps(spoil_json(rng, body)).encode()
    )
    status, text = asyncio.run(post(app_for(folders["export"]), path, data))
    assert status < 500 and '"server_error"' not in text, (data, text)
    if status != 200:
        assert json.loads(text)["error"]["message"]
    return "ran" if status == 200 else "refused"
