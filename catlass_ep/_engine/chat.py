"""A conversation's next turn: from messages and tools to a request, and from its pieces to a result."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Piece
from catlass_ep._engine.sampling import Logprob
from catlass_ep._model.messages import Message, checked_messages
from catlass_ep._model.replies import WHOLE_CALL, Delta, Reply, Section, markers_of, sections_of
from catlass_ep._model.tool_calls import ToolCall, Tools

# Enough of a prompt's last tokens to show whether it has opened a section.
_TAIL_TOKENS = 8


@dataclass(frozen=True)
class ChatResult:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish: str  # stop, length, tool_calls or cancelled
    logprobs: list[Logprob]
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not computed again
    completion_tokens: int

    @property
    def message(self) -> dict[str, Any]:
        """To add to the conversation."""
        calls = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, name, arguments in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})


class Turn:
    def __init__(
        self,
        engine: Engine,
        messages: Sequence[Message],
        settings: Mapping[str, Any],
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        tokenizer, schemas = engine.tokenizer, _schemas_of(tools or [])
        if schemas and not tokenizer.knows("tools"):
            raise InputError(f"the chat template of {engine.folder.path} takes no tools")
        if not isinstance(variables, Mapping | None):
            raise InputError(f"template_variables is a {type(variables).__name__}, but must be a dict")
        if not isinstance(tool_choice, str) or tool_choice not in (
            "auto",
            "none",
            *["required", *schemas] * bool(schemas),
        ):
            raise InputError(
                f"tool_choice is {tool_choice!r:.40}; choose auto, none, "
                "or with tools, required or a tool's name"
            )
        prompt = tokenizer.encode_chat(
            checked_messages(messages), {**(variables or {}), "tools": tools or None}
        )
        settings = {
            "max_new_tokens": max(engine.longest - len(prompt) + 1, 1),
            **engine.sampling_defaults,
            **settings,
        }
        has_grammar = any(settings.get(key) is not None for key in ("json_schema", "grammar"))
        inside: Section | None
        if tool_choice not in ("auto", "none"):
            if has_grammar:
                raise InputError("a tool_choice that forces a call cannot go with a json_schema or a grammar")
            settings["json_schema"], sections, inside = _call_schema(schemas, tool_choice), [], WHOLE_CALL
        else:
            sections = [] if has_grammar else sections_of(tokenizer, schemas if tool_choice == "auto" else {})
            tail = tokenizer.decode(
                prompt[-_TAIL_TOKENS:], tokenizer.special_tokens_in(markers_of(sections))
            ).rstrip()
            inside = next((own for own in sections if own.closing and tail.endswith(own.opening)), None)
        params = SamplingParams.from_settings("chat", settings, ["tools", "tool_choice", "stream"])
        self.request = engine.request(prompt, params, text=True, markers=markers_of(sections))
        self._reply, self._count = Reply(sections, schemas, inside), 0

    def add(self, piece: Piece) -> Delta:
        self._count += piece.token is not None
        return self._reply.add(piece.text, last=piece.token is None)

    def result(self) -> ChatResult:
        request, reply = self.request, self._reply
        return ChatResult(
            text=reply.text.rstrip() if reply.tool_calls else reply.text,
            reasoning=reply.reasoning.strip(),
            tool_calls=reply.tool_calls,
            finish="tool_calls" if reply.tool_calls and request.stopped else request.finish,
            logprobs=request.logprobs[: self._count],
            prompt_tokens=len(request.prompt),
            cached_tokens=request.reused,
            completion_tokens=self._count,
        )


class ChatStream:
    """Yields the text of an answer as it comes. Leaving a loop over it cancels the answer."""

    def __init__(self, turn: Turn, pieces: Generator[tuple[int, Piece], None, None]) -> None:
        self._turn, self._pieces = turn, pieces

    def __iter__(self) -> Iterator[str]:
        with closing(self._pieces):
            yield from filter(None, (self._turn.add(piece).text for _, piece in self._pieces))

    def cancel(self) -> None:
        """Any thread may call it."""
        self._turn.request.cancel()

    def result(self) -> ChatResult:
        """Waits for whatever has not come yet."""
        for _ in self:
            pass
        return self._turn.result()


def _schemas_of(tools: Any) -> Tools:
    try:
        schemas = {tool["function"]["name"]: dict(tool["function"].get("parameters") or {}) for tool in tools}
    except (KeyError, TypeError, ValueError, AttributeError):
        schemas = None
    if schemas is None or len(schemas) != len(tools) or not all(isinstance(name, str) for name in schemas):
        raise InputError(
            'tools must be a list of {"type": "function", "function": {"name": ..., "parameters": ...}}, '
            "with different names"
        )
    return schemas


def _call_schema(schemas: Tools, choice: str) -> dict[str, Any]:
    """Each tool's schema is a document of its own, since it may refer to its own definitions."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": name},
                "arguments": {"type": "object", **schema, "$id": f"urn:tool:{index}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, (name, schema) in enumerate(schemas.items())
        if choice == name or choice not in schemas
    ]
    return {"anyOf": calls}
