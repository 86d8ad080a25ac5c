"""Rewrites of a conversation, each for chat templates that would refuse it or drop a part of it.

``ChatTemplate`` finds out which of them a model's template needs.
"""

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

# The content of a turn that we insert. It cannot be empty, because some templates refuse empty turns.
_FILLER = "..."


def per_message(change: Callable[[Message], Message]) -> Rewrite:
    """Turns a function of one message into a rewrite of a whole conversation."""
    return lambda conversation: replace(conversation, messages=list(map(change, conversation.messages)))


@per_message
def texts_as_parts(message: Message) -> Message:
    """For templates that read a message's content only as a list of parts."""
    if not isinstance(message["content"], str):
        return message
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def parts_as_lines(role: str, message: Message) -> Message:
    """For templates that read this role's content only as a single text."""
    return {**message, "content": text_of(message)} if message["role"] == role else message


def merge_neighbours(conversation: Conversation) -> Conversation:
    """Joins consecutive messages of one role, for templates that insist on alternating roles."""
    merged: list[Message] = []
    for message in conversation.messages:
        previous = merged[-1] if merged else {}
        has_same_role = previous.get("role") == message["role"]
        if has_same_role and message["role"] != "tool" and "tool_calls" not in previous:
            merged[-1] = {
                **previous,
                **message,
                "content": as_paragraphs(text_of(previous), text_of(message)),
            }
        else:
            merged.append(message)
    return replace(conversation, messages=merged)


@per_message
def system_as_user(message: Message) -> Message:
    return {**message, "role": "user"} if message["role"] == "system" else message


def merge_system_messages(conversation: Conversation) -> Conversation:
    """Joins all system messages into one at the start, since most templates accept no other."""
    systems = [message for message in conversation.messages if message["role"] == "system"]
    if not systems or systems == [conversation.messages[0]]:
        return conversation
    merged = {**systems[0], "content": as_paragraphs(*map(text_of, systems))}
    others = [message for message in conversation.messages if message["role"] != "system"]
    return replace(conversation, messages=[merged, *others])


def tools_in_system_field(conversation: Conversation) -> Conversation:
    """Phi-4's template reads the tools as JSON text from a field ``tools`` of the system message."""
    if not conversation.tools:
        return conversation
    system, *others = with_instruction(conversation.messages, "")
    tools = json.dumps([tool["function"] for tool in conversation.tools], ensure_ascii=False)
    return replace(conversation, messages=[{**system, "tools": tools}, *others], tools=())


def tools_in_system_text(call_format: CallFormat, conversation: Conversation) -> Conversation:
    """Describes the tools in the system message, if the model can call tools but its template shows none."""
    if not conversation.tools:
        return conversation
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools]
    example = write_calls(call_format, [{"name": "TOOL_NAME", "arguments": {"PARAMETER": "VALUE"}}])
    text = as_paragraphs("You can call these tools:", "\n".join(lines), "Write a call like this:", example)
    return replace(conversation, messages=with_instruction(conversation.messages, text), tools=())


