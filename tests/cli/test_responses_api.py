"""/v1/responses, by the openai package and its types."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types import responses
from replies import call, said
from scripted_server import CITY, LOOP, WEATHER, checked_events, scripted_server, stall_and_fail

from catlass_ep import InputError
from catlass_ep._engine.sampling import Sampler
from catlass_ep._serve.openai.responses.body import ResponseBody

TOOL = {"type": "function", "name": "weather", "description": "Tells it", "parameters": CITY, "strict": True}


@pytest.fixture(scope="module")
def server(reasoning_export):
    with scripted_server(reasoning_export) as started:
        yield started


def create(server, reply="</think>Yes", **fields):
    """Returns the checked response, and the prompt."""
    with server.saying(reply) as prompts:
        raw = server.openai.responses.with_raw_response.create(extra_body={"input": "Hi"} | fields)
    return responses.Response.model_validate_json(raw.http_response.read()), prompts[0]


def stream(server, reply, **fields):
    with server.saying(reply):
        raw = server.openai.responses.with_raw_response.create(input="Hi", stream=True, **fields)
        return checked_events(raw, responses.ResponseStreamEvent)


def test_a_streamed_loop_of_calls_gives_the_prompts_of_chat_completions(server):
    items = said("Weather?")
    with server.saying(*LOOP) as prompts:
        for _ in LOOP:
            with server.openai.responses.stream(
                model="tiny", instructions="Be brief.", input=items, tools=[TOOL]
            ) as events:
                response = events.get_final_response()
            items += response.output
            for item in response.output:
                if item.type == "function_call":
                    result = WEATHER[item.parsed_arguments["city"]]
                    items.append({"type": "function_call_output", "call_id": item.call_id, "output": result})
    assert (response.status, response.output_text) == ("completed", "Take a coat.")
    assert response.usage.input_tokens_details.cached_tokens > 0
    assert (
        f"Two cities.I will look.\n{call(city='Oslo')}\n{call(city='Rome')}<|turn|>tool\nrain" in prompts[2]
    )

    messages = [{"role": "system", "content": "Be brief."}, *said("Weather?")]
    tool = {"type": "function", "function": {key: TOOL[key] for key in TOOL if key != "type"}}
    with server.saying(*LOOP) as chat_prompts:
        for _ in LOOP:
            with server.openai.chat.completions.stream(
                model="tiny", messages=messages, tools=[tool]
            ) as events:
                message = events.get_final_completion().choices[0].message
            messages.append(message)
            for made in message.tool_calls or ():
                result = WEATHER[made.function.parsed_arguments["city"]]
                messages.append({"role": "tool", "tool_call_id": made.id, "content": result})
    assert (message.content, chat_prompts) == ("Take a coat.", prompts)


def test_events_come_in_order_and_add_up_to_the_whole_response(server):
    events = stream(server, LOOP[0], tools=[TOOL])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [
        name for name, _ in itertools.groupby(event["type"].removeprefix("response.") for event in events)
    ]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    calls = item("function_call_arguments.delta", "function_call_arguments.done") * 2
    assert names == [
        "created",
        "in_progress",
        *text("reasoning_text"),
        *text("output_text"),
        *calls,
        "completed",
    ]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    streamed = ["".join(e.get("delta", "") for e in events if e.get("item_id") == x["id"]) for x in output]
    assert streamed == ["Two cities.", "I will look.", '{"city": "Oslo"}', '{"city": "Rome"}']
    whole, _ = create(server, LOOP[0], tools=[TOOL])
    assert [getattr(x, "arguments", "") or x.content[0].text for x in whole.output] == streamed
    assert whole.usage.output_tokens_details.reasoning_tokens == len("Two cities.") + 1


def test_half_a_call_is_never_sent(server):
    loose = TOOL | {"strict": False}
    malformed = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo" ]'
    events = stream(server, f"</think>{malformed}", tools=[loose])
    assert not any("function_call" in json.dumps(event) for event in events)
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == malformed
    response = stream(server, f"</think>{call(city='Oslo')}", tools=[loose], max_output_tokens=45)[-1][
        "response"
    ]
    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [(item["type"], item["status"]) for item in response["output"]] == [("message", "incomplete")]


def test_structured_output(server):
    class Age(pydantic.BaseModel):
        age: Literal[41]

    with server.saying("So.</think>He is old.") as prompts:
        response = server.openai.responses.parse(model="tiny", input="Age?", text_format=Age)
    assert response.output_parsed == Age(age=41) and '"const": 41' in prompts[0]
    response, _ = create(server, '</think>{"a": 1}', text={"format": {"type": "json_object"}})
    assert (response.output_text, response.text.format.type) == ('{"a": 1}', "json_object")


def test_reasoning_comes_back_in_any_of_its_fields(server):
    first, _ = create(server, "A thought.</think>Yes", include=["reasoning.encrypted_content"])
    thought, answer = (item.model_dump(exclude_none=True) for item in first.output)
    forms = [
        {"content": thought["content"]},
        {"encrypted_content": thought["encrypted_content"]},
        {
            "encrypted_content": "of another server",
            "summary": [{"type": "summary_text", "text": "A thought."}],
        },
    ]
    for form in forms:
        items = [*said("Hi"), {"type": "reasoning", **form}, answer, *said("More")]
        assert "assistant\nA thought.Yes<|turn|>user" in create(server, input=items)[1]
    assert "thought" not in create(server, input=items, reasoning={"context": "current_turn"})[1]
    response, prompt = create(server, "Yes", reasoning={"effort": "none"})
    assert prompt.endswith("<think></think>") and [item.type for item in response.output] == ["message"]


def test_a_namespace_is_part_of_the_name_only_for_the_model(server):
    tools = [TOOL, {"type": "namespace", "name": "sky", "description": "Above", "tools": [TOOL]}]
    choice = {"type": "function", "name": "weather", "namespace": "sky"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [choice]}
    for tool_choice in (choice, allowed):
        reply = "</think>" + call("sky.weather", city="Oslo")
        response, prompt = create(server, reply, tools=tools, tool_choice=tool_choice)
        (made,) = response.output
        assert (made.namespace, made.name) == ("sky", "weather") and "['weather', 'sky.weather']" in prompt
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "rain"}
    items = [*said("Hi"), made.model_dump(), result]
    assert call("sky.weather", city="Oslo") in create(server, input=items, tools=tools)[1]


def test_what_codex_adds_changes_nothing(server):
    added = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"thread_id": "a"},
        "reasoning": {"summary": "auto"},
        "tools": [TOOL, {"type": "web_search", "external_web_access": False}],
        "input": [
            {"type": "message", "id": "a", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        ],
    }
    assert create(server, **added)[1] == create(server, tools=[TOOL])[1]


def test_every_field_of_openai_is_known_and_may_be_null(server):
    names = responses.response_create_params.ResponseCreateParamsStreaming.__annotations__
    assert set(names) <= set(ResponseBody.model_fields)
    response, _ = create(server, **dict.fromkeys(names) | {"input": "Hi"})
    assert response.output_text == "Yes"
    assert server.openai.responses.input_tokens.count(input="Hi").input_tokens == response.usage.input_tokens


FILE = {"type": "input_file", "file_data": "data:,"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "store false"),
        ({"input": said([FILE])}, "input[0].content[0].type", "'input_file', but must be input_text"),
        (
            {"input": [{"type": "function_call_output", "output": [FILE]}]},
            "input[0].output[0].type",
            "files and audio",
        ),
        ({"input": [{"type": "function_call", "name": "a", "call_id": "a"}]}, "input[0].arguments", "has no"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "b" * 800}, "input", "maximum context length"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].external_web_access", "no tools of its own"),
        ({"tools": [{"type": "custom", "name": "a"}]}, "tools[0].type", "no other is implemented"),
        ({"background": True}, "background", "stores no responses"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"max_tokens": 5}, "max_tokens", "did you mean 'max_output_tokens'"),
    ],
)
def test_refusals_say_what_is_needed(server, fields, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        create(server, **fields)
    assert caught.value.param == param and words in caught.value.body["message"]


@pytest.mark.parametrize("path", ["responses", "chat/completions"])
def test_a_stream_is_kept_alive_before_its_first_token(server, monkeypatch, path):
    has_comment = stall_and_fail(monkeypatch)
    body = {"input" if path == "responses" else "messages": said("Hi"), "stream": True}
    with server.openai.post(
        path, body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
    ) as events:
        lines = events.response.iter_lines()
        assert ": still working" in lines
        has_comment.set()
        assert "no luck" in "".join(lines)


def test_an_error_in_a_stream_ends_it_with_events(server, monkeypatch):
    def fail(*_):
        raise InputError("no luck")

    monkeypatch.setattr(Sampler, "pick", fail)
    *_, error, failed = stream(server, "")
    assert (error["type"], error["message"], failed["type"]) == ("error", "no luck", "response.failed")
    with pytest.raises(openai.APIError, match="no luck"):
        list(server.openai.responses.create(input="Hi", stream=True))
