"""A streaming parser for tool arguments in any model's syntax, which translates them to JSON."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import regex

from catlass_ep._model.replies.cursor import Cursor, Malformed, Reading
from catlass_ep._model.replies.formats import JSON, Syntax
from catlass_ep._model.replies.schemas import Schema, type_of

_MOST_NESTING = 64
_LONGEST_KEY = 256
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_ESCAPE = r"(?s)\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^uxU])"
_ESCAPED = dict(zip("bfnrt\\/'\"", "\b\f\n\r\t\\/'\"", strict=True))


@dataclass
class UniqueArray:
    """An array that is still being parsed, and whose schema has ``uniqueItems``."""

    item_schema: Schema
    syntax: Syntax
    next_start: int  # the position in the reply just after the last complete item
    texts: list[str] = field(default_factory=list)  # the items so far, as the model wrote them
    values: list[Any] = field(default_factory=list)


class ValueReader:
    """Parses one value. Python's quotes and constants are accepted too, as models mix them into JSON."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._depth = 0
        self.pieces: list[str] = []  # the JSON text so far
        self.unique_arrays: list[UniqueArray] = []
        self.has_repeated_item = False

    def read_object(self, syntax: Syntax, schema: Schema) -> Reading[None]:
        yield from self._cursor.expect(_after_blanks(syntax.opening))
        self.pieces.append("{")
        keys: set[str] = set()
        while not (yield from self._cursor.take(_after_blanks(syntax.closing))):
            key = yield from self.read_key(syntax, schema)
            # With raw strings, a repeated key means that we took a quote inside a string for its end.
            if key in keys and syntax.quote in ("'", '"'):
                raise Malformed
            self.pieces.append(f"{', ' if keys else ''}{_as_json(key)}: ")
            keys.add(key)
            read = self._read_unquoted if syntax.quote == "" else self.read_value
            yield from read(syntax, schema.member(key))
            yield from self._cursor.take(_after_blanks(syntax.separator))
        self.pieces.append("}")

    def read_key(self, syntax: Syntax, schema: Schema) -> Reading[str]:
        end = syntax.key_closing.strip()
        # After <parameter=key>, the first newline belongs to the tag, and any further one to the value.
        closing = regex.escape(end) + (r"\n?" if syntax.key_closing.endswith("\n") else "")
        yield from self._cursor.expect(_after_blanks(syntax.key_opening))
        parts: list[str] = []
        if not syntax.key_opening and (yield from self._read_string(syntax, parts.append)):
            yield from self._cursor.expect(r"\s*" + closing)
            return str(json.loads(f'"{"".join(parts)}"'))
        # An unquoted key may contain the character that ends keys, as in "a=b". Only the schema can tell.
        for name in sorted(schema.property_names, key=len, reverse=True):
            if end in name and (yield from self._cursor.take(regex.escape(name) + closing)):
                return name
        bare = rf"((?:(?!{regex.escape(syntax.closing)}).){{1,{_LONGEST_KEY}}}?) *{closing}"
        return (yield from self._cursor.expect(bare))[1]

    def read_value(self, syntax: Syntax, schema: Schema) -> Reading[None]:
        self._depth += 1
        if self._depth > _MOST_NESTING:
            raise Malformed
        yield from self._cursor.take(r"\s*")
        if (yield from self._cursor.peek(r"\{")):
            yield from self.read_object(syntax.nested, schema)
        elif (yield from self._cursor.take(r"[\[(]")):
            yield from self._read_array(syntax.nested, schema)
        elif word := (yield from self._cursor.take(r"[\w.+-]+")):
            self.pieces.append(_scalar(word[0]))
        else:
            self.pieces.append('"')
            if not (yield from self._read_string(syntax, self.pieces.append)):
                raise Malformed
            self.pieces.append('"')
        self._depth -= 1

    def _read_array(self, syntax: Syntax, schema: Schema) -> Reading[None]:
        cursor = self._cursor
        unique = UniqueArray(schema.item(0), syntax, cursor.position) if schema.has_unique_items else None
        if unique:
            self.unique_arrays.append(unique)
        self.pieces.append("[")
        index = 0
        while not (yield from cursor.take(r"\s*[\])]")):
            self.pieces.append(", " if index else "")
            first_piece = len(self.pieces)
            yield from self.read_value(syntax, schema.item(index))
            if unique:
                self._record_item(unique, json.loads("".join(self.pieces[first_piece:])))
            yield from cursor.take(r"\s*,")
            index += 1
        self.pieces.append("]")
        if unique:
            self.unique_arrays.pop()

    def _record_item(self, array: UniqueArray, value: Any) -> None:
        self.has_repeated_item |= value in array.values
        array.values.append(value)
        array.texts.append(self._cursor.text[array.next_start : self._cursor.position].lstrip(", "))
        array.next_start = self._cursor.position

    def _read_string(self, syntax: Syntax, write: Callable[[str], object]) -> Reading[bool]:
        """Streams a string's content to ``write``, escaped for JSON. Returns False if none starts here."""
        cursor = self._cursor
        if syntax.quote and (yield from cursor.take(regex.escape(syntax.quote))):
            yield from self._read_raw_string(syntax, lambda text: write(_escaped(text)))
            return True
        quote = (yield from cursor.take("\"\"\"|'''")) or (yield from cursor.take("[\"']"))
        if quote is None:
            return False
        while True:
            yield from cursor.pass_until(rf"\\|{quote[0]}", lambda text: write(_escaped(text)))
            if (yield from cursor.take(quote[0])):
                return True
            write(_translated_escape((yield from cursor.expect(_ESCAPE))[1]))

    def _read_raw_string(self, syntax: Syntax, write: Callable[[str], object]) -> Reading[None]:
        yield from self._cursor.pass_until(syntax.string_end, write)
        yield from self._cursor.expect(syntax.string_end)

    def _read_unquoted(self, syntax: Syntax, schema: Schema) -> Reading[None]:
        """Reads a value in a syntax without quotes, where only the schema tells 90210 from "90210"."""
        types = schema.types
        if types and "string" not in types and (yield from self._cursor.peek(r"\s*[\[{]")):
            yield from self.read_value(JSON, schema)
            yield from self._cursor.expect(r"\s*" + syntax.string_end)
            return
        constant = f"(?:{'|'.join(_CONSTANTS)}){syntax.string_end}"
        is_textual = "string" in types and types <= {"string", "null", "boolean"}
        if is_textual and not (yield from self._cursor.peek(constant)):
            self.pieces.append('"')
            yield from self._read_raw_string(syntax, lambda text: self.pieces.append(_escaped(text)))
            self.pieces.append('"')
            return
        parts: list[str] = []
        yield from self._read_raw_string(syntax, parts.append)
        self.pieces.append(_as_json(_typed_value("".join(parts), schema)))