def complete_tools(conversation: Conversation) -> Conversation:
    """Fills in a tool's description and parameters. They are optional, but some templates need them."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    tools = []
    for tool in conversation.tools:
        function = {key: value for key, value in tool["function"].items() if value is not None}
        missing = {key: value for key, value in defaults.items() if key not in function}
        tools.append({"type": "function", **tool, "function": function | missing})
    return replace(conversation, tools=tools)


@per_message
def shorten_call_ids(message: Message) -> Message:
    """Mistral's templates refuse a tool call's id unless it is exactly nine letters or digits."""
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    calls = [{**call, "id": _short_id(call.get("id"))} for call in message.get("tool_calls", [])]
    return {**message, "tool_calls": calls} if calls else message


def _short_id(call_id: object) -> str:
    text = str(call_id)
    if len(text) == CALL_ID_LENGTH and text.isalnum():
        return text
    return xxhash.xxh3_64_hexdigest(ascii(text).encode())[:CALL_ID_LENGTH]


def calls_in_text(call_format: CallFormat, opening: str, message: Message) -> Message:
    """For templates that drop tool calls: the content becomes the opening, the text, and then the calls."""
    if "tool_calls" not in message:
        return message
    written = write_calls(call_format, [call["function"] for call in message["tool_calls"]])
    fields = {key: value for key, value in message.items() if key != "tool_calls"}
    return fields | {"content": "\n".join(filter(None, [opening, text_of(message), written]))}


@per_message
def results_as_user(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"The tool returned:\n{text_of(message)}"}


def one_call_at_a_time(conversation: Conversation) -> Conversation:
    """Splits a message with several tool calls into one message for each, followed by its result."""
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
        messages.extend(_calls_and_results_in_turn(message, results))
    return replace(conversation, messages=messages)


def _calls_and_results_in_turn(message: Message, results: list[Message]) -> Iterator[Message]:
    calls = message["tool_calls"]
    index_of_id = {str(call.get("id")): index for index, call in enumerate(calls)}
    # Sort the results like their calls. Those without a known id come last, in their given order.
    results = sorted(results, key=lambda result: index_of_id.get(str(result.get("tool_call_id")), len(calls)))
    for index, call in enumerate(calls):
        other_fields = message if index == 0 else {"role": "assistant", "content": ""}
        yield {**other_fields, "tool_calls": [call]}
        yield from results[index : index + 1]
    yield from results[len(calls) :]


def text_before_calls(conversation: Conversation) -> Conversation:
    """Some templates drop the text of a message that has tool calls, so give that text its own message."""
    return replace(conversation, messages=list(_split_text_from_calls(conversation.messages)))


def old_text_before_calls(conversation: Conversation) -> Conversation:
    """``text_before_calls``, but only before the last answer: gpt-oss's template keeps the later texts."""
    messages = conversation.messages
    answers = (i for i, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m)
    last_answer = max(answers, default=0)
    earlier = _split_text_from_calls(messages[:last_answer])
    return replace(conversation, messages=[*earlier, *messages[last_answer:]])


def _split_text_from_calls(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" in message and message["content"]:
            yield {"role": "assistant", "content": message["content"]}
            yield {**message, "content": ""}
        else:
            yield message


@per_message
def reasoning_in_text(message: Message) -> Message:
    """In a message with tool calls, gpt-oss's template takes text or reasoning but not both, so join them."""
    if not ("tool_calls" in message and message["content"] and "reasoning_content" in message):
        return message
    fields = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return fields | {"content": as_paragraphs(message["reasoning_content"], text_of(message))}


def question_before_greeting(conversation: Conversation) -> Conversation:
    """Inserts a user's turn before an assistant who speaks first, which some templates refuse."""
    messages = list(conversation.messages)
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), None)
    if first is not None and messages[first]["role"] == "assistant":
        messages.insert(first, {"role": "user", "content": _FILLER})
    return replace(conversation, messages=messages)


def answer_after_results(conversation: Conversation) -> Conversation:
    """Inserts an assistant's turn between a tool's result and a user's turn, as some templates demand."""
    messages: list[Message] = []
    for message in conversation.messages:
        if message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": _FILLER})
        messages.append(message)
    return replace(conversation, messages=messages)


def text_in_result(conversation: Conversation) -> Conversation:
    """Moves the text of a message with tool calls into the result, or some Mistral templates drop it."""
    messages = list(conversation.messages)
    for index, (message, result) in enumerate(itertools.pairwise(conversation.messages)):
        if "tool_calls" in message and message["content"] and result["role"] == "tool":
            note = f"With this call, you wrote: {text_of(message)}"
            messages[index] = {**message, "content": ""}
            messages[index + 1] = {**result, "content": as_paragraphs(text_of(result), note)}
    return replace(conversation, messages=messages)
