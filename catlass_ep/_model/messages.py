"""The messages of a conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from catlass_ep._base.errors import InputError

Message = Mapping[str, Any]


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """Each gets its content as one text, since most templates cannot take a list of parts."""
    if not messages or not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
        raise InputError("messages must be a list of objects with a role and a content")
    return [{**m, "role": _role_of(m["role"]), "content": _text_of(m.get("content"))} for m in messages]


def _role_of(typed: str) -> str:
    """Some templates leave out a message whose role they do not know, such as "User"."""
    role = typed.strip().lower()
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
