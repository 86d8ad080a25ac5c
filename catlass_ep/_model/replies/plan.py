"""What one request expects of its reply."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from catlass_ep._model.replies.formats import CallFormat, ReplyFormat


class Tool(NamedTuple):
    schema: Mapping[str, Any]  # of its arguments
    is_strict: bool = False  # a grammar holds the arguments to the schema


@dataclass(frozen=True)
class ReplyPlan:
    format: ReplyFormat = field(default_factory=ReplyFormat)
    starts_in_reasoning: bool = False  # the prompt has opened the reasoning
    may_reason: bool = True  # False if the prompt has closed it
    tools: Mapping[str, Tool] = field(default_factory=dict)  # those that may be called, by name
    withholds_tools: bool = False  # the model sees tools that it may not call
    must_call: bool = False
    is_parallel: bool = True  # a reply may have several calls
    json_schema: Mapping[str, Any] | None = None  # of the answer
    grammar: str | None = None  # of the answer
    stop: tuple[str, ...] = ()  # these texts end the answer

    @property
    def calls(self) -> CallFormat | None:
        return self.format.calls if self.tools else None

    @property
    def has_structured_answer(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    @property
    def needs_grammar(self) -> bool:
        has_strict_tool = any(tool.is_strict for tool in self.tools.values())
        return self.has_structured_answer or self.must_call or self.withholds_tools or has_strict_tool

    @property
    def marker_spellings(self) -> list[str]:
        """Texts that hold every special token which the reader must see."""
        markers = self.format.markers + (self.calls.markers if self.calls else [])
        return [spelling for marker in markers for spelling in marker.spellings]
