"""Parses and encodes JSON without holding the GIL for long, since the event loop and the engine need it."""

import itertools
import json
import operator
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import numpy as np

from catlass_ep._serve.errors import Refusal

Json = dict[str, Any]

# json.loads never releases the GIL. These limits keep it to about a tenth of a second.
MOST_VALUES = 1_200_000
MOST_CONTAINERS = 100_000  # lists, objects and their keys
_FRAGMENTS_IN_A_PART = 8192
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=operator.call)


def parse(data: bytes) -> Json:
    check_counts("the body", data)
    try:
        content = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"the body is not valid JSON: {error}", code="invalid_json") from None
    if not isinstance(content, dict):
        raise Refusal("the body must be a JSON object", code="invalid_json")
    return content


def check_counts(where: str, data: bytes) -> None:
    """Refuses JSON that would be slow to parse, by counting commas, colons and brackets outside strings."""
    if len(data) <= MOST_CONTAINERS:
        return
    characters = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_in_string = np.logical_xor.accumulate(characters == ord('"'))
    punctuation = characters[~is_in_string]
    limits = [("values", b",", MOST_VALUES), ("lists, objects and keys", b"[{:", MOST_CONTAINERS)]
    for what, marks, most in limits:
        count = sum(np.count_nonzero(punctuation == mark) for mark in marks)
        if count > most:
            message = f"there are {count:,} {what} in {where}, but the limit is {most:,}"
            raise Refusal(message, code="body_too_large", status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def non_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def encode(document: Json | list[Json]) -> Iterator[bytes]:
    """Encodes in parts. A callable in the document is called for its value, to build long replies lazily."""
    # iterencode runs in Python and so lets other threads run, which json.dumps does not.
    fragments = _ENCODER.iterencode(document)
    while part := "".join(itertools.islice(fragments, _FRAGMENTS_IN_A_PART)):
        yield part.encode()


def server_sent_event(document: Json) -> bytes:
    """Encodes one event with the fast C encoder. Other threads can run during the document's callables."""
    return f"data: {_ENCODER.encode(document)}\n\n".encode()


def named_event(name: str, /, **fields: Any) -> bytes:
    """An event that has its name both in a line of its own and in its field ``type``."""
    return f"event: {name}\n".encode() + server_sent_event({"type": name, **fields})
