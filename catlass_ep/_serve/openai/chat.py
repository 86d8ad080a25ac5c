"""/v1/chat/completions."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from catlass_ep._base.validation import JsonObject, ListOf, must_be
from catlass_ep._engine.chat import Turn
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._engine.params import LogprobCount
from catlass_ep._engine.request import Piece
from catlass_ep._engine.sampling import Logprob
from catlass_ep._model.messages import CallFields, FunctionFields, MessageFields
from catlass_ep._model.templates.choice import ReasoningEffort
from catlass_ep._serve.bodies import not_implemented
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, non_empty
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.openai.bodies import GenerationBody, Verbosity
from catlass_ep._serve.openai.generation import (
    Choice,
    Generation,
    TokenBytes,
    check_prompt_tokens,
    finite_logprob,
)
from catlass_ep._serve.prompts import chat_prompt, reporting_long_prompt


# The server checks the types of a few more fields of messages and tools than ``LLM.chat`` does.
class _Call(CallFields):
    id: str = ""


class _Message(MessageFields):
    name: str = ""
    tool_call_id: str = ""
    tool_calls: ListOf[_Call] | None = None  # type: ignore[assignment]


class _Function(FunctionFields):
    description: str = ""
    strict: bool = False


class _Tool(JsonObject):
    type: Literal["function"] = "function"
    function: _Function


class _AllowedTools(JsonObject):
    mode: Literal["auto", "required"]
    tools: ListOf[_Tool]


class _AllowedToolsChoice(JsonObject):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _Body(GenerationBody):
    messages: ListOf[_Message]
    tools: ListOf[_Tool] | None = None
    tool_choice: Annotated[
        str | _Tool | _AllowedToolsChoice,
        must_be("auto, none, required, or an object of the type function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    reasoning_effort: ReasoningEffort | None = None
    verbosity: Verbosity | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    modalities: ListOf[Literal["text"]] | None = None
    # We ignore the next three fields. They cannot change the answer, since we refuse audio and ``functions``.
    audio: Json | None = None
    prediction: Json | None = None
    function_call: Annotated[Literal["auto", "none"], must_be("auto or none; use tool_choice")] = "auto"
    functions: Annotated[None, not_implemented("give them as tools")] = None
    moderation: Annotated[None, not_implemented("the server has no model for that")] = None
    web_search_options: Annotated[None, not_implemented("give the model a tool that searches")] = None


class ChatCompletion(Generation):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: LanguageModel, content: Json, key_id: str) -> None:
        body = _Body.read(content)
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
        settings = body.settings() | ({"logprobs": body.top_logprobs} if body.logprobs else {})
        with reporting_long_prompt(model.engine, "messages"):
            prompt = chat_prompt(model, _chat_input(body, content), settings, key_id, body.cache_salt)
            first = prompt.turn()
        check_prompt_tokens(body.n * len(first.request.prompt), "messages")
        token_bytes = TokenBytes(model.engine)
        turns = [first, *map(prompt.turn, range(1, body.n))]
        super().__init__(model, body, [_ChatChoice(turn, token_bytes) for turn in turns])


def _chat_input(body: _Body, content: Json) -> ChatInput:
    choice = body.tool_choice
    allowed = None
    if isinstance(choice, _AllowedToolsChoice):
        allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        choice = choice.allowed_tools.mode
    elif isinstance(choice, _Tool):
        choice = choice.function.name
    variables = {"verbosity": body.verbosity} if body.verbosity else {}
    # Pass on the raw messages and tools, because the validated ones have lost unknown keys and key order.
    return ChatInput(
        messages=content["messages"],
        tools=content.get("tools") or (),
        tool_choice=choice,
        allowed_tools=allowed,
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=variables | body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
    )


class _ChatChoice(Choice):
    def __init__(self, turn: Turn, token_bytes: TokenBytes) -> None:
        self.request = turn.request
        self._turn = turn
        self._token_bytes = token_bytes
        self._delta: Json = {}
        self._has_begun = False
        self._sent_tokens = 0

    def add(self, piece: Piece) -> None:
        delta = self._turn.add(piece)
        calls = [
            {"index": call.index} | _tool_call(call.id, call.name, call.arguments) for call in delta.calls
        ]
        self._delta = non_empty(content=delta.text, reasoning_content=delta.reasoning, tool_calls=calls)

    def chunk(self, is_last: bool) -> Json | None:
        if not (self._delta or is_last):
            return None
        chunk = {
            "delta": self._delta if self._has_begun else {"role": "assistant"} | self._delta,
            "logprobs": self._logprobs(self.request.logprobs[self._sent_tokens : self._turn.token_count]),
            "finish_reason": self._turn.result().finish if is_last else None,
        }
        self._has_begun = True
        self._sent_tokens = self._turn.token_count
        return chunk

    def whole(self) -> Json:
        result = self._turn.result()
        calls = [_tool_call(id_, name, json.dumps(arguments)) for id_, name, arguments in result.tool_calls]
        message = {"role": "assistant", "content": result.text or (None if calls else ""), "refusal": None}
        return {
            "message": message | non_empty(tool_calls=calls, reasoning_content=result.reasoning),
            "logprobs": self._logprobs(result.logprobs),
            "finish_reason": result.finish,
        }

    def _logprobs(self, found: Sequence[Logprob]) -> Json | None:
        if self.request.params.logprobs is None:
            return None
        return {"content": [partial(self._with_alternatives, entry) for entry in found], "refusal": None}

    def _with_alternatives(self, entry: Logprob) -> Json:
        likeliest = [self._token_entry(token, logprob) for token, logprob in entry.top.items()]
        return self._token_entry(entry.token, entry.logprob) | {"top_logprobs": likeliest}

    def _token_entry(self, token: int, logprob: float) -> Json:
        data = self._token_bytes.bytes_of(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": finite_logprob(logprob), "bytes": list(data)}


def _tool_call(id_: str, name: str, arguments: str) -> Json:
    """A tool call in OpenAI's form. In a stream, only a call's first delta has an id and a name."""
    if not id_:
        return {"function": {"arguments": arguments}}
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
