"""One prompt of a file, with its own settings and any further fields."""

import difflib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._model.messages import conversation_of

_NUMBER = ((int, float), "a number")
_WHOLE = ((int,), "a whole number")
# The fields that decide the answer, with their types.
FIELDS: dict[str, tuple[tuple[type, ...], str]] = {
    "prompt": ((str,), "text"),
    "messages": ((list,), "a list of objects with a role and a content"),
    "image": ((str, list), "a path or a list of paths"),
    "system": ((str,), "text"),
    "stop": ((str, list), "text or a list of texts"),
    "max_new_tokens": _WHOLE,
    "temperature": _NUMBER,
    "top_k": _WHOLE,
    "top_p": _NUMBER,
    "seed": _WHOLE,
}
# A number as text, with a decimal point or comma. "1,000" could be read in two ways, so it is none.
_DECIMAL = re.compile(r"\s*-?(\d{1,20}|0[.,]\d+|\d*[.,](\d{1,2}|\d{4,}))([eE][-+]?\d+)?\s*")
# Only long names can be told from a user's own fields when mistyped: "speed" is no typo for "seed".
_LONG_NAMES = ("max_new_tokens", "temperature")
_PLURALS = {"images": "image"}


@dataclass(frozen=True)
class Record:
    number: int  # of its line, of its row in a table, or of its place in an array
    text: str
    is_json: bool
    problem: str = ""  # why a row of a table could not be read

    def key(self, job: str, image_digests: Sequence[str] = ()) -> str:
        """Tells a result for this record, under these settings, from any other."""
        return hashlib.sha256(
            json.dumps([job, self.text, self.is_json, *image_digests]).encode()
        ).hexdigest()[:16]

    def fields(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Those that decide the answer, and the further ones, which are passed on."""
        content = self._content()
        further = {name: value for name, value in content.items() if name not in FIELDS}
        own = {name: value for name, value in content.items() if name in FIELDS and value is not None}
        _refuse_typos(further, own)
        return _checked(own), further

    def _content(self) -> dict[str, Any]:
        if self.problem:
            raise InputError(self.problem)
        if not self.is_json:
            return {"prompt": self.text}
        try:
            # Python writes a missing number as NaN, which is no JSON.
            content = json.loads(self.text, parse_constant=lambda word: None if word == "NaN" else word)
        except json.JSONDecodeError as error:
            raise InputError(f"it is not valid JSON: {error.msg} at column {error.colno}") from None
        except (ValueError, RecursionError):
            raise InputError("its JSON is nested too deeply, or has too long a number") from None
        if not isinstance(content, str | dict):
            raise InputError('it must be a JSON string, or an object such as {"prompt": "..."}')
        return {"prompt": content} if isinstance(content, str) else content


def field_named(name: str) -> str | None:
    """The field that ``name`` spells, in any case and with any separators."""
    letters = "".join(filter(str.isalnum, name.lower()))
    return next((field for field in FIELDS if field.replace("_", "") == letters), None)


def _refuse_typos(further: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Passing a mistyped setting on would ignore it in silence."""
    candidates = _LONG_NAMES if {"prompt", "messages"} & set(own) else ("prompt", "messages")
    for name in further:
        near = difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0.8)
        meant = _PLURALS.get(name.lower()) or field_named(name) or next(iter(near), None)
        if meant and meant not in own:
            raise InputError(f"it has a field {name[:40]!r}; did you mean '{meant}'?")


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        types, description = FIELDS[name]
        if int in types and isinstance(value, str) and _DECIMAL.fullmatch(value):
            value = fields[name] = int(value) if value.strip().isdecimal() else float(value.replace(",", "."))
        # A table with gaps in a column writes its whole numbers as 3.0.
        if types == (int,) and isinstance(value, float) and value.is_integer():
            fields[name] = int(value)
        elif type(value) not in types:
            raise InputError(f"{name} is {json.dumps(value)[:40]}, but must be {description}")
    if ("prompt" in fields) == ("messages" in fields):
        raise InputError("it needs either prompt or messages")
    if "messages" in fields:
        if "system" in fields:
            raise InputError("it has messages and system; make the system's text the first of the messages")
        if "image" in fields:
            raise InputError("it has messages and image; make the image a part of a message")
        fields["messages"] = conversation_of(fields["messages"])
    if isinstance(fields.get("image"), str):
        fields["image"] = [fields["image"].strip()] if fields["image"].strip() else []
    return fields