def parse_value(text: str) -> Any:
    """Parses a complete text, and raises Malformed unless it is exactly one value."""
    cursor = Cursor(text.rstrip(), is_complete=True)
    reader = ValueReader(cursor)
    next(reader.read_value(JSON, Schema({})), None)
    if cursor.position < len(cursor.text):
        raise Malformed
    return json.loads("".join(reader.pieces))


def _typed_value(text: str, schema: Schema) -> Any:
    """Types an unquoted value. If strings are allowed, 3.10 and 007 stay strings, to keep their zeros."""
    try:
        value = parse_value(text)
    except Malformed:
        return text
    if isinstance(value, str) or text in schema.choices:
        return text
    types = schema.types
    if types and "string" not in types:
        return value
    is_exact = type(value) not in (int, float) or _as_json(value) == text
    return value if is_exact and (not types or type_of(value) in types) else text


def _after_blanks(literal: str) -> str:
    return r"\s*" + regex.escape(literal.strip())


def _scalar(word: str) -> str:
    if word in _CONSTANTS:
        return _as_json(_CONSTANTS[word])
    try:
        number = int(word) if word.lstrip("+-").isdecimal() else float(word)
    except ValueError:
        raise Malformed from None
    if isinstance(number, float) and not math.isfinite(number):
        raise Malformed
    return _as_json(number)


def _translated_escape(escape: str) -> str:
    """Turns a JSON or Python escape, given without its backslash, into JSON. Unknown ones stay literal."""
    if escape[0] == "u":
        return "\\" + escape
    if escape[0] in "xU":
        return _escaped(chr(int(escape[1:], 16)))
    return _escaped(_ESCAPED.get(escape, "\\" + escape))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _as_json(text)[1:-1]
