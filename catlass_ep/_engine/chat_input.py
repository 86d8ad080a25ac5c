"""The arguments of a chat request, and how they become the template's input and the callable tools."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.validation import AnyMapping, checked
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.messages import (
    Conversation,
    Message,
    checked_tools,
    conversation_of,
    with_instruction,
)
from catlass_ep._model.replies.plan import Tool
from catlass_ep._model.templates.choice import ReasoningEffort, reasoning_variables

# Agent frameworks require a call, and make one tool the final answer. A model that is not told so wants to
# answer in text, is forced into a call, and repeats its last one.
_ONLY_CALLS = "Reply only with tool calls, also to give your final answer."


@dataclass(frozen=True)
class ChatInput:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = ()
    tool_choice: str = "auto"  # auto, none, required or a tool's name
    allowed_tools: Sequence[str] | None = None  # the model sees all tools, but may call only these
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None  # the model's reasoning is closed after this many tokens
    prefill: str = ""  # the start of the answer, which the model continues
    image_folder: Path | None = None  # where the paths of images start; with None, no file is read

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    def callable_tools(self) -> dict[str, Tool]:
        """The tools that the model may call, by name. If a call is forced, all of them count as strict."""
        functions = checked_tools(self.tools or [])
        choices = ["auto", "none", "required", *functions] if functions else ["auto", "none"]
        if not isinstance(self.tool_choice, str) or self.tool_choice not in choices:
            raise InputError(
                f"tool_choice is {self.tool_choice!r:.40}; choose auto, none, "
                "or with tools, required or a tool's name"
            )
        if self.tool_choice in ("auto", "required"):
            names = list(functions if self.allowed_tools is None else self.allowed_tools)
        else:
            names = [] if self.tool_choice == "none" else [self.tool_choice]
        if self.forces_call and not names:
            raise InputError("tool_choice requires a call, but allowed_tools is empty")
        tools = {}
        for name in names:
            function = functions[check_choice("a name in allowed_tools", name, functions)]
            is_strict = checked(bool | None, function.get("strict"), f"strict of the tool {name!r}")
            tools[name] = Tool(function.get("parameters") or {}, bool(is_strict) or self.forces_call)
        return tools

    def conversation(self, params: SamplingParams) -> Conversation:
        if self.prefill and (params.has_grammar or self.forces_call):
            raise InputError("a prefilled answer cannot go with a schema, a grammar or a forced call")
        given = conversation_of(self.messages)
        messages = given.messages
        if params.json_schema is not None and not self.forces_call:
            has_tools = bool(self.tools) and self.tool_choice != "none"
            messages = with_instruction(messages, _schema_instruction(params.json_schema, has_tools))
        if self.tool_choice == "required" and len(self.tools or ()) > 1:
            messages = with_instruction(messages, _ONLY_CALLS)
        return Conversation(messages, list(self.tools or []), self._variables(), self.prefill, given.images)

    def _variables(self) -> dict[str, Any]:
        given = checked(AnyMapping | None, self.template_variables, "template_variables") or {}
        if self.reasoning_effort is None:
            return dict(given)
        effort = checked(ReasoningEffort, self.reasoning_effort, "reasoning_effort")
        return {**reasoning_variables(effort), **given}


def _schema_instruction(schema: Mapping[str, Any], has_tools: bool) -> str:
    """Shows the model the schema. A grammar alone gives valid JSON, but not sensible values in it."""
    try:
        text = json.dumps(dict(schema), ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"json_schema cannot be used: {error}") from None
    if not has_tools:
        return f"Answer in JSON that follows this schema:\n{text}"
    # Keep this wording: given a shorter "call tools first", SmolLM3 mostly invents the answer instead.
    return (
        "Call a tool whenever it can provide information that you need. Only once you have the results, "
        f"give your final answer as JSON that follows this schema:\n{text}"
    )
