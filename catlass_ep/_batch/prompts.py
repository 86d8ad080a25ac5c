"""Reads a file of prompts: one on each line, as text or as JSON."""

import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from catlass_ep._errors import InputError
from catlass_ep._files import read_text

_MAX_BYTES = 1 << 30
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NUMBER = ((int, float), "a number")
_WHOLE = ((int,), "a whole number")
_FIELDS: dict[str, tuple[tuple[type, ...], str]] = {
    "id": ((str, int), "text or a whole number"),
    "prompt": ((str,), "text"),
    "messages": ((list,), "a list of objects with a role and a content"),
    "system": ((str,), "text"),
    "stop": ((str, list), "text or a list of texts"),
    "max_new_tokens": _WHOLE,
    "temperature": _NUMBER,
    "top_k": _WHOLE,
    "top_p": _NUMBER,
    "seed": _WHOLE,
}


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    is_json: bool

    def key(self, job: str) -> str:
        """Tells a result for this line, under these settings, from any other."""
        return hashlib.sha256(json.dumps([job, self.text, self.is_json]).encode()).hexdigest()[:16]

    def fields(self) -> dict[str, Any]:
        if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in set(self.text)):
            raise InputError("it holds bytes that are no UTF-8 text")
        if not self.is_json:
            return {"prompt": self.text}
        try:
            content = json.loads(self.text)
        except json.JSONDecodeError as error:
            raise InputError(f"it is not valid JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError):
            raise InputError("its JSON is nested too deeply, or has too long a number") from None
        if not isinstance(content, str | dict):
            raise InputError('it must be a JSON string, or an object such as {"prompt": "..."}')
        return _checked({"prompt": content} if isinstance(content, str) else content)


def _checked(content: Mapping[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in content.items() if value is not None}
    for key, value in fields.items():
        if key not in _FIELDS:
            near = difflib.get_close_matches(key, _FIELDS, n=1)
            hint = f"did you mean '{near[0]}'?" if near else f"the fields are {', '.join(_FIELDS)}"
            raise InputError(f"it has a field {key[:40]!r}; {hint}")
        # A table with gaps in a column writes its whole numbers as 3.0.
        if _FIELDS[key][0][-1] is int and isinstance(value, float) and value.is_integer():
            fields[key] = int(value)
        elif type(value) not in _FIELDS[key][0]:
            raise InputError(f"{key} is {json.dumps(value)[:40]}, but must be {_FIELDS[key][1]}")
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("it needs either prompt or messages")
    if "messages" in fields:
        turns = fields["messages"]
        is_turn = [
            isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))
            for turn in turns
        ]
        if not turns or not all(is_turn) or "system" in fields:
            raise InputError(f"messages must be {_FIELDS['messages'][1]}, the system's among them")
    return fields


def _is_object(text: str) -> bool:
    try:
        return text.lstrip().startswith("{") and isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def read_lines(path: Path) -> list[Line]:
    """Blank lines are skipped, but counted."""
    # Files that were joined have a byte order mark where each began.
    texts = (
        text.removeprefix("\ufeff") for text in read_text(path, _MAX_BYTES, keep_damage=True).split("\n")
    )
    numbered = [(number, text) for number, text in enumerate(texts, 1) if text.strip()]
    if not numbered:
        raise InputError(f"{path} holds no prompt")
    if numbered[0][1].strip() in ("[", "{") and path.suffix.lower() in _JSON_SUFFIXES:
        raise InputError(f"{path} is one JSON document, but must have one prompt on each line (JSON Lines)")
    is_json = path.suffix.lower() in _JSON_SUFFIXES or 2 * sum(
        _is_object(text) for _, text in numbered[:20]
    ) >= len(numbered[:20])
    return [Line(number, text, is_json) for number, text in numbered]
