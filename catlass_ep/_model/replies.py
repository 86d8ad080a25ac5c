"""Splits a model's reply, as it comes, into its text, its reasoning and its calls of tools."""

from typing import NamedTuple

from catlass_ep._model import tool_calls as calls
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._model.tool_calls import Reader, ToolCall, Tools


class Section(NamedTuple):
    sign: str  # a model has such sections if its template or its tokens spell this
    opening: str
    closing: str | None  # None if it goes on to the reply's end; empty if the opening is merely left out
    reader: Reader | None = None  # None for reasoning


_HARMONY = "<|constrain|>"
_SECTIONS = (
    Section("</think>", "<think>", "</think>"),
    Section("[THINK]", "[THINK]", "[/THINK]"),
    Section("<channel|>", "<|channel>thought", "<channel|>"),
    Section("<tool_call>", "<tool_call>", "</tool_call>", calls.as_json_or_tags),
    Section("<|tool_call|>", "<|tool_call|>", None, calls.as_json),
    Section("<|tool_call_start|>", "<|tool_call_start|>", "<|tool_call_end|>", calls.as_python),
    Section("<tool_call|>", "<|tool_call>", "<tool_call|>", calls.as_gemma),
    Section("[TOOL_CALLS]", "[TOOL_CALLS]", None, calls.as_mistral),
    # Llama 3 writes a call as bare JSON, which the reader needs whole.
    Section("<|python_tag|>", '{"name"', None, lambda text, tools: calls.as_json('{"name"' + text, tools)),
    Section(_HARMONY, "<|channel|>analysis<|message|>", "<|end|>"),
    *(
        Section(_HARMONY, f"{start} to=functions.", None, calls.as_harmony)
        for start in ("<|channel|>commentary", "")
    ),
    *(Section(_HARMONY, f"<|channel|>{name}<|message|>", "") for name in ("final", "commentary")),
    *(Section(_HARMONY, token, "") for token in ("<|start|>assistant", "<|end|>")),
)
# For a call that a grammar has forced.
WHOLE_CALL = Section("", "", None, calls.as_json)


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""


def sections_of(tokenizer: Tokenizer, tools: Tools) -> list[Section]:
    return [own for own in _SECTIONS if tokenizer.knows(own.sign) and (tools or not own.reader)]


def markers_of(sections: list[Section]) -> list[str]:
    """Texts that hold the special tokens which a reply must keep."""
    inner = [calls.GEMMA_QUOTE, "[ARGS]"] if any(own.reader for own in sections) else []
    return [*(text for own in sections for text in (own.opening, own.closing) if text), *inner]


class Reply:
    def __init__(self, sections: list[Section], tools: Tools, inside: Section | None = None) -> None:
        """``inside`` is a section that the prompt has opened."""
        self._sections, self._tools, self._inside = sections, tools, inside
        self._pending, self._skips_blanks = "", inside is not None
        self.text = self.reasoning = ""
        self.tool_calls: list[ToolCall] = []

    def add(self, piece: str, last: bool = False) -> Delta:
        """What has become certain with this piece."""
        before = len(self.text), len(self.reasoning)
        self._pending += piece
        while self._read_inside(self._inside, last) if self._inside else self._read_outside(last):
            self._skips_blanks = True
        return Delta(self.text[before[0] :], self.reasoning[before[1] :])

    def _read_outside(self, last: bool) -> bool:
        """Returns whether a section has begun."""
        found = [own for own in self._sections if own.opening in self._pending]
        if not found:
            self.text += self._take(self._certain([own.opening for own in self._sections], last))
            return False
        first = min(found, key=lambda own: self._pending.index(own.opening))
        self.text += self._take(self._pending.index(first.opening))
        self._pending = self._pending.removeprefix(first.opening)
        self._inside = None if first.closing == "" else first
        return True

    def _read_inside(self, section: Section, last: bool) -> bool:
        """Returns whether it has ended."""
        end = self._pending.find(section.closing) if section.closing else -1
        if not section.reader:
            self.reasoning += self._take(end if end >= 0 else self._certain([section.closing or ""], last))
        elif end >= 0 or last:
            body = self._pending[:end] if end >= 0 else self._pending
            self._pending = self._pending[len(body) :]
            self.tool_calls += (found := calls.read_calls(section.reader, body, self._tools))
            # What is no proper call stays visible.
            self.text += "" if found else section.opening + body + (section.closing or "") * (end >= 0)
        if end >= 0:
            self._pending, self._inside = self._pending[len(section.closing or "") :], None
        return end >= 0

    def _certain(self, markers: list[str], last: bool) -> int:
        """The length of the pending text without an end that may begin a marker."""
        text = self._pending
        starts = range(
            len(text) if last else max(len(text) - max(map(len, markers), default=0), 0), len(text)
        )
        return next((i for i in starts if any(marker.startswith(text[i:]) for marker in markers)), len(text))

    def _take(self, length: int) -> str:
        taken, self._pending = self._pending[:length], self._pending[length:]
        taken = taken.lstrip() if self._skips_blanks else taken
        self._skips_blanks &= not taken
        return taken
