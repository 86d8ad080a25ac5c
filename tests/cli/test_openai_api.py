"""The server's fields mean what they mean to OpenAI, by the types of the openai package."""

import json

import numpy as np
import openai
import pytest
from openai.types import EmbeddingCreateParams, chat, completion_create_params
from servers import ENCODER, HELLO, serving, with_tools

from catlass_ep import LLM, Encoder
from catlass_ep._model.tokenizer_files import read_tokenizer
from catlass_ep._serve.openai import chat as our_chat
from catlass_ep._serve.openai import completions
from catlass_ep._serve.retrieval import embeddings

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/name"}}, "required": ["city"]}
CITY |= {"additionalProperties": False, "$defs": {"name": {"enum": ["Oslo"]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CHAT = "chat/completions"
SMALLEST = {
    CHAT: {"messages": HELLO, "max_tokens": 4},
    "completions": {"prompt": "a", "max_tokens": 4},
    "embeddings": {"input": "a"},
}
BODIES = {CHAT: our_chat._Body, "completions": completions._Body, "embeddings": embeddings._Body}


@pytest.fixture(scope="module")
def folder(tiny_export, tmp_path_factory):
    return with_tools(tiny_export, tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, threads=1)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--encoder", ENCODER) as started:
        yield started


def test_chat_whole_and_streamed(server, llm):
    settings = {"temperature": 1, "seed": 3, "presence_penalty": 0.5}
    expected = llm.chat(HELLO, max_new_tokens=20, logprobs=2, **settings)
    logprobs = [entry.logprob for entry in expected.logprobs]
    settings |= {"model": "tiny", "messages": HELLO, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    first, second = server.client.chat.completions.create(**settings, n=2).choices
    assert (first.message.content, first.finish_reason) == (expected.text, expected.finish)
    assert second.message.content != expected.text
    assert [entry.logprob for entry in first.logprobs.content] == logprobs
    *chunks, last = server.client.chat.completions.create(
        **settings, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == expected.text
    assert all(choice.delta.content for choice in choices[:-1])
    assert [choice.delta.role for choice in choices[:2]] == ["assistant", None]
    assert [entry.logprob for choice in choices for entry in choice.logprobs.content] == logprobs
    assert last.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


def test_tools_and_schemas(server):
    create = server.client.chat.completions.create
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS[:1], "parallel_tool_calls": False}
    (choice,) = create(**request, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, call.function.arguments) == (
        "tool_calls",
        "weather",
        '{"city": "Oslo"}',
    )
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    reply = create(model="tiny", messages=messages, response_format=form)
    assert reply.choices[0].message.content == '{"city": "Oslo"}'
    with server.client.chat.completions.stream(**request, tool_choice=TOOLS[0]) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("weather", call.function.arguments)


@pytest.mark.parametrize("tool", TOOLS)
def test_an_allowed_tools_arguments_stream_as_they_come(server, tool):
    name = {"type": "function", "function": {"name": tool["function"]["name"]}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [name]}}
    *chunks, last = server.client.chat.completions.create(
        model="tiny", messages=HELLO, tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False, stream=True
    )
    first, *later = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls)
    assert first.id and (first.type, first.function.name) == ("function", name["function"]["name"])
    assert len(later) > 3 and all(call.function.arguments and not call.id for call in later)
    assert json.loads("".join(call.function.arguments for call in [first, *later])) == {"city": "Oslo"}
    assert last.choices[0].finish_reason == "tool_calls"


def test_completions_with_the_prompts_logprobs(server, llm):
    create = server.client.completions.create
    reply = create(model="tiny", prompt=["one two", "three"], max_tokens=5, echo=True, logprobs=1)
    assert reply.choices[1].text == "three" + llm.generate("three", 5, chat_template=False)
    logprobs = reply.choices[0].logprobs
    assert logprobs.tokens[:7] == list("one two") and logprobs.token_logprobs[0] is None
    assert [sum(logprobs.token_logprobs[3:7])] == pytest.approx(llm.score("one", [" two"]))
    rows = zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True)
    assert all(top[token] == logprob and len(top) <= 2 for token, logprob, top in list(rows)[1:])
    assert create(model="tiny", prompt=[1, 2], max_tokens=0).usage.total_tokens == 2


@pytest.mark.parametrize("path", [CHAT, "completions"])
def test_a_prompt_counts_once_however_many_answers_it_has(server, path):
    body = SMALLEST[path] | {"ignore_eos": True}
    one = server.answer(path, body | {"cache_salt": "one"})["usage"]
    three = server.answer(path, body | {"cache_salt": "three", "n": 3})["usage"]
    assert three == one | {"completion_tokens": 12, "total_tokens": one["prompt_tokens"] + 12}


def test_text_offsets_count_characters(server, folder):
    text = "aé<s>b"
    for prompt in (text, read_tokenizer(folder).encode(text).ids):
        body = {"prompt": prompt, "max_tokens": 1, "logprobs": 0, "ignore_eos": True}
        (choice,) = server.answer("completions", body | {"echo": True})["choices"]
        assert choice["text"].startswith(text)
        assert choice["logprobs"]["tokens"][:5] == ["a", r"bytes:\xc3", r"bytes:\xa9", "<s>", "b"]
        assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 5, 6]
        assert server.answer("completions", body)["choices"][0]["logprobs"]["text_offset"] == [6]


