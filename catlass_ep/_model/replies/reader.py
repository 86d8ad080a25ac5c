"""A streaming parser that splits a model's reply into its answer, its reasoning and its tool calls."""

import json
import secrets
import string
from collections.abc import Collection
from typing import Any, NamedTuple

import regex

from catlass_ep._model.replies.cursor import Cursor, Malformed, Reading
from catlass_ep._model.replies.formats import JSON, CallFormat, Marker, Syntax
from catlass_ep._model.replies.plan import ReplyPlan
from catlass_ep._model.replies.schemas import Schema
from catlass_ep._model.replies.stops import StopStrings
from catlass_ep._model.replies.values import ValueReader, parse_value

# Mistral's templates demand that a tool call's id has nine letters or digits.
CALL_ID_LENGTH = 9
# White space before a marker is dropped with the marker. The limit of 16 keeps searches from going quadratic.
_BLANKS = r"\s{0,16}"
# A small model that has begun to repeat its calls goes on until its context is full.
_MOST_EQUAL_CALLS = 3
_NEVER = "(?!)"  # matches nothing


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict[str, Any]


class CallDelta(NamedTuple):
    index: int  # type: ignore[assignment]
    id: str  # id and name are empty except in a call's first delta
    name: str
    arguments: str  # the next piece of the arguments, as JSON text


