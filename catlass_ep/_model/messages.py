"""The messages and tools of a conversation, in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from catlass_ep._base.errors import InputError

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
# Clients use all three names. Templates read the first or the second.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # further ones for the template


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """Each gets a content, which is a text or a list of text parts."""
    is_list = isinstance(messages, list | tuple) and messages
    if not is_list or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
        raise InputError("messages must be a list of objects with a role and a content")
    return list(map(_checked, messages))


def checked_tools(tools: Any) -> dict[str, Mapping[str, Any]]:
    """The function of each tool, by its name."""
    try:
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        is_valid = len(functions) == len(tools) and all(
            isinstance(name, str) and name and isinstance(function.get("parameters"), Mapping | None)
            for name, function in functions.items()
        )
    except (KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        raise InputError(
            'tools must be a list of {"type": "function", "function": {"name": ..., "parameters": ...}}, '
            "with different names"
        )
    return functions


def text_of(message: Message) -> str:
    """Its content as one text, with a line for each part."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def joined(*texts: str) -> str:
    """As paragraphs."""
    return "\n\n".join(filter(None, texts))


def with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """Adds the text to the opening system message, or as one."""
    first = messages[0]
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**first, "content": joined(text_of(first), text)}, *messages[1:]]


def _checked(given: Message) -> Message:
    # A template may only ask whether a field is there.
    message = {key: value for key, value in given.items() if value is not None}
    if not given.keys() & {"content", "tool_calls", "function_call", "refusal", *REASONING_FIELDS}:
        raise InputError(f"the message {given!r:.60} has no content")
    if "function_call" in message:
        raise InputError("a message has a function_call, which is outdated; send it in tool_calls")
    message["role"] = _role_of(message["role"])
    message["content"] = _checked_content(message.get("content", message.pop("refusal", "")))
    if message["role"] not in _ROLES:
        message["content"] = text_of(message)
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InputError(f"a message's tool_calls are {calls!r:.40}, but must be a list")
        message["tool_calls"] = list(map(_checked_call, calls))
    if field_name := next((name for name in REASONING_FIELDS if name in message), None):
        reasoning = message[field_name]
        if not isinstance(reasoning, str):
            raise InputError(f"a message's {field_name} is {reasoning!r:.40}, but must be text")
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _checked_call(call: Any) -> Message:
    """Templates want the arguments as an object, and OpenAI's clients send them as JSON text."""
    try:
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, Mapping):
            return {"type": "function", **call, "function": {"name": name, "arguments": dict(arguments)}}
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    raise InputError(
        f"a message has the tool call {call!r:.60}, which needs a function with a name and JSON arguments"
    )


def _role_of(typed: str) -> str:
    """Some templates leave out a message whose role they do not know, such as "User"."""
    role = typed.strip().lower().replace("developer", "system")
    return role if role in _ROLES else typed


def _checked_content(content: Any) -> str | list[Message]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"a message's content is {content!r:.40}, but must be text or a list of text parts")
    return [{"type": "text", "text": _text_of_part(part)} for part in content] or ""


def _text_of_part(part: Any) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InputError(f'a message has the part {part!r:.40}, but only {{"type": "text", ...}} can be read')
    return text
