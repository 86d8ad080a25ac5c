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
    """Follows a reply, and says which bytes would make an item equal to an earlier one."""

    def __init__(self, plan: ReplyPlan) -> None:
        super().__init__(plan)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add_bytes(self, data: bytes) -> None:
        self.add(self._decoder.decode(data))
        if self.values.has_repeated_item:
            raise InputError("uniqueItems could not be enforced: the model spelled one item in two ways")

    def forbidden(self) -> Iterator[bytes]:
        """The next token must not start with any of these."""
        for array in self.values.unique_arrays:
            begun = self.cursor.text[array.next_start :].lstrip(", ").encode() + self._decoder.getstate()[0]
            # One token may hold both the comma and the start of an item.
            separators = [b""] if begun else [b"", b" ", b",", b", "]
            for repeat in map(str.encode, _repeats(array)):
                if repeat.startswith(begun) and repeat != begun:
                    yield from (separator + repeat[len(begun) :] for separator in separators)

    def _read_structured_answer(self) -> Reading[None]:
        with contextlib.suppress(Malformed):
            yield from self.values.read_value(JSON, Schema(self._plan.json_schema))


def _repeats(array: UniqueArray) -> Iterator[str]:
    """For each earlier item, the shortest texts after which the new item could only be an earlier one."""
    schema = array.item_schema
    unused = (write_value(array.syntax, choice) for choice in schema.choices if choice not in array.values)
    starts_of_unused = {start for text in unused for start in _starts(text)}
    for text, value in zip(array.texts, array.values, strict=True):
        # A number may go on until a comma or a bracket ends it.
        for whole in (text + ",", text + "]") if type(value) in (int, float) else (text,):
            dead_ends = (start for start in _starts(whole) if start not in starts_of_unused)
            yield next(dead_ends, whole) if schema.is_finite else whole
    if schema.is_integer and not schema.is_finite:
        used = set(array.values)
        starts = {start for text in array.texts for start in _starts(text)}
        yield from (start for start in starts if _is_exhausted(start, used, *schema.bounds))
        yield "-0"


def _starts(text: str) -> Iterator[str]:
    return itertools.accumulate(text)


def _is_exhausted(start: str, used: set[int], lowest: float, highest: float) -> bool:
    """Whether every allowed integer that begins with this text is used."""
    if start != "-":
        number = int(start)
        if number == 0:
            return start == "-0" or 0 in used
        if lowest <= number <= highest and number not in used:
            return False
        if 10 * number > highest if number > 0 else 10 * number < lowest:
            return True
    return all(_is_exhausted(start + digit, used, lowest, highest) for digit in string.digits)
