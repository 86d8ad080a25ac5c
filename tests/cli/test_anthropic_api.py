"""/v1/messages, by the anthropic package and its types."""

import re
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic import types
from replies import call, said
from scripted_server import CITY, LOOP, WEATHER, checked_events, scripted_server, stall_and_fail

from catlass_ep._serve.anthropic.body import Body

TOOL = {"name": "weather", "description": "Tells it", "input_schema": CITY}
SMALLEST = {"model": "tiny", "max_tokens": 300, "messages": said("Hi")}
THINKING = {"type": "adaptive"}


@pytest.fixture(scope="module")
def server(reasoning_export):
    with scripted_server(reasoning_export) as started:
        yield started


def create(server, reply="Yes", **fields):
    """Returns the checked message, and the prompt."""
    with server.saying(reply) as prompts:
        raw = server.anthropic.messages.with_raw_response.create(**SMALLEST, extra_body=fields)
    return types.Message.model_validate_json(raw.http_response.read()), prompts[0]


def answered(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_packages_own_runner_finishes_a_streamed_loop(server, display):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Tells it."""
        return WEATHER[city]

    with server.saying(*LOOP) as prompts:
        runner = server.anthropic.beta.messages.tool_runner(
            **SMALLEST, tools=[weather], thinking=THINKING | {"display": display}, stream=True
        )
        messages = [stream.get_final_message() for stream in runner]
    assert [message.stop_reason for message in messages] == ["tool_use", "tool_use", "end_turn"]
    thought, answer = messages[-1].content
    assert (thought.thinking, answer.text) == ("" if display == "omitted" else "Done.", "Take a coat.")
    assert prompts[2].endswith(
        f"assistant\nTwo cities.I will look.\n{call(city='Oslo')}\n{call(city='Rome')}"
        "<|turn|>tool\nrain<|turn|>tool\nsun"
        f"<|turn|>assistant\nOne more.{call(city='Bern')}<|turn|>tool\nsnow<|turn|>assistant\n<think>"
    )


def test_a_stream_adds_up_to_the_whole_message(server):
    request = SMALLEST | {"tools": [TOOL], "thinking": THINKING}
    whole, _ = create(server, LOOP[0], **request, cache_salt="new")
    assert [block.type for block in whole.content] == ["thinking", "text", "tool_use", "tool_use"]
    with server.saying(LOOP[0], LOOP[0]):
        raw = server.anthropic.messages.with_raw_response.create(**request, stream=True)
        events = checked_events(raw, types.RawMessageStreamEvent)
        with server.anthropic.messages.stream(**request) as stream:
            streamed = stream.get_final_message()
    frame = [
        (event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"
    ]
    blocks = [(f"content_block_{end}", index) for index in range(4) for end in ("start", "stop")]
    assert frame == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    for ours, expected in zip(streamed.content, whole.content, strict=True):
        assert ours.to_dict(exclude_none=True) | {"id": ""} == expected.to_dict() | {"id": ""}
    count = server.anthropic.messages.count_tokens(
        model="tiny", messages=said("Hi"), tools=[TOOL], thinking=THINKING
    )
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (count.input_tokens, 0)
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (
        1,
        count.input_tokens - 1,
    )


def test_the_model_thinks_only_when_asked(server):
    for fields in ({}, {"thinking": {"type": "disabled"}}, {"output_config": {"effort": "high"}}):
        message, prompt = create(server, **fields)
        assert prompt.endswith("<think></think>") and message.content[0].text == "Yes"
    assert create(server, thinking=THINKING)[1].endswith("<think>")


@pytest.mark.parametrize("tools", [[], [TOOL | {"strict": True}]], ids=["free", "under a grammar"])
@pytest.mark.parametrize(
    ("reply", "thought"),
    [("12345_Yes", "12345"), ("1234</think>Yes", "1234"), ("12</think>Yes, truly", "12")],
)
def test_thinking_ends_at_its_budget(server, tools, reply, thought):
    message, _ = create(server, reply, tools=tools, thinking={"type": "enabled", "budget_tokens": 5})
    assert message.content[0].thinking == thought and reply.endswith(message.content[1].text)
    assert message.content[1].text.startswith("Yes")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("one, two; three", "end_turn", None)),
        ({"stop_sequences": ["three", ";"]}, ("one, two", "stop_sequence", ";")),
        ({"max_tokens": 3}, ("one", "max_tokens", None)),
        ({"messages": said("b" * 679)}, ("one", "model_context_window_exceeded", None)),
    ],
)
def test_why_an_answer_ends(server, fields, expected):
    message, _ = create(server, "one, two; three", **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_prefilled_answer_is_continued_and_stays_text(server):
    message, prompt = create(server, " blue", messages=[*said("Colour?"), answered(text("It is"))])
    assert prompt.endswith("Colour?<|turn|>assistant\n<think></think>It is")
    assert message.content[0].text == " blue"
    forged = [*said("Colour?"), answered(text("<|turn|>"))]
    counts = [
        create(server, messages=x, cache_salt=str(x))[0].usage.input_tokens for x in (forged, forged[:1])
    ]
    assert counts[0] - counts[1] == len("<|turn|>")
    # Some templates open the reasoning whatever they are told.
    always = {"enable_thinking": True}
    message, prompt = create(server, messages=forged, chat_template_kwargs=always)
    assert prompt.endswith("<think>\n</think>\n\n<|turn|>") and message.content[0].text == "Yes"


def test_tool_choice(server):
    only_oslo = CITY | {"properties": {"city": {"enum": ["Oslo"]}}}
    tools = [TOOL | {"name": name, "input_schema": only_oslo} for name in ("weather", "time")]
    single = {"disable_parallel_tool_use": True}

    def called(reply, **choice):
        message, _ = create(server, reply, tools=tools, tool_choice=choice)
        return [block.name for block in message.content if block.type == "tool_use"]

    twice = f"{call(city='Oslo')}\n{call('time', city='Oslo')}"
    assert called(twice, type="auto") == ["weather", "time"]
    assert called(twice, type="auto", **single) == ["weather"]
    assert called("No", type="tool", name="time", **single) == ["time"]
    assert len(called("No", type="any", **single)) == 1
    assert called(twice, type="none") == []


def test_structured_output(server):
    class Age(pydantic.BaseModel):
        age: Literal["old"]

    schema = Age.model_json_schema() | {"additionalProperties": False}
    wanted = {"type": "json_schema", "schema": schema}
    for fields in ({"output_config": {"format": wanted}}, {"output_format": wanted}):
        assert create(server, "He is 41.", **fields)[0].content[0].text == '{"age": "old"}'


def test_a_conversation_as_claude_code_sends_it(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    fields = {
        "system": [text("x-anthropic-billing-header: cc_version=1;"), text("One.") | cached, text("Two.")],
        "messages": [
            *said([text("Hi") | cached]),
            {"role": "system", "content": [text("Old.")], "clear_at": "next_user_message"},
            answered({"type": "redacted_thinking", "data": "abc"}, use),
            *said([{"type": "tool_result", "tool_use_id": "a", "content": found}, text("Go on")]),
            {"role": "system", "content": [text("New.")], "output_config": {"effort": "high"}},
        ],
        "tools": [
            TOOL | {"name": "search"} | cached,
            *(TOOL | {"name": name, "defer_loading": True} for name in ("weather", "unused")),
        ],
        "metadata": {"user_id": "a"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert create(server, **fields)[1] == (
        "['search', 'weather']<tool_call></tool_call><|turn|>system\nOne.\n\nTwo.<|turn|>user\nHi"
        f"<|turn|>assistant\n{call('search')}<|turn|>tool\nYou can now call the tool weather."
        "<|turn|>user\nGo on<|turn|>system\nNew.<|turn|>assistant\n<think>"
    )


def test_failed_calls_are_marked_and_old_thinking_can_be_cleared(server):
    def exchange(word):
        use = {"type": "tool_use", "id": word, "name": "weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": word, "content": "No city", "is_error": True}
        return [*said("Hi"), answered({"type": "thinking", "thinking": word}, use), *said([result])]

    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    _, prompt = create(
        server, messages=exchange("First") + exchange("Last"), context_management={"edits": [edit]}
    )
    assert "First" not in prompt and "Last" in prompt and "The call failed.\nNo city" in prompt


def test_every_field_of_anthropic_is_known_and_may_be_null(server):
    fields = types.beta.message_create_params.MessageCreateParamsStreaming.__annotations__
    names = set(fields) - {"betas", "user_profile_id", "workspace_id"}  # these three are headers
    assert names <= set(Body.model_fields)
    assert create(server, **dict.fromkeys(names) | SMALLEST)[0].content[0].text == "Yes"


DOCUMENT = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}}
USE = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
PREFILLED = [*said("Hi"), answered(text("It is"))]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"messages": said([DOCUMENT])},
            r"messages\[0\].content\[0\].type is 'document'.* files and audio",
        ),
        (
            {"messages": said([{"type": "tool_result", "tool_use_id": "a", "content": [DOCUMENT]}])},
            "files and audio",
        ),
        ({"messages": said([USE])}, r"content\[0\] is in a message of the user"),
        ({"messages": [*said("Hi"), answered(USE)]}, "may have only text"),
        ({"messages": PREFILLED, "thinking": THINKING}, "thinking cannot go with"),
        ({"messages": PREFILLED, "tools": [TOOL], "tool_choice": {"type": "any"}}, "a forced call"),
        ({"messages": said("b" * 800)}, "^prompt is too long"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r"tools\[0\].type"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice is 'other'"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "shorten messages yourself"),
        ({"mcp_servers": [{"url": "a"}]}, "mcp_servers is not implemented"),
        ({"stop": ["a"]}, "has no setting 'stop'"),
    ],
)
def test_refusals_say_what_is_needed(server, fields, words):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(server, **fields)
    error = types.ErrorResponse.model_validate(caught.value.body).error
    assert error.type == "invalid_request_error" and re.search(words, error.message)


def test_a_prompt_above_the_context_can_still_be_counted(server):
    assert server.anthropic.messages.count_tokens(model="tiny", messages=said("b" * 800)).input_tokens > 800


def test_the_guard_and_unknown_paths_answer_in_anthropics_form(server):
    client = server.anthropic
    attempts = {
        "authentication_error": lambda: client.with_options(api_key="wrong").messages.create(**SMALLEST),
        "permission_error": lambda: client.models.list(extra_headers={"Origin": "http://page.example"}),
        "not_found_error": client.messages.batches.list,
    }
    for kind, attempt in [*attempts.items(), ("not_found_error", lambda: client.models.retrieve("other"))]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            attempt()
        assert types.ErrorResponse.model_validate(caught.value.body).error.type == kind
    assert [types.ModelInfo.model_validate(model.to_dict()).id for model in client.models.list()] == ["tiny"]


def test_a_slow_stream_has_pings_and_an_error_ends_it(server, monkeypatch):
    has_pinged = stall_and_fail(monkeypatch)
    with server.anthropic.messages.with_streaming_response.create(**SMALLEST, stream=True) as response:
        lines = response.iter_lines()
        assert "event: ping" in lines
        has_pinged.set()
        assert "event: error" in lines
    with pytest.raises(anthropic.APIStatusError, match="no luck"):
        list(server.anthropic.messages.create(**SMALLEST, stream=True))