class Delta(NamedTuple):
    """What one piece of a streamed reply adds to each of its parts."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()


class _OpenCall:
    """A tool call whose name is known, and whose arguments are still being parsed."""

    def __init__(self, index: int, name: str, values: ValueReader) -> None:
        self.id = "".join(secrets.choice(string.ascii_letters) for _ in range(CALL_ID_LENGTH))
        self.name = name
        self._index = index
        self._values = values
        self._sent: int | None = None  # how many pieces of the arguments have gone out in deltas

    def take_delta(self) -> list[CallDelta]:
        arguments = "".join(self._values.pieces[self._sent :])
        is_first = self._sent is None
        self._sent = len(self._values.pieces)
        if is_first:
            return [CallDelta(self._index, self.id, self.name, arguments)]
        return [CallDelta(self._index, "", "", arguments)] if arguments else []


class ReplyReader:
    """Parses one reply. A malformed tool call becomes answer text, and its deltas stay incomplete."""

    def __init__(self, plan: ReplyPlan, hidden_tokens: Collection[str] = ()) -> None:
        """``hidden_tokens`` are special tokens that stop strings may match, but that the answer omits."""
        self._plan = plan
        self._stops = StopStrings(plan.stop, hidden_tokens)
        # The white space to skip after a marker. Skip only newlines if a grammar may demand leading spaces.
        self._gap = r"\s*" if plan.grammar is None else r"\n{0,2}"
        self._texts: list[str] = []
        self._reasoning_texts: list[str] = []
        self._call_deltas: list[CallDelta] = []
        self._open_call: _OpenCall | None = None
        self._calls_begun = 0
        self._is_in_a_loop = False
        self.cursor = Cursor()
        self.values = ValueReader(self.cursor)  # parses the current call's arguments, or a JSON answer
        self.tool_calls: list[ToolCall] = []
        self._is_in_reasoning = plan.starts_in_reasoning
        self._reading = self._read()

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning_texts)

    @property
    def is_reasoning(self) -> bool:
        """Whether the model's next token belongs to its reasoning."""
        # The parser passes the closing only when it sees the text after it.
        return self._is_in_reasoning and not self.cursor.sees(
            _pattern_of(self._plan.format.reasoning_closing)
        )

    @property
    def stop_string(self) -> str:
        """The stop string that has ended the answer, if one has."""
        return self._stops.found

    @property
    def is_over(self) -> bool:
        """Whether the model should stop: at a stop string, after its only allowed call, or in a loop."""
        has_only_call = bool(self.tool_calls) and not self._plan.is_parallel
        return self._stops.is_found or has_only_call or self._is_in_a_loop

    def add(self, piece: str, last: bool = False) -> Delta:
        """Parses the next piece of the reply. Text that may still turn into a marker is held back."""
        texts_before = len(self._texts)
        reasoning_before = len(self._reasoning_texts)
        self.cursor.text += piece
        self.cursor.is_complete = last
        next(self._reading, None)
        if last:
            self._texts.append(self._stops.add("", last=True))
        if self._open_call:
            self._call_deltas += self._open_call.take_delta()
        calls = tuple(self._call_deltas)
        self._call_deltas.clear()
        return Delta(
            "".join(self._texts[texts_before:]), "".join(self._reasoning_texts[reasoning_before:]), calls
        )

    def _read(self) -> Reading[None]:
        plan = self._plan
        cursor = self.cursor
        framing = _pattern_of(plan.format.framing)
        call_opening = _pattern_of(plan.calls.opening if plan.calls else None)
        end_of_text = framing if plan.calls is None or plan.calls.is_bare else f"{framing}|{call_opening}"
        if plan.starts_in_reasoning:
            yield from self._read_reasoning()
        while not self.is_over:
            if (yield from cursor.take(framing)):
                yield from cursor.take(self._gap)
            elif (yield from cursor.take(_pattern_of(plan.format.reasoning_opening))):
                yield from self._read_reasoning()
            elif (yield from cursor.peek(call_opening)) and (yield from self._read_calls()):
                yield from cursor.take(r"\s*")
            elif plan.has_structured_answer:
                # Stop looking for markers, since a string in a JSON answer may contain any of them.
                yield from self._read_structured_answer()
                return
            elif not (yield from cursor.pass_until(end_of_text, self._write_text)):
                return

    def _write_text(self, text: str) -> None:
        self._texts.append(self._stops.add(text))

    def _read_reasoning(self) -> Reading[None]:
        closing = _pattern_of(self._plan.format.reasoning_closing)
        self._is_in_reasoning = True
        yield from self.cursor.take(r"\s*")
        yield from self.cursor.pass_until(closing, self._reasoning_texts.append)
        self._is_in_reasoning = False
        yield from self.cursor.take(closing + self._gap)

    def _read_structured_answer(self) -> Reading[None]:
        yield from self.cursor.pass_until(_NEVER, self._write_text)

    def _read_calls(self) -> Reading[bool]:
        """Reads a run of tool calls. Returns False after a malformed one, which becomes answer text."""
        cursor = self.cursor
        calls = self._plan.calls
        assert calls is not None
        start = cursor.position
        yield from cursor.take(r"\s*" + ("" if calls.is_bare else calls.opening.pattern))
        while not self.is_over:
            try:
                yield from self._read_call(calls)
            except Malformed:
                self._open_call = None
                self._write_text(cursor.text[start : cursor.position])
                return False
            start = cursor.position
            if self.is_over or not (yield from cursor.take(_pattern_of(calls.separator))):
                break
        yield from cursor.take(_pattern_of(calls.closing))
        return True

    def _read_call(self, calls: CallFormat) -> Reading[None]:
        if calls.arguments_key:
            yield from self._read_json_call(calls.is_bare)
            return
        name = yield from self._read_name(calls)
        yield from self._read_arguments(name, calls.syntax)

    def _read_name(self, calls: CallFormat) -> Reading[str]:
        after = calls.after_name.pattern or regex.escape(calls.syntax.opening)
        names = "|".join(map(regex.escape, self._plan.tools))
        found = yield from self.cursor.expect(rf"\s*({names})(?=\s*(?:{after}))")
        yield from self.cursor.take(_pattern_of(calls.after_name))
        return found[1]

    def _read_arguments(self, name: str, syntax: Syntax) -> Reading[None]:
        call = self._begin_call(name)
        yield from self.values.read_object(syntax, Schema(self._plan.tools[name].schema))
        self._end_call(call)

    def _read_json_call(self, is_bare: bool) -> Reading[None]:
        """Reads {"name": ..., "arguments": ...} in any order. Arguments stream if the name came first."""
        cursor = self.cursor
        fields: dict[str, Any] = {}
        yield from cursor.expect(r"\s*\{")
        while not (yield from cursor.take(r"\s*\}")):
            values = ValueReader(cursor)
            key = yield from values.read_key(JSON, Schema({}))
            key = "arguments" if key == "parameters" else key
            if key == "arguments" and "name" in fields and (yield from cursor.peek(r"\s*\{")):
                yield from self._read_arguments(self._checked_tool_name(fields["name"]), JSON)
                # Skip any further simple fields. The call counts even if the model forgets the last brace.
                yield from cursor.take(r'(?:\s*,\s*"\w+"\s*:\s*(?:"[^"]*"|\w+))*\s*\}')
                return
            yield from values.read_value(JSON, Schema({}))
            fields[key] = json.loads("".join(values.pieces))
            yield from cursor.take(r"\s*,")
        # A bare call must have arguments, or any JSON answer with a "name" could be taken for a call.
        self._add_whole_call(fields.get("name"), fields.get("arguments", None if is_bare else {}))

    def _add_whole_call(self, name: Any, arguments: Any) -> None:
        arguments = parse_value(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            raise Malformed
        call = self._begin_call(self._checked_tool_name(name))
        self.values.pieces.append(json.dumps(arguments, ensure_ascii=False))
        self._end_call(call)

    def _checked_tool_name(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self._plan.tools:
            raise Malformed
        return name

    def _begin_call(self, name: str) -> _OpenCall:
        self.values = ValueReader(self.cursor)
        self._open_call = _OpenCall(self._calls_begun, name, self.values)
        self._calls_begun += 1
        return self._open_call

    def _end_call(self, call: _OpenCall) -> None:
        self._call_deltas += call.take_delta()
        self._open_call = None
        arguments = json.loads("".join(self.values.pieces))
        self.tool_calls.append(ToolCall(call.id, call.name, arguments))
        equal_calls = sum(other[1:] == (call.name, arguments) for other in self.tool_calls)
        self._is_in_a_loop = equal_calls >= _MOST_EQUAL_CALLS


def _pattern_of(marker: Marker | None) -> str:
    return _NEVER if marker is None else f"{_BLANKS}(?:{marker.pattern})"
