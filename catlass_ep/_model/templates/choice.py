"""What a user may choose about a chat template: one of their own, and whether the model thinks."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_text
from catlass_ep._model.messages import Conversation
from catlass_ep._model.templates.template import ChatTemplate
from catlass_ep._model.tokenizer_files import MAX_TEMPLATE_BYTES

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# gpt-oss knows only low, medium and high. Other templates only turn reasoning on or off.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def reasoning_variables(effort: ReasoningEffort) -> dict[str, Any]:
    """The effort, under each of the names by which templates read it."""
    should_reason = effort not in ("none", "minimal")
    return {
        "reasoning_effort": _NEAREST_EFFORT.get(effort, effort),
        "enable_thinking": should_reason,
        "thinking": should_reason,
    }


def has_thinking_switch(template: ChatTemplate) -> bool:
    question = [{"role": "user", "content": "Question"}]
    with_thinking = template.render(Conversation(question, variables=reasoning_variables("high")))
    return with_thinking != template.render(Conversation(question, variables=reasoning_variables("none")))


@dataclass(frozen=True)
class TemplateChoice:
    file: Path | None = None  # holds a template that replaces all of the model's
    source: str = ""  # the text of that file
    thinking: bool | None = None  # None leaves it to the template

    @classmethod
    def read(cls, file: Path | None, thinking: bool | None) -> Self:
        """Checks what can be checked before a model is opened."""
        if file is None:
            return cls(thinking=thinking)
        source = read_text(file, MAX_TEMPLATE_BYTES)
        if _is_json(source):
            raise InputError(f"{file} holds JSON, but must hold the chat template itself, in Jinja")
        ChatTemplate(source, file, {}, ())
        return cls(file, source, thinking)

    @property
    def variables(self) -> dict[str, Any]:
        """The template's variables, unless a request gives others."""
        if self.thinking is None:
            return {}
        return reasoning_variables("medium" if self.thinking else "none")


def _is_json(text: str) -> bool:
    """A tokenizer_config.json can pass for a template, which would then write JSON around each prompt."""
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict)
    return False
