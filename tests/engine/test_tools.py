"""Reasoning, tools and schemas together in LLM.chat, on a model that is scripted."""

import json
import shutil

import pytest
from replies import REASONING_TEMPLATE, call, said, scripted, tool

from catlass_ep import LLM, InputError
from catlass_ep._engine.chat import ChatPrompt
from catlass_ep._engine.chat_input import ChatInput

CITY = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"], "additionalProperties": False}
TOOLS = [tool("weather", **CITY), tool("time", properties={})]
AGE = {
    "type": "object",
    "properties": {"age": {"const": 41}},
    "required": ["age"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(reasoning_export):
    return LLM(reasoning_export)


def chat(llm, script, messages=None, **settings):
    with scripted(llm, script):
        return llm.chat(messages or said("Hi"), **settings)


def prompt_of(llm, messages, settings=None, **chat):
    tokenizer = llm._engine.tokenizer
    turn = ChatPrompt(llm._engine, ChatInput(messages, **chat), settings or {}).turn()
    return tokenizer.decode(turn.request.prompt, tokenizer.added_ids)


def test_a_tool_loop_with_reasoning_and_a_schema(llm):
    messages = said("Hi")
    first = chat(llm, f"Ask first.</think>\n\n{call(city='Oslo')}", messages, tools=TOOLS, json_schema=AGE)
    assert (first.reasoning, first.text, first.finish) == ("Ask first.", "", "tool_calls")
    assert [found[1:] for found in first.tool_calls] == [("weather", {"city": "Oslo"})]
    messages += [first.message, {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "Wet"}]
    assert f"Ask first.{call(city='Oslo')}<|turn|>tool\nWet" in prompt_of(llm, messages, tools=TOOLS)
    second = chat(
        llm, "So.</think>It is wet.", messages, tools=TOOLS, json_schema=AGE, logit_bias=no_calls(llm)
    )
    assert (second.reasoning, second.text, second.finish) == ("So.", '{"age": 41}', "stop")


def no_calls(llm):
    return {llm._engine.tokenizer.added_ids["<tool_call>"]: -100}


def test_the_model_sees_the_schema(llm):
    for messages in (said("Bob is 41."), [{"role": "system", "content": "Be brief."}, *said("Bob is 41.")]):
        found = prompt_of(llm, messages, {"json_schema": AGE})
        assert json.dumps(AGE) in found and found.count("<|turn|>system") == 1


@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_forced_call_comes_after_the_reasoning(llm, choice):
    result = chat(
        llm, "Hm.</think>No, thanks.", tools=TOOLS[:1], tool_choice=choice, parallel_tool_calls=False
    )
    assert (result.reasoning, result.text, result.finish) == ("Hm.", "", "tool_calls")
    assert result.tool_calls[0].arguments == {"city": "Oslo"}


@pytest.mark.parametrize(("strict", "city"), [(None, "Rome"), (False, "Rome"), (True, "Oslo")])
def test_a_strict_tool_is_enforced(llm, strict, city):
    script = f"</think>Sure.\n{call(city='Rome')}"
    result = chat(llm, script, tools=[tool("weather", strict, **CITY)])
    assert (result.text, result.tool_calls[0].arguments) == ("Sure.", {"city": city})


def test_the_model_is_told_when_it_must_choose_among_calls(llm):
    cases = [(TOOLS, "required", True), (TOOLS[:1], "required", False), (TOOLS, "auto", False)]
    for tools, choice, is_told in cases:
        assert (
            "only with tool calls" in prompt_of(llm, said("Hi"), tools=tools, tool_choice=choice)
        ) == is_told


def test_a_tool_that_is_not_allowed_is_shown_but_cannot_be_called(llm):
    prompt = ChatPrompt(llm._engine, ChatInput(said("Hi"), TOOLS, allowed_tools=["time"]), {})
    turn = prompt.turn()
    with scripted(llm, '</think><tool_call>\n{"name": "weat", "arguments": {}}\n</tool_call>'):
        for _, piece in llm._engine.follow([turn.request]):
            turn.add(piece)
    assert [found.name for found in turn.result().tool_calls] == ["time"]
    assert "weather" in prompt_of(llm, said("Hi"), tools=TOOLS, allowed_tools=["time"])
    unasked = chat(llm, f"</think>{call()}", tools=TOOLS, tool_choice="none")
    assert not unasked.tool_calls and unasked.finish == "stop"


@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_without_parallel_calls_the_model_stops_after_the_first(llm, parallel, count):
    script = f"</think>{call(city='Oslo')}\n{call('time')}"
    result = chat(llm, script, tools=TOOLS, parallel_tool_calls=parallel)
    assert (len(result.tool_calls), result.finish, result.text) == (count, "tool_calls", "")
    assert (result.completion_tokens < len(llm._engine.tokenizer.encode_continuation(script))) != parallel


def test_a_model_that_repeats_its_calls_is_stopped(llm):
    script = "</think>" + f"{call(city='Oslo')}\n{call('time')}\n" * 4
    result = chat(llm, script, tools=TOOLS)
    assert ([found.name for found in result.tool_calls], result.finish, result.text) == (
        ["weather", "time", "weather", "time", "weather"],
        "tool_calls",
        "",
    )
    assert result.completion_tokens < 0.7 * len(llm._engine.tokenizer.encode_continuation(script))


def test_a_stop_string_ends_only_the_answer(llm):
    result = chat(llm, "One. Two.</think>Three. Four.", stop=".")
    assert (result.reasoning, result.text, result.finish) == ("One. Two.", "Three", "stop")
    assert result.completion_tokens == len("One. Two.Three.") + 1
    assert chat(llm, f"</think>{call(city='a.b')}", stop=".", tools=TOOLS).tool_calls[0].arguments == {
        "city": "a.b"
    }


def test_reasoning_effort_turns_reasoning_off(llm):
    result = chat(llm, "<think>Hm.", reasoning_effort="none", json_schema=AGE)
    assert (result.reasoning, result.text) == ("", '{"age": 41}')
    assert chat(llm, "Hm.", reasoning_effort="high").reasoning == "Hm."
    with pytest.raises(InputError, match="reasoning_effort is 'some'"):
        llm.chat(said("Hi"), reasoning_effort="some")


def test_generate_closes_the_thought_before_a_schema(llm):
    tokenizer = llm._engine.tokenizer
    assert tokenizer.decode(tokenizer.encode("Hi", skip_reasoning=True), ["</think>"]).endswith(
        "</think>\n\n"
    )
    schema = {"type": "string", "maxLength": 20}
    closed = "<|turn|>user\nHi<|turn|>assistant\n<think>\n</think>\n\n"
    assert llm.generate("Hi", json_schema=schema) == llm.generate(
        closed, json_schema=schema, chat_template=False
    )


def test_tools_are_refused_if_their_calls_could_not_be_read(reasoning_export, tmp_path):
    copy = shutil.copytree(reasoning_export, tmp_path / "copy")
    (copy / "chat_template.jinja").write_text(
        REASONING_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}")
    )
    with pytest.raises(InputError, match="writes calls in a form that cannot be read"):
        LLM(copy).chat(said("Hi"), tools=TOOLS)


def test_whether_the_model_reasons_is_read_from_the_real_prompt(reasoning_export, tmp_path):
    copy = shutil.copytree(reasoning_export, tmp_path / "copy")
    (copy / "chat_template.jinja").write_text(
        REASONING_TEMPLATE.replace("enable_thinking is false", "'/no' in messages[-1].content")
    )
    llm = LLM(copy)
    assert [chat(llm, "Four", said(text)).text for text in ("2+2?", "2+2? /no")] == ["", "Four"]
