"""A conversation's next turn: from messages and tools to a request, and from its pieces to a result."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._engine.answer import Detokenizer
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._engine.constraint import CompiledGrammar
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.sampling import Logprob
from catlass_ep._model.replies.plan import ReplyPlan
from catlass_ep._model.replies.reader import Delta, ReplyReader, ToolCall

_OTHER_KEYWORDS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "template_variables",
    "stream",
)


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
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
                for id_, name, arguments in self.tool_calls
            ]
        return message


class ChatPrompt:
    """Making one checks the whole input. It then gives any number of turns, which differ in their seeds."""

    def __init__(self, engine: Engine, chat: ChatInput, settings: Mapping[str, Any], owner: str = "") -> None:
        self._engine = engine
        self._owner = owner
        self._params = params_with_defaults(engine, settings)
        tokenizer = engine.tokenizer
        tools = chat.callable_tools()
        conversation = chat.conversation(self._params)
        self._ids = tokenizer.encode_chat(conversation)
        template = tokenizer.template(bool(chat.tools))
        reply_format = template.reply_format
        if tools and reply_format.calls is None:
            raise InputError(
                f"the chat template of {engine.folder.path} writes calls in a form that cannot be read"
            )
        generation_prompt = template.generation_prompt(conversation)
        self._history_length = max(len(self._ids) - len(tokenizer.encode_continuation(generation_prompt)), 1)
        ending = tokenizer.ending(self._ids)
        self._plan = ReplyPlan(
            reply_format,
            starts_in_reasoning=reply_format.opens_reasoning(ending),
            may_reason=not reply_format.closes_reasoning(ending),
            tools=tools,
            withholds_tools=len(tools) < len(chat.tools or ()) and not self._params.ignore_eos,
            must_call=chat.forces_call,
            is_parallel=chat.parallel_tool_calls,
            json_schema=self._params.json_schema,
            grammar=self._params.grammar,
            stop=self._params.stop,
        )
        self._grammar = None
        if self._plan.needs_grammar:
            if self._params.ignore_eos:
                raise InputError(
                    "ignore_eos cannot go with a schema, a grammar or a forced call, which must end"
                )
            self._grammar = CompiledGrammar(engine.token_bytes, self._plan, tokenizer.added_ids)
        markers = tokenizer.special_tokens_in(self._plan.marker_spellings)
        self._hidden_tokens = tokenizer.special_tokens_in(self._params.stop) - markers
        self._shown_tokens = markers | self._hidden_tokens

    def turn(self, sample: int = 0) -> "Turn":
        params = self._params
        if params.seed is not None:
            params = replace(params, seed=params.seed + sample)
        detokenizer = Detokenizer(self._engine.tokenizer, self._ids, self._shown_tokens)
        may_end_early = params.stop or not self._plan.is_parallel
        request = self._engine.request(
            self._ids,
            params,
            owner=self._owner,
            history_length=self._history_length,
            answer=_RawReply(detokenizer, self._reader() if may_end_early else None),
            constraint=self._grammar.constraint() if self._grammar else None,
        )
        return Turn(request, self._reader())

    def _reader(self) -> ReplyReader:
        return ReplyReader(self._plan, self._hidden_tokens)


class _RawReply:
    """A reply's text with all its markers. The engine's thread has a reader only to tell when to stop."""

    def __init__(self, detokenizer: Detokenizer, reader: ReplyReader | None) -> None:
        self._detokenizer = detokenizer
        self._reader = reader
        self._text = ""

    def add(self, token: int) -> bool:
        piece = self._detokenizer.add(token)
        self._text += piece
        if self._reader is None:
            return False
        self._reader.add(piece)
        return self._reader.is_over

    def take(self, last: bool) -> str:
        text = self._text
        self._text = ""
        return text + self._detokenizer.finish() if last else text


class Turn:
    """One reply, as its caller reads it."""

    def __init__(self, request: Request, reader: ReplyReader) -> None:
        self.request = request
        self._reader = reader
        self._token_count = 0

    def add(self, piece: Piece) -> Delta:
        self._token_count += piece.token is not None
        return self._reader.add(piece.text, last=piece.token is None)

    def result(self) -> ChatResult:
        request = self.request
        reader = self._reader
        return ChatResult(
            text=reader.text,
            reasoning=reader.reasoning.strip(),
            tool_calls=reader.tool_calls,
            finish="tool_calls" if reader.tool_calls and request.finish == "stop" else request.finish,
            logprobs=request.logprobs[: self._token_count],
            prompt_tokens=len(request.prompt),
            cached_tokens=request.reused,
            completion_tokens=self._token_count,
        )


class ChatStream:
    """Yields the text of an answer as it comes. Leaving a loop over it cancels the answer."""

    def __init__(self, turn: Turn, pieces: Generator[tuple[int, Piece], None, None]) -> None:
        self._turn = turn
        self._pieces = pieces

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


def params_with_defaults(engine: Engine, settings: Mapping[str, Any]) -> SamplingParams:
    """The model's sampling fills in what the settings leave out. Its suppressed tokens stay suppressed."""
    defaults = engine.sampling_defaults
    merged = {"max_new_tokens": engine.longest, **defaults, **settings}
    if "logit_bias" in defaults and isinstance(given := settings.get("logit_bias"), Mapping | None):
        merged["logit_bias"] = {**defaults["logit_bias"], **(given or {})}
    return SamplingParams.from_settings("chat", merged, _OTHER_KEYWORDS)