def test_an_answers_offsets_follow_its_text_whole_and_streamed(server):
    request = {"model": "tiny", "prompt": "ab", "logprobs": 0, "extra_body": {"grammar": 'root ::= "é€x"'}}
    (whole,) = server.client.completions.create(**request).choices
    assert (whole.text, whole.logprobs.text_offset) == ("é€x", [2, 2, 3, 3, 3, 4])
    chunks = [chunk.choices[0] for chunk in server.client.completions.create(**request, stream=True)]
    assert [(chunk.text, chunk.logprobs.text_offset) for chunk in chunks] == [
        ("é", [2, 2]),
        ("€", [3, 3, 3]),
        ("x", [4]),
        ("", []),
    ]
    hidden = {"prompt": "ab", "logprobs": 0, "max_tokens": 2, "logit_bias": {"256": 100}}
    (choice,) = server.answer("completions", hidden)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("", [2, 2])


@pytest.mark.parametrize(
    ("path", "specification"),
    [
        (CHAT, chat.completion_create_params.CompletionCreateParamsStreaming),
        ("completions", completion_create_params.CompletionCreateParamsStreaming),
        ("embeddings", EmbeddingCreateParams),
    ],
)
def test_every_field_of_openai_is_known_and_may_be_null(server, path, specification):
    assert set(specification.__annotations__) <= set(BODIES[path].model_fields)
    assert server.answer(path, dict.fromkeys(specification.__annotations__) | SMALLEST[path])


HARMLESS = {
    CHAT: {
        **{"reasoning_effort": "low", "verbosity": "low", "modalities": ["text"], "store": True},
        **{"prediction": {"type": "content", "content": "a"}, "prompt_cache_retention": "24h"},
        **{"prompt_cache_options": {"ttl": "30m"}, "functions": [], "function_call": "none", "tools": []},
        **{"logprobs": False, "top_logprobs": 0, "tool_choice": "none", "metadata": {"a": "b"}},
    },
    "completions": {"best_of": 1, "suffix": "", "user": "me", "logit_bias": {}, "stop": [""], "top_p": 1},
}


@pytest.mark.parametrize("path", list(HARMLESS))
def test_what_cannot_change_the_answer_is_accepted(server, path):
    def choices(**fields):
        return server.answer(path, SMALLEST[path] | fields)["choices"]

    assert choices(**HARMLESS[path]) == choices() == choices(temperature=2, top_p=0)
    sampled = {"temperature": 2, "seed": -1}
    assert choices(**sampled, top_k=0) == choices(**sampled, top_k=-1) == choices(**sampled) != choices()


def test_null_content_and_the_newer_name_of_max_tokens(server):
    messages = [*HELLO, {"role": "assistant", "content": None}, *HELLO]
    body = {"messages": messages, "max_tokens": 5, "max_completion_tokens": 2, "ignore_eos": True}
    assert server.answer(CHAT, body)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("path", list(BODIES))
