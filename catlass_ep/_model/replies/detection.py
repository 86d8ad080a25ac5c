"""Finds out how a model writes its replies."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from catlass_ep._model.replies.formats import (
    CALL_FORMATS,
    REPLY_FORMATS,
    CallFormat,
    Marker,
    ReplyFormat,
    each_call,
)
from catlass_ep._model.replies.plan import ReplyPlan, Tool
from catlass_ep._model.replies.reader import ReplyReader
from catlass_ep._model.replies.writer import write_calls

# The backslash tells the formats that escape strings from those that do not.
SAMPLE_CALL: dict[str, Any] = {"name": "sample_tool", "arguments": {"path": "C:\\notes"}}
SAMPLE_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "A path"}},
    "required": ["path"],
}


def detect_format(
    template: str, added_tokens: Collection[str], response_template: Any, written_call: str | None
) -> ReplyFormat:
    """``written_call`` is what the template makes of SAMPLE_CALL, or None if it leaves calls out.

    ``response_template`` is transformers' description of a reply, which some tokenizers have.
    """
    lookups: list[Callable[[str], bool]] = [template.__contains__, added_tokens.__contains__]
    fields = response_template.get("fields") if isinstance(response_template, Mapping) else None
    fields = fields if isinstance(fields, Mapping) else {}
    known = (candidate for knows in lookups for candidate in REPLY_FORMATS if knows(candidate.signature))
    reply = _with_described_reasoning(next(known, ReplyFormat()), fields)
    described = _described_calls(fields.get("tool_calls"))
    if written_call is None:
        by_signature = (calls for knows in lookups for calls in CALL_FORMATS if knows(calls.signature))
        return replace(reply, calls=described or next(by_signature, None))
    candidates = [*CALL_FORMATS, described] if described else CALL_FORMATS
    exact = (calls for calls in candidates if write_calls(calls, [SAMPLE_CALL]) in written_call)
    readable = (calls for calls in candidates if _reads(replace(reply, calls=calls), written_call))
    return replace(reply, calls=next(exact, None) or next(readable, None))


def _reads(reply: ReplyFormat, text: str) -> bool:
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
    return each_call("", *markers, arguments_key="arguments")


def _literal_markers(field: Any) -> tuple[str, str] | None:
    """A marker that is only given as a regular expression can be neither written nor enforced."""
    if isinstance(field, Mapping) and all(isinstance(field.get(key), str) for key in ("open", "close")):
        return (field["open"], field["close"]) if field["open"].strip() and field["close"].strip() else None
    return None
