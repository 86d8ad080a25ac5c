"""Builds the messages and tools of a ``ChatInput`` from those of an API that lists a turn's parts singly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from catlass_ep._model.messages import as_paragraphs
from catlass_ep._serve.json_text import Json, non_empty

Part = str | Json  # a text, or what ``image_part`` gives


@dataclass
class _Turn:
    role: str
    parts: list[Part] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""  # of the call whose result this is

    def message(self) -> Json:
        texts = [part for part in self.parts if isinstance(part, str)]
        content: str | list[Json] = as_paragraphs(*texts)
        if len(texts) < len(self.parts) or (self.role != "assistant" and len(texts) > 1):
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else part for part in self.parts
            ]
        reasoning = as_paragraphs(*self.reasoning)
        further = non_empty(reasoning_content=reasoning, tool_calls=self.calls, tool_call_id=self.call_id)
        return {"role": self.role, "content": content} | further


class History:
    """The assistant's consecutive reasoning, texts and calls become one message, as templates expect."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def add_message(self, role: str, parts: Sequence[Part]) -> None:
        if role == "assistant":
            self._assistants_turn().parts += parts
        else:
            self._turns.append(_Turn(role, list(parts)))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistants_turn().reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Mapping[str, Any]) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistants_turn().calls.append(call)

    def add_result(self, call_id: str, parts: Sequence[Part]) -> None:
        self._turns.append(_Turn("tool", list(parts), call_id=call_id))

    def forget_reasoning(self, kept_questions: int) -> None:
        """Keeps only the reasoning about this many of the user's last messages."""
        questions = 0
        for turn in reversed(self._turns):
            if questions >= kept_questions:
                turn.reasoning.clear()
            if turn.role == "user":
                questions += 1

    def _assistants_turn(self) -> _Turn:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        return self._turns[-1]


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str, parameters: Json | None, is_strict: bool) -> Json:
    """A tool in the form of chat completions, which is the one that templates are written for."""
    function = non_empty(name=name, description=description, parameters=parameters, strict=is_strict)
    return {"type": "function", "function": function}
