"""Detects a model's reply format from its chat template and its tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from catlass_ep._model.replies.formats import (
    CALL_FORMATS,
    REPLY_FORMATS,
    CallFormat,
    Marker,
    ReplyFormat,
    wrapped_calls,
)
from catlass_ep._model.replies.plan import ReplyPlan, Tool
from catlass_ep._model.replies.reader import ReplyReader
from catlass_ep._model.replies.writer import write_calls

Format = TypeVar("Format", ReplyFormat, CallFormat)

SAMPLE_WORD = "notes"
# The backslash in the path reveals whether a template escapes strings.
SAMPLE_CALL: dict[str, Any] = {"name": "sample_tool", "arguments": {"path": f"C:\\{SAMPLE_WORD}"}}
SAMPLE_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "A path"}},
    "required": ["path"],
}


def detect_format(
    template: str, added_tokens: Collection[str], response_template: Any, written_call: str | None
) -> ReplyFormat:
    """``written_call`` is how the template renders SAMPLE_CALL, or None if the template drops tool calls.

    ``response_template`` is transformers' description of the reply format, found in some tokenizer configs.
    """

    def by_signature(formats: Sequence[Format]) -> Format | None:
        in_template = (format_ for format_ in formats if format_.signature in template)
        in_tokens = (format_ for format_ in formats if format_.signature in added_tokens)
        return next(in_template, None) or next(in_tokens, None)

    fields = response_template.get("fields") if isinstance(response_template, Mapping) else None
    fields = fields if isinstance(fields, Mapping) else {}
    reply = _with_described_reasoning(by_signature(REPLY_FORMATS) or ReplyFormat(), fields)
    described = _described_calls(fields.get("tool_calls"))
    if written_call is None:
        return replace(reply, calls=described or by_signature(CALL_FORMATS))
    # Prefer a format that writes the sample exactly as the template does, and then one that can parse it.
    candidates = [*CALL_FORMATS, described] if described else CALL_FORMATS
    exact = (calls for calls in candidates if write_calls(calls, [SAMPLE_CALL]) in written_call)
    readable = (calls for calls in candidates if _parses_sample(replace(reply, calls=calls), written_call))
    return replace(reply, calls=next(exact, None) or next(readable, None))


def _parses_sample(reply: ReplyFormat, text: str) -> bool:
    reader = ReplyReader(ReplyPlan(reply, tools={SAMPLE_CALL["name"]: Tool(SAMPLE_SCHEMA)}))
    reader.add(text, last=True)
    return [call.arguments for call in reader.tool_calls] == [SAMPLE_CALL["arguments"]]


def _with_described_reasoning(reply: ReplyFormat, fields: Mapping[str, Any]) -> ReplyFormat:
    markers = _literal_markers(fields.get("reasoning_content") or fields.get("thinking"))
    if markers is None or reply.framing:
        return reply
    opening, closing = (Marker(text.strip()) for text in markers)
    return replace(reply, reasoning_opening=opening, reasoning_closing=closing)


def _described_calls(field: Any) -> CallFormat | None:
    markers = _literal_markers(field)
    if markers is None or field.get("content") != "json" or not field.get("repeats"):
        return None
    return wrapped_calls("", *markers, arguments_key="arguments")


def _literal_markers(field: Any) -> tuple[str, str] | None:
    """A response_template field's opening and closing. Fields that give only regexes are of no use to us."""
    if isinstance(field, Mapping) and all(isinstance(field.get(key), str) for key in ("open", "close")):
        return (field["open"], field["close"]) if field["open"].strip() and field["close"].strip() else None
    return None
