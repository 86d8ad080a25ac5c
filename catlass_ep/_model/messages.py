"""The messages of a conversation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from catlass_ep._base.errors import InputError

Message = Mapping[str, Any]


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """Each gets its content as one text, since most templates cannot take a list of parts."""
    is_list = isinstance(messages, list | tuple) and messages
    if not is_list or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
        raise InputError("messages must be a list of objects with a role and a content")
    return list(map(_checked, messages))


def _checked(message: Message) -> Message:
    # A template may only ask whether a field is there.
    own = {key: value for key, value in message.items() if value is not None}
    if calls := own.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise InputError(f"a message's tool_calls are {calls!r:.40}, but must be a list")
        own = {"content": "", **own, "tool_calls": list(map(_checked_call, calls))}
    return own | {"role": _role_of(own["role"]), "content": _text_of(own.get("content"))}


def _checked_call(call: Any) -> Message:
    """Templates want the arguments as an object, and OpenAI's clients send them as JSON text."""
    try:
        arguments = (function := call["function"])["arguments"]
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        return {**call, "function": {"name": function["name"], "arguments": dict(arguments)}}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(
            f"a message has the tool call {call!r:.60}, which needs a function with a name and JSON arguments"
        ) from None


def _role_of(typed: str) -> str:
    """Some templates leave out a message whose role they do not know, such as "User"."""
    role = typed.strip().lower().replace("developer", "system")
    return role if role in ("system", "user", "assistant", "tool") else typed


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"a message's content is {content!r:.40}, but must be text or a list of text parts")
    return "".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InputError(f'a message has the part {part!r:.40}, but only {{"type": "text", ...}} can be read')
    return text
