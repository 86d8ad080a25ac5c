"""Reads and writes JSON without holding the GIL for long, which would stop the event loop and the engine."""

import itertools
import json
import operator
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import numpy as np

from catlass_ep._serve.errors import Refusal

Json = dict[str, Any]

# The parser holds the GIL throughout. At these counts, that is for a tenth of a second.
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
    """Refuses JSON text that would take the parser long. It counts the punctuation outside of strings."""
    if len(data) <= MOST_CONTAINERS:
        return
    characters = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    punctuation = characters[~np.logical_xor.accumulate(characters == ord('"'))]
    for what, marks, most in [
        ("values", b",", MOST_VALUES),
        ("lists, objects and keys", b"[{:", MOST_CONTAINERS),
    ]:
        if (count := sum(np.count_nonzero(punctuation == mark) for mark in marks)) > most:
            message = f"there are {count:,} {what} in {where}, but the limit is {most:,}"
            raise Refusal(message, code="body_too_large", status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


def encode(document: Json) -> Iterator[bytes]:
    """In parts. A function in the document stands for its result, so a long reply is never built whole."""
    # Unlike json.dumps, this runs in Python, where other threads get their turns.
    fragments = _ENCODER.iterencode(document)
    while part := "".join(itertools.islice(fragments, _FRAGMENTS_IN_A_PART)):
        yield part.encode()


def server_sent_event(document: Json) -> bytes:
    """The faster encoder of C lets other threads run only while it calls a function in the document."""
    return f"data: {_ENCODER.encode(document)}\n\n".encode()
