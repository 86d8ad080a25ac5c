"""Reads calls of tools in the ways that models write them."""

import ast
import json
import re
import secrets
import string
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

# The JSON schema of each tool's arguments, by its name.
Tools = Mapping[str, Mapping[str, Any]]
Reader = Callable[[str, Tools], Iterator[tuple[Any, Any]]]

GEMMA_QUOTE = '<|"|>'


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


def read_calls(reader: Reader, text: str, tools: Tools) -> list[ToolCall]:
    """None at all, unless the whole text is well-formed calls of these tools."""
    try:
        found = list(reader(text.strip(), tools))
        json.dumps(found, allow_nan=False)
        if all(name in tools and isinstance(arguments, dict) for name, arguments in found):
            return [ToolCall(_new_id(), *call) for call in found]
    except (ValueError, TypeError, KeyError, AttributeError, SyntaxError, RecursionError):
        pass
    return []


def _new_id() -> str:
    """Mistral's templates insist on nine letters or digits."""
    return "".join(secrets.choice(string.ascii_letters) for _ in range(9))


def as_json(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    content = json.loads(text)
    for call in content if isinstance(content, list) else [content]:
        arguments = call.get("arguments", call.get("parameters", {}))
        yield call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments


def as_json_or_tags(text: str, tools: Tools) -> Iterator[tuple[Any, Any]]:
    """In tags, only the tool's schema tells a string from other JSON."""
    if (found := re.fullmatch(r"<function=([^>]+)>(.*)</function>", text, re.DOTALL)) is None:
        yield from as_json(text, tools)
        return
    schemas, arguments = tools[found[1]].get("properties", {}), {}
    for name, value in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", found[2], re.DOTALL):
        try:
            is_text = "string" in schemas.get(name, {}).get("type", "")
            arguments[name] = (
                value if is_text else json.loads({"True": "true", "False": "false"}.get(value, value))
            )
        except ValueError:
            arguments[name] = value
    yield found[1], arguments


def as_mistral(text: str, tools: Tools) -> Iterator[tuple[Any, Any]]:
    for call in text.split("[TOOL_CALLS]"):
        head, has_arguments, arguments = call.partition("[ARGS]")
        yield from [(head.strip(), json.loads(arguments))] if has_arguments else as_json(call, tools)


def as_python(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    """The text is parsed, and never run."""
    body: Any = ast.parse(text, mode="eval").body
    for call in getattr(body, "elts", [body]):
        if call.args:
            raise ValueError("an argument has no name")
        yield call.func.id, {own.arg: ast.literal_eval(own.value) for own in call.keywords}


def as_gemma(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    """JSON with bare keys, and with a token of its own as the quote."""
    name, brace, rest = text.removeprefix("call:").partition("{")
    pieces = (
        json.dumps(piece) if index % 2 else re.sub(r"([{,]\s*)([^\s{},:\[\]]+)\s*:", r'\1"\2":', piece)
        for index, piece in enumerate((brace + rest).split(GEMMA_QUOTE))
    )
    yield name, json.loads("".join(pieces))


def as_harmony(text: str, _: Tools) -> Iterator[tuple[Any, Any]]:
    head, _message, arguments = text.partition("<|message|>")
    yield re.split(r"[\s<]", head)[0], json.loads(arguments)