def test_a_field_of_a_wrong_type_is_named(server, path):
    for name, field in BODIES[path].model_fields.items():
        takes_text = "str" in str(field.annotation)
        takes_flag = "bool" in str(field.annotation)
        for value in [[[[]]], 1 if takes_flag else True, *["1", "false"] * (not takes_text)]:
            error = server.refusal(path, SMALLEST[path] | {name: value})
            assert error["param"].startswith(name) and name in error["message"], (value, error)


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (CHAT, {"ignore_eos": "false"}, "ignore_eos", "ignore_eos is 'false', but must be a valid boolean"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"temprature": 1}, "temprature", "did you mean 'temperature'"),
        (CHAT, {"messages": None}, "messages", "has no messages"),
        (CHAT, {"messages": [{"role": "user", "content": 1}]}, "messages[0].content", "a list of parts"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]", "must be 'text'"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type", "'function'"),
        (CHAT, {"tools": [{"function": {"name": "a", "strict": 1}}]}, "tools[0].function.strict", "boolean"),
        (CHAT, {"functions": [{"name": "a"}]}, "functions", "give them as tools"),
        (CHAT, {"web_search_options": {}}, "web_search_options", "not implemented"),
        (CHAT, {"stream_options": {"include_usage": "no"}}, "stream_options.include_usage", "boolean"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "has no"),
        (CHAT, {"presence_penalty": 3}, "presence_penalty", "from -2 to 2"),
        ("completions", {"best_of": 2}, "best_of", "raise n"),
        ("completions", {"suffix": "a"}, "suffix", "not implemented"),
        ("completions", {"prompt": []}, "prompt", "an empty list"),
        ("embeddings", {"input": []}, "input", "an empty list"),
        ("embeddings", {"input": [1, 2]}, "input", "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [[1, 2]]}, "input", "has token ids"),
        ("embeddings", {"dimensions": 17}, "dimensions", "have 16"),
    ],
)
def test_refusals_say_what_is_needed(server, path, fields, param, words):
    error = server.refusal(path, SMALLEST[path] | fields)
    assert error["param"] == param and words in error["message"]


def assert_too_long(server, path, body):
    error = server.refusal(path, body)
    assert (error["code"], error["param"]) == ("context_length_exceeded", next(iter(body)))
    assert "maximum context length" in error["message"]
    assert path == "embeddings" or "truncate" not in error["message"]


@pytest.mark.parametrize("length", [701, 200_000])
def test_a_prompt_above_the_context(server, length):
    text = "a" * length
    assert_too_long(server, CHAT, {"messages": [{"role": "user", "content": text}]})
    assert_too_long(server, "completions", {"prompt": text, "n": 128, "stream": True})
    assert_too_long(server, "embeddings", {"input": ["a", text]})


def test_the_pool_refuses_a_longer_prompt_and_ends_a_longer_answer(folder):
    with serving(folder, "--pool-tokens=128") as server:
        assert_too_long(server, "completions", {"prompt": "a" * 300})
        assert_too_long(server, CHAT, {"messages": [{"role": "user", "content": "a" * 300}]})
        for path in (CHAT, "completions"):
            reply = server.answer(path, SMALLEST[path] | {"max_tokens": 10**6, "ignore_eos": True})
            assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 129)


def test_embeddings(server):
    texts = ["a cat", "b"]
    expected = Encoder(ENCODER, threads=1).embed(texts)
    for form in (openai.omit, "float"):
        reply = server.client.embeddings.create(model="any", input=texts, encoding_format=form)
        assert np.array_equal([entry.embedding for entry in reply.data], expected)
    assert reply.usage.prompt_tokens == 9
    (short,) = server.client.embeddings.create(model="any", input="b", dimensions=5).data
    assert short.embedding == pytest.approx(expected[1, :5] / np.linalg.norm(expected[1, :5]))


def test_models_by_name(server):
    assert [model.id for model in server.client.models.list()] == ["tiny", "encoder_v3"]
    assert server.client.models.retrieve("tiny").id == "tiny"
    assert server.refusal("models/other/tiny", None, 404)["code"] == "model_not_found"
