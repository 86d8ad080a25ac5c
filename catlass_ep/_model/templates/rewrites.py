"""Ways to restate a conversation for a template that would refuse it, or leave a part of it out."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import xxhash

from catlass_ep._model.messages import (
    REASONING_FIELDS,
    Conversation,
    Message,
    as_paragraphs,
    text_of,
    with_instruction,
)
from catlass_ep._model.replies.formats import CallFormat
from catlass_ep._model.replies.reader import CALL_ID_LENGTH
from catlass_ep._model.replies.writer import write_calls

Rewrite = Callable[[Conversation], Conversation]

# Stands for a turn in which nothing was said. Some templates refuse an empty one.
_SILENCE = "..."


def _each_message(conversation: Conversation, change: Callable[[Message], Message]) -> Conversation:
    return replace(conversation, messages=list(map(change, conversation.messages)))


def texts_as_parts(conversation: Conversation) -> Conversation:
    def change(message: Message) -> Message:
        content = message["content"]
        return (
            {**message, "content": [{"type": "text", "text": content}]}
            if isinstance(content, str)
            else message
        )

    return _each_message(conversation, change)


def parts_as_lines(role: str, conversation: Conversation) -> Conversation:
    def change(message: Message) -> Message:
        return {**message, "content": text_of(message)} if message["role"] == role else message

    return _each_message(conversation, change)


def merge_neighbours(conversation: Conversation) -> Conversation:
    """For templates that insist on alternating roles."""
    merged: list[Message] = []
    for message in conversation.messages:
        before = merged[-1] if merged else None
        is_plain = before is not None and "tool_calls" not in before and message["role"] != "tool"
        if before and is_plain and before["role"] == message["role"]:
            merged[-1] = {**before, **message, "content": as_paragraphs(text_of(before), text_of(message))}
        else:
            merged.append(message)
    return replace(conversation, messages=merged)


def system_as_user(conversation: Conversation) -> Conversation:
    def change(message: Message) -> Message:
        return {**message, "role": "user"} if message["role"] == "system" else message

    return _each_message(conversation, change)


def merge_system_messages(conversation: Conversation) -> Conversation:
    """Most templates take only one, at the start."""
    systems = [message for message in conversation.messages if message["role"] == "system"]
    if not systems or systems == [conversation.messages[0]]:
        return conversation
    others = [message for message in conversation.messages if message["role"] != "system"]
    return replace(
        conversation, messages=[{**systems[0], "content": as_paragraphs(*map(text_of, systems))}, *others]
    )


def tools_in_system_field(conversation: Conversation) -> Conversation:
    """Phi-4's template reads them there, as JSON text."""
    if not conversation.tools:
        return conversation
    system, *others = with_instruction(conversation.messages, "")
    tools = json.dumps([tool["function"] for tool in conversation.tools], ensure_ascii=False)
    return replace(conversation, messages=[{**system, "tools": tools}, *others], tools=())


def tools_in_system_text(calls: CallFormat, conversation: Conversation) -> Conversation:
    """For a model that can call tools, but whose template leaves describing them to the caller."""
    if not conversation.tools:
        return conversation
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools]
    example = write_calls(calls, [{"name": "TOOL_NAME", "arguments": {"PARAMETER": "VALUE"}}])
    text = as_paragraphs("You can call these tools:", "\n".join(lines), "Write a call like this:", example)
    return replace(conversation, messages=with_instruction(conversation.messages, text), tools=())


