"""One chat turn: makes an engine request from messages and tools, and parses the reply into a result."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._engine.answer import Answer
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._engine.constraint import CompiledGrammar
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.lora import Lora
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.reasoning_budget import ReasoningBudget
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.sampling import Logprob, TokenFilter
from catlass_ep._model.replies.plan import ReplyPlan
from catlass_ep._model.replies.reader import Delta, ReplyReader, ToolCall

# The keywords of ``LLM.chat`` besides those of SamplingParams, to suggest after a typo.
_OTHER_KEYWORDS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "template_variables",
    "stream",
    "adapter",
)


@dataclass(frozen=True)
class ChatResult:
    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish: str  # stop, length, tool_calls or cancelled
    logprobs: list[Logprob]
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that were reused from the KV cache
    completion_tokens: int

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant's message, to append to the conversation."""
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
    """A checked and encoded chat request. Each call of ``turn`` prepares one sampled reply to it."""

    def __init__(
        self,
        engine: Engine,
        chat: ChatInput,
        settings: Mapping[str, Any],
        owner: str = "",
        adapter: Lora | None = None,
    ) -> None:
        self._engine = engine
        self._owner = owner
        self._adapter = adapter
        self._params = params_with_defaults(engine, settings)
        tokenizer = engine.tokenizer
        tools = chat.callable_tools()
        conversation = chat.conversation(self._params)
        self.ids, self._inputs = engine.encode_chat(conversation, chat.image_folder)
        template = tokenizer.template(bool(chat.tools))
        reply_format = template.reply_format
        if tools and reply_format.calls is None:
            raise InputError(
                f"the chat template of {engine.folder.path} writes calls in a form that cannot be read"
            )
        generation_prompt = tokenizer.encode_continuation(template.generation_prompt(conversation))
        self.history_length = max(len(self.ids) - len(generation_prompt), 1)
        ending = tokenizer.ending(self.ids)
        if chat.prefill:
            # The prompt has passed any reasoning, and has opened the answer.
            reply_format = replace(reply_format, reasoning_opening=None, answer_opening="")
        self._reasoning_budget = chat.reasoning_budget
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
        # Decoding must keep the special tokens of markers and stop strings, so that the reader can find them.
        markers = tokenizer.special_tokens_in(self._plan.marker_spellings)
        self._hidden_tokens = tokenizer.special_tokens_in(self._params.stop) - markers
        self._shown_tokens = markers | self._hidden_tokens

    @property
    def token_count(self) -> int:
        return len(self.ids)

    def turn(self, sample: int = 0) -> "Turn":
        params = self._params.for_sample(sample)
        # The caller parses the reply. The engine's thread parses it too if it may have to stop early.
        budget = self._reasoning_budget
        has_budget = budget is not None and budget < params.max_new_tokens
        stop_reader = self._reader() if params.stop or has_budget or self._plan.tools else None
        constraint: TokenFilter | None = self._grammar.constraint() if self._grammar else None
        if stop_reader and budget is not None:
            closing = self._engine.tokenizer.encode_continuation(self._plan.format.reasoning_closing.text)
            vocabulary = self._engine.folder.vocabulary
            constraint = ReasoningBudget(budget, stop_reader, closing, vocabulary, constraint)
        request = self._engine.request(
            self.ids,
            params,
            owner=self._owner,
            adapter=self._adapter,
            history_length=self.history_length,
            inputs=self._inputs,
            answer=Answer(self._engine.tokenizer, self.ids, (), self._shown_tokens, stop_reader),
            constraint=constraint,
        )
        return Turn(request, self._reader())

    def _reader(self) -> ReplyReader:
        return ReplyReader(self._plan, self._hidden_tokens)


class Turn:
    """One reply on the caller's side: parses the engine's pieces into deltas and a final result."""

    def __init__(self, request: Request, reader: ReplyReader) -> None:
        self.request = request
        self._reader = reader
        self.token_count = 0
        self.reasoning_tokens = 0

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are complete so far."""
        return self._reader.tool_calls

    @property
    def stop_string(self) -> str:
        return self._reader.stop_string

    def add(self, piece: Piece) -> Delta:
        if piece.token is not None:
            self.token_count += 1
            if self._reader.is_reasoning:
                self.reasoning_tokens += 1
        return self._reader.add(piece.text, last=piece.token is None)

    def result(self) -> ChatResult:
        request = self.request
        reader = self._reader
        return ChatResult(
            text=reader.text,
            reasoning=reader.reasoning.strip(),
            tool_calls=reader.tool_calls,
            finish="tool_calls" if reader.tool_calls and request.finish == "stop" else request.finish,
            logprobs=request.logprobs[: self.token_count],
            prompt_tokens=len(request.prompt),
            cached_tokens=request.reused,
            completion_tokens=self.token_count,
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
        """Ends the answer early. Any thread may call this."""
        self._turn.request.cancel()

    def result(self) -> ChatResult:
        """Waits for the rest of the answer, and returns all of it."""
        for _ in self:
            pass
        return self._turn.result()


def params_with_defaults(engine: Engine, settings: Mapping[str, Any]) -> SamplingParams:
    """Fills in the model's recommended settings."""
    merged = {"max_new_tokens": engine.longest, **_merged(engine.sampling_defaults, settings)}
    return SamplingParams.from_settings("chat", merged, _OTHER_KEYWORDS)


def change_defaults(engine: Engine, settings: Mapping[str, Any]) -> None:
    """Puts a user's settings in place of those that the model recommends."""
    if not settings:
        return
    defaults = dict(engine.sampling_defaults)
    if defaults.get("temperature") == 0 and settings.keys() & {"top_k", "top_p", "min_p"}:
        # These filters turn sampling on, and would do nothing at the model's temperature of 0.
        del defaults["temperature"]
    engine.sampling_defaults = _merged(defaults, settings)
    # Report now what would be wrong with every request.
    engine.request([0], params_with_defaults(engine, {}))


def _merged(defaults: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A setting replaces its default, but a ``logit_bias`` is merged with it."""
    merged = {**defaults, **settings}
    given_bias = settings.get("logit_bias")
    if "logit_bias" in defaults and isinstance(given_bias, Mapping | None):
        merged["logit_bias"] = {**defaults["logit_bias"], **(given_bias or {})}
    return merged
