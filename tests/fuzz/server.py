"""Spoils the bodies of requests. The server runs in this process, without a socket."""

import asyncio
import copy
import functools
import json
from pathlib import Path

from cases import pick

from catlass_ep._encoder_opening import open_encoder
from catlass_ep._opening import open_engine
from catlass_ep._serve.app import make_app
from catlass_ep._serve.catalog import Catalog
from catlass_ep._serve.loader import Offer
from catlass_ep._serve.models import EncoderModel, LanguageModel
from fuzz.files import spoil_bytes, spoil_json

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["b", 1]}, "c": {"type": "integer"}},
    "required": ["a"],
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "b"},
]
SETTINGS = {
    **{"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1},
    **{"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {"3": 2}},
    "stream": True,
}
CHOICES = {"n": 2, "stop": ["ab"]}
# The paths that generate, each with its field for the length of an answer.
LIMITS = {
    **dict.fromkeys(["completions", "chat/completions", "messages"], "max_tokens"),
    "responses": "max_output_tokens",
}
FUNCTION = {"type": "function", **TOOL["function"], "strict": True}
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "message", "role": "user", "content": "b"},
    {"type": "reasoning", "summary": [{"text": "c"}], "encrypted_content": "catlass-ep-1:Yw=="},
    {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "d"}]},
]
RESPONSES = [
    {"input": ITEMS, "instructions": "a", "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}]},
    {
        "input": "a",
        "tools": [FUNCTION, {"type": "web_search", "external_web_access": False}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FUNCTION]},
        "include": ["reasoning.encrypted_content"],
        "metadata": {"a": "b"},
    },
    {
        "input": "a",
        "text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}, "verbosity": "low"},
        "reasoning": {"effort": "low", "context": "current_turn"},
    },
]
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
RESULT = {
    "type": "tool_result",
    "tool_use_id": "1",
    "content": [{"type": "tool_reference", "tool_name": "f"}],
}
TURNS = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": [{"type": "thinking", "signature": "catlass-ep-1:Yw=="}, USE]},
    {"role": "user", "content": [RESULT, {"type": "text", "text": "b"}]},
    {
        "role": "system",
        "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "f"}}],
    },
]
EDIT = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
ANTHROPIC = [
    {
        "messages": TURNS,
        "system": [{"type": "text", "text": "a"}],
        "tools": [{"name": "f", "input_schema": SCHEMA, "defer_loading": True, "input_examples": [{"a": 1}]}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
    },
    {"messages": [TURNS[0], {"role": "assistant", "content": "b"}], "stop_sequences": ["ab"]},
    {
        "messages": TURNS[:1],
        "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "context_management": {"edits": [EDIT]},
    },
]
RERANKINGS = [
    {"documents": ["b", {"text": "c"}], "top_n": 1, "return_documents": False, "max_tokens_per_doc": 2},
    {"documents": ["b " * 200], "instruction": "d", "truncate_prompt_tokens": 150, "truncation_side": "left"},
    {"texts": ["b", ""], "prompt_name": "cows", "truncate": True, "return_text": True},
]
BODIES = [
    *((path, body) for path in ("responses", "responses/input_tokens") for body in RESPONSES),
    *((path, body) for path in ("messages", "messages/count_tokens") for body in ANTHROPIC),
    ("completions", {"prompt": ["ab", "c"], "logprobs": 2}),
    ("completions", {"prompt": [1, 2], "stream": True, "stream_options": {"include_usage": True}}),
    ("chat/completions", {"messages": MESSAGES[:1], "logprobs": True, "top_logprobs": 2}),
    (
        "chat/completions",
        {
            "messages": MESSAGES,
            "tools": [TOOL],
        },
    ),
    (
        "chat/completions",
        {
            "messages": MESSAGES[:1],
            "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        },
    ),
    (
        "chat/completions",
        {
            "messages": MESSAGES[:1],
            "tools": [TOOL],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOL]}},
            "reasoning_effort": "low",
            "cache_salt": "a",
        },
    ),
    ("completions", {"prompt": [[1, 2], [256]], "echo": True, "logprobs": 1, "best_of": 1}),
    ("embeddings", {"input": ["a", "b c"], "encoding_format": "base64", "dimensions": 4}),
    ("embeddings", {"input": "a" * 200, "input_type": "query", "truncate": "START", "normalize": True}),
    (
        "embeddings",
        {"input": "a b c", "instruction": "d", "truncate_prompt_tokens": 4, "output_dimension": 2},
    ),
    *(("rerank", {"model": "reranker", "query": "a cat"} | body) for body in RERANKINGS),
    ("tokenize", {"prompt": "a b", "add_special_tokens": False, "return_token_strs": True}),
    ("tokenize", {"model": "encoder", "content": "a é", "add_special": True, "with_pieces": True}),
    (
        "tokenize",
        {"messages": MESSAGES, "tools": [TOOL], "add_generation_prompt": False, "with_pieces": True},
    ),
    ("detokenize", {"tokens": [1, 2, 200]}),
    ("detokenize", {"model": "encoder", "tokens": [0, 5]}),
]


def catalog_of(*models):
    """Of models that are open already. Any name is taken, as with one model on the command line."""
    offers = [Offer((model.name,), type(model), 0, {model.name: model}.copy) for model in models]
    return Catalog(offers, checks_names=False)


@functools.cache
def app_for(folder):
    fixtures = Path(__file__).parents[1] / "fixtures"
    language = LanguageModel("model", open_engine(folder, threads=2))
    encoder = EncoderModel("encoder", open_encoder(fixtures / "encoder_v3"))
    reranker = open_encoder(fixtures / "sentence_transformers" / "qwen3_classifier_reranker")
    return make_app(catalog_of(language, encoder, EncoderModel("reranker", reranker)), 4)


async def call(app, path, body=None):
    events, sent = asyncio.Queue(), []
    events.put_nowait({"type": "http.request", "body": body})

    async def send(message):
        sent.append(message)

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    method = "GET" if body is None else "POST"
    scope = {"type": "http", "method": method, "path": f"/v1/{path}", "headers": headers, "query_string": b""}
    await app(scope, events.get, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent).decode()


def trial(rng, folders):
    path, body = copy.deepcopy(BODIES[rng.integers(len(BODIES))])
    if limit := LIMITS.get(path):
        settings = SETTINGS | (CHOICES if path.endswith("completions") else {})
        body |= {limit: 3} | {key: copy.deepcopy(x) for key, x in settings.items() if rng.random() < 0.2}
    spoils_bytes = pick(rng, False, False, False, True)
    data = (
        spoil_bytes(rng, json.dumps(body).encode())
        if spoils_bytes
        else json.dumps(spoil_json(rng, body)).encode()
    )
    status, text = asyncio.run(call(app_for(folders["reasoning"]), path, data))
    assert status < 500 and '"server_error"' not in text and '"api_error"' not in text, (data, text)
    if status != 200:
        assert json.loads(text)["error"]["message"]
    return "ran" if status == 200 else "refused"
