"""What one request expects of its reply: the model's format, and the request's tools, schema and stops."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from catlass_ep._model.replies.formats import CallFormat, ReplyFormat


class Tool(NamedTuple):
    schema: Mapping[str, Any]  # the JSON schema of the tool's arguments
    is_strict: bool = False  # whether a grammar forces the arguments to follow the schema


@dataclass(frozen=True)
class ReplyPlan:
    format: ReplyFormat = field(default_factory=ReplyFormat)
    starts_in_reasoning: bool = False  # the prompt ends with an opening such as <think>
    may_reason: bool = True  # False if the prompt ends with a closing such as </think>
    tools: Mapping[str, Tool] = field(default_factory=dict)  # the tools that may be called, by name
    withholds_tools: bool = False  # the prompt also shows tools that may not be called
    must_call: bool = False
    is_parallel: bool = True  # the reply may have several tool calls
    json_schema: Mapping[str, Any] | None = None  # constrains the answer, but not reasoning or tool calls
    grammar: str | None = None  # constrains the answer likewise; in Lark or GBNF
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
        """The texts of all markers. Decoding must keep their special tokens, or parsing would miss them."""
        markers = self.format.markers + (self.calls.markers if self.calls else [])
        return [spelling for marker in markers for spelling in marker.spellings]
