"""Enforces a schema's ``uniqueItems``, which no grammar can express."""

import codecs
import contextlib
import itertools
import json
import re
import string
from collections.abc import Iterator

from catlass_ep._base.errors import InputError
from catlass_ep._model.replies.cursor import Malformed, Reading
from catlass_ep._model.replies.formats import JSON
from catlass_ep._model.replies.plan import ReplyPlan
from catlass_ep._model.replies.reader import ReplyReader
from catlass_ep._model.replies.schemas import Schema
from catlass_ep._model.replies.values import UniqueArray
from catlass_ep._model.replies.writer import write_value


def has_unique_items(plan: ReplyPlan) -> bool:
    schemas = [plan.json_schema, *(tool.schema for tool in plan.tools.values() if tool.is_strict)]
    text = json.dumps(schemas, default=dict)
    is_found = '"uniqueItems": true' in text
    if is_found and re.search(r'"\$ref": "(?!#/|#")', text):
        raise InputError("uniqueItems can be enforced only if every $ref of the schema starts with #/")
    return is_found


class UniqueItemsGuard(ReplyReader):
    """Parses a reply as it is generated, to forbid the tokens that would repeat an item of an array."""

    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add_bytes(self, data: bytes) -> None:
        self.add(self._decoder.decode(data))
        if self.values.has_repeated_item:
            raise InputError("uniqueItems could not be enforced: the model spelled one item in two ways")

    def forbidden(self) -> Iterator[bytes]:
        """The byte strings that the next token must not start with."""
        for array in self.values.unique_arrays:
            unfinished_character = self._decoder.getstate()[0]
            begun = self.cursor.text[array.next_start :].lstrip(", ").encode() + unfinished_character
            # Before an item has begun, a single token may hold both the comma and the item's start.
            separators = [b""] if begun else [b"", b" ", b",", b", "]
            for repeat in map(str.encode, _repeating_prefixes(array)):
                if repeat.startswith(begun) and repeat != begun:
                    yield from (separator + repeat[len(begun) :] for separator in separators)

    def _read_structured_answer(self) -> Reading[None]:
        with contextlib.suppress(Malformed):
            yield from self.values.read_value(JSON, Schema(self._plan.json_schema))


def _repeating_prefixes(array: UniqueArray) -> Iterator[str]:
    """The shortest beginnings of a new item that could only be completed to an item already in the array."""
    schema = array.item_schema
    unused = (write_value(array.syntax, choice) for choice in schema.choices if choice not in array.values)
    unused_prefixes = {start for text in unused for start in _prefixes(text)}
    for text, value in zip(array.texts, array.values, strict=True):
        # 12 may still become 123, so a number repeats only once a comma or a bracket ends it.
        for whole in (text + ",", text + "]") if type(value) in (int, float) else (text,):
            dead_ends = (start for start in _prefixes(whole) if start not in unused_prefixes)
            yield next(dead_ends, whole) if schema.is_enumerated else whole
    if schema.is_integer and not schema.is_enumerated:
        used = set(array.values)
        starts = {start for text in array.texts for start in _prefixes(text)}
        yield from (start for start in starts if _is_exhausted(start, used, *schema.bounds))
        yield "-0"


def _prefixes(text: str) -> Iterator[str]:
    return itertools.accumulate(text)


def _is_exhausted(start: str, used: set[int], lowest: float, highest: float) -> bool:
    """Whether every integer from ``lowest`` to ``highest`` whose digits begin with ``start`` is used."""
    if start != "-":
        number = int(start)
        if number == 0:
            return start == "-0" or 0 in used
        if lowest <= number <= highest and number not in used:
            return False
        has_room_for_digit = 10 * number <= highest if number > 0 else 10 * number >= lowest
        if not has_room_for_digit:
            return True
    return all(_is_exhausted(start + digit, used, lowest, highest) for digit in string.digits)