def complete_tools(conversation: Conversation) -> Conversation:
    """A tool's description and parameters are optional, but some templates fail without them."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = []
    for tool in conversation.tools:
        function = {key: value for key, value in tool["function"].items() if value is not None}
        missing = {key: value for key, value in defaults.items() if key not in function}
        tools.append({"type": "function", **tool, "function": function | missing})
    return replace(conversation, tools=tools)


def shorten_call_ids(conversation: Conversation) -> Conversation:
    def short(call_id: object) -> str:
        text = str(call_id)
        is_fit = len(text) == CALL_ID_LENGTH and text.isalnum()
        return text if is_fit else xxhash.xxh3_64_hexdigest(ascii(text).encode())[:CALL_ID_LENGTH]

    def change(message: Message) -> Message:
        if message["role"] == "tool":
            return {**message, "tool_call_id": short(message.get("tool_call_id"))}
        calls = [{**call, "id": short(call.get("id"))} for call in message.get("tool_calls", [])]
        return {**message, "tool_calls": calls} if calls else message

    return _each_message(conversation, change)


def calls_in_text(calls: CallFormat, conversation: Conversation) -> Conversation:
    """Puts each call where the model wrote it, at the end of its message."""

    def change(message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        written = write_calls(calls, [call["function"] for call in message["tool_calls"]])
        text = text_of(message)
        fields = {key: value for key, value in message.items() if key != "tool_calls"}
        return fields | {"content": f"{text}\n{written}" if text else written}

    return _each_message(conversation, change)


def results_as_user(conversation: Conversation) -> Conversation:
    def change(message: Message) -> Message:
        is_result = message["role"] == "tool"
        return (
            {"role": "user", "content": f"The tool returned:\n{text_of(message)}"} if is_result else message
        )

    return _each_message(conversation, change)


def one_call_at_a_time(conversation: Conversation) -> Conversation:
    """Gives each call a message of its own, followed by its result."""
    messages: list[Message] = []
    waiting = list(reversed(conversation.messages))
    while waiting:
        message = waiting.pop()
        if len(message.get("tool_calls", ())) < 2:
            messages.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        messages.extend(_interleaved(message, results))
    return replace(conversation, messages=messages)


def _interleaved(message: Message, results: list[Message]) -> Iterator[Message]:
    calls = message["tool_calls"]
    places = {str(call.get("id")): index for index, call in enumerate(calls)}
    # Results without ids stay in their order.
    results = sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
    for index, call in enumerate(calls):
        first_fields = message if index == 0 else {"role": "assistant", "content": ""}
        yield {**first_fields, "tool_calls": [call]}
        yield from results[index : index + 1]
    yield from results[len(calls) :]


def text_before_calls(conversation: Conversation) -> Conversation:
    """Gives the text a message of its own, since some templates drop it beside a call."""
    return replace(conversation, messages=list(_text_apart(conversation.messages)))


def old_text_before_calls(conversation: Conversation) -> Conversation:
    """gpt-oss's template drops the text beside a call only once an answer has followed."""
    messages = conversation.messages
    answers = (
        index for index, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m
    )
    last_answer = max(answers, default=0)
    return replace(conversation, messages=[*_text_apart(messages[:last_answer]), *messages[last_answer:]])


def _text_apart(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"]:
            yield {"role": "assistant", "content": message["content"]}
            yield {**message, "content": ""}
        else:
            yield message


def reasoning_in_text(conversation: Conversation) -> Conversation:
    """Beside a call, gpt-oss's template has one place for both."""

    def change(message: Message) -> Message:
        if not ("tool_calls" in message and message["content"] and "reasoning_content" in message):
            return message
        fields = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        return fields | {"content": as_paragraphs(message["reasoning_content"], text_of(message))}

    return _each_message(conversation, change)


def question_before_greeting(conversation: Conversation) -> Conversation:
    """For templates that insist on the user speaking first."""
    messages = list(conversation.messages)
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), None)
    if first is not None and messages[first]["role"] == "assistant":
        messages.insert(first, {"role": "user", "content": _SILENCE})
    return replace(conversation, messages=messages)


def answer_after_results(conversation: Conversation) -> Conversation:
    """For templates that let no user speak straight after a tool."""
    messages: list[Message] = []
    for message in conversation.messages:
        if message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": _SILENCE})
        messages.append(message)
    return replace(conversation, messages=messages)


def text_in_result(conversation: Conversation) -> Conversation:
    """Some of Mistral's templates have no other place for the text beside a call."""
    messages = list(conversation.messages)
    for index, (message, result) in enumerate(itertools.pairwise(conversation.messages)):
        if "tool_calls" in message and message["content"] and result["role"] == "tool":
            note = f"With this call, you wrote: {text_of(message)}"
            messages[index] = {**message, "content": ""}
            messages[index + 1] = {**result, "content": as_paragraphs(text_of(result), note)}
    return replace(conversation, messages=messages)
