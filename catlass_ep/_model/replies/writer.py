"""Writes tool calls in a model's format, for grammars and for templates that drop earlier calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from catlass_ep._model.replies.formats import JSON, CallFormat, Syntax


def write_calls(calls: CallFormat, functions: Sequence[Mapping[str, Any]]) -> str:
    """The text of a reply's tool calls. Each of the ``functions`` has a ``name`` and ``arguments``."""
    separator = calls.separator.text if calls.separator else calls.closing.text + calls.opening.text
    texts = []
    for function in functions:
        before, after = call_frame(calls, function["name"])
        texts.append(before + _write_object(calls.syntax, function["arguments"]) + after)
    return calls.opening.text + separator.join(texts) + calls.closing.text


def call_start(calls: CallFormat) -> str:
    """The text that every call begins with, before its tool's name."""
    return '{"name": ' if calls.arguments_key else ""


def call_frame(calls: CallFormat, name: str) -> tuple[str, str]:
    """The two texts that stand before and after a call's arguments."""
    if calls.arguments_key:
        return f'{call_start(calls)}{write_value(JSON, name)}, "{calls.arguments_key}": ', "}"
    return name + calls.after_name.text, ""


def write_key(syntax: Syntax, key: str) -> str:
    return syntax.key_opening + (write_value(JSON, key) if syntax is JSON else key) + syntax.key_closing


def write_value(syntax: Syntax, value: Any) -> str:
    if isinstance(value, str) and syntax.quote is not None:
        return syntax.quote + value + syntax.quote
    if isinstance(value, bool | None) and syntax.has_python_constants:
        return str(value)
    if isinstance(value, Mapping) and syntax.is_recursive:
        return _write_object(syntax, value)
    if isinstance(value, list) and syntax.is_recursive:
        return f"[{syntax.separator.join(write_value(syntax, item) for item in value)}]"
    return json.dumps(value, ensure_ascii=False)


def _write_object(syntax: Syntax, members: Mapping[str, Any]) -> str:
    keys = sorted(members, key=str.lower) if syntax.sorts_keys else members
    texts = (
        write_key(syntax, key) + write_value(syntax, members[key]) + syntax.value_closing for key in keys
    )
    return syntax.opening + syntax.separator.join(texts) + syntax.closing
