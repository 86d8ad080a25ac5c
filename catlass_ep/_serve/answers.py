"""The bodies of the replies to /v1/chat/completions and /v1/completions."""

import itertools
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from catlass_ep._engine.chat import Turn
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.sampling import Logprob
from catlass_ep._serve.bodies import Body

Json = dict[str, Any]

# OpenAI's default for the older endpoint.
_COMPLETION_TOKENS = 16


class Answers(ABC):
    """Making one checks the whole request."""

    kinds: tuple[str, str]  # of a whole reply, and of a chunk
    requests: list[Request]

    def __init__(self, engine: Engine, name: str, body: Body) -> None:
        self._engine, self.streams = engine, body.get("stream", bool, False)
        self._wants_usage = body.section("stream_options").get("include_usage", bool, False)
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self._read(body)
        self._pieces = engine.follow(self.requests)

    @abstractmethod
    def _read(self, body: Body) -> None: ...

    @abstractmethod
    def _step(self, index: int, piece: Piece, number: int) -> Json:
        """A choice of a chunk. ``number`` counts the pieces before it."""

    @abstractmethod
    def _whole(self, index: int, steps: list[Json]) -> Json: ...

    def replies(self) -> Iterator[Json]:
        """The chunks, or the one whole reply."""
        counts, steps = [0] * len(self.requests), [list[Json]() for _ in self.requests]
        with closing(self._pieces):
            for index, piece in self._pieces:
                step = {"index": index, "finish_reason": None} | self._step(index, piece, counts[index])
                counts[index] += 1
                if self.streams:
                    yield self._head | {"object": self.kinds[1], "choices": [step]}
                else:
                    steps[index].append(step)
        if not self.streams:
            choices = [
                {"index": i, "finish_reason": own[-1]["finish_reason"], **self._whole(i, own)}
                for i, own in enumerate(steps)
            ]
            yield self._head | {"object": self.kinds[0], "choices": choices, "usage": self.usage()}
        elif self._wants_usage:
            yield self._head | {"object": self.kinds[1], "choices": [], "usage": self.usage()}

    def usage(self) -> Json:
        prompt = sum(len(request.prompt) for request in self.requests)
        answer = sum(len(request.tokens) for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(request.reused for request in self.requests)},
        }

    def _spelled(self, token: int) -> bytes:
        # llguidance marks a special token with a byte that UTF-8 never has.
        return self._engine.token_bytes.decode_bytes([token]).removeprefix(b"\xff")

    def _text(self, token: int) -> str:
        return self._spelled(token).decode(errors="backslashreplace")


class ChatAnswers(Answers):
    kinds = "chat.completion", "chat.completion.chunk"

    def _read(self, body: Body) -> None:
        own = (
            "messages",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "logprobs",
            "top_logprobs",
            "chat_template_kwargs",
        )
        settings, choice = body.settings(*own), body.given.get("tool_choice", "auto")
        if body.get("logprobs", bool, False):
            settings["logprobs"] = body.count("top_logprobs", 0, lowest=0)
        if isinstance(choice, dict):
            choice = body.section("tool_choice").section("function").get("name", str)
        self._most_calls = None if body.get("parallel_tool_calls", bool, True) else 1
        rest = body.get("tools", list, []), choice, body.get("chat_template_kwargs", dict, {})
        self._turns = [
            Turn(self._engine, body.get("messages", list), own, *rest) for own in body.samples(settings)
        ]
        self.requests = [turn.request for turn in self._turns]

    def _step(self, index: int, piece: Piece, number: int) -> Json:
        turn = self._turns[index]
        text, reasoning = turn.add(piece)
        fields = {"role": "" if number else "assistant", "content": text, "reasoning_content": reasoning}
        delta = {key: value for key, value in fields.items() if value}
        if piece.token is not None:
            return {
                "delta": delta,
                "logprobs": self._logprobs(index, turn.request.logprobs[number : number + 1]),
            }
        calls = [{"index": i, **call} for i, call in enumerate(self._calls(turn))]
        return {
            "delta": delta | ({"tool_calls": calls} if calls else {}),
            "finish_reason": turn.result().finish,
        }

    def _whole(self, index: int, steps: list[Json]) -> Json:
        result, calls = self._turns[index].result(), self._calls(self._turns[index])
        message: Json = {"role": "assistant", "content": result.text or (None if calls else "")}
        extras = {"tool_calls": calls, "reasoning_content": result.reasoning}
        message |= {key: value for key, value in extras.items() if value}
        return {"message": message, "logprobs": self._logprobs(index, result.logprobs)}

    def _calls(self, turn: Turn) -> list[Json]:
        return [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for id_, name, arguments in turn.result().tool_calls[: self._most_calls]
        ]

    def _logprobs(self, index: int, found: Sequence[Logprob]) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._text(token), "logprob": logprob, "bytes": list(self._spelled(token))}

        content = [
            entry(*own[:2]) | {"top_logprobs": list(itertools.starmap(entry, own.top.items()))}
            for own in found
        ]
        return None if self.requests[index].params.logprobs is None else {"content": content}


class TextAnswers(Answers):
    kinds = "text_completion", "text_completion"

    def _read(self, body: Body) -> None:
        engine, prompts = self._engine, body.one_or_more("prompt")
        settings = (
            {"max_new_tokens": _COMPLETION_TOKENS}
            | engine.sampling_defaults
            | body.settings("prompt", "echo", "logprobs")
        )
        settings["logprobs"], self._echoes = body.given.get("logprobs"), body.get("echo", bool, False)
        params = [
            SamplingParams.from_settings("the request", own) for own in body.samples(settings, len(prompts))
        ]
        scored_from = 1 if self._echoes and settings["logprobs"] is not None else None
        encoded = [own if isinstance(own, list) else engine.tokenizer.encode(own, False) for own in prompts]
        self.requests = [
            engine.request(ids, own, True, scored_from=scored_from) for ids in encoded for own in params
        ]
        self._offsets = [0] * len(self.requests)

    def _step(self, index: int, piece: Piece, number: int) -> Json:
        request, text = self.requests[index], piece.text
        found: list[Logprob | int] = [] if piece.token is None else [*request.logprobs[number : number + 1]]
        if self._echoes and not number:
            text = self._engine.tokenizer.decode(request.prompt) + text
            found = [request.prompt[0], *request.prompt_logprobs, *found]
        logprobs = None if request.params.logprobs is None else self._logprobs(index, found)
        return {
            "text": text,
            "logprobs": logprobs,
            "finish_reason": request.finish if piece.token is None else None,
        }

    def _whole(self, index: int, steps: list[Json]) -> Json:
        logprobs = steps[0]["logprobs"] and {
            key: [x for step in steps for x in step["logprobs"][key]] for key in steps[0]["logprobs"]
        }
        return {"text": "".join(step["text"] for step in steps), "logprobs": logprobs}

    def _logprobs(self, index: int, found: Sequence[Logprob | int]) -> Json:
        """A bare id is a prompt's first token, which nothing predicts."""
        tokens = [self._text(own if isinstance(own, int) else own.token) for own in found]
        *offsets, self._offsets[index] = itertools.accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "tokens": tokens,
            "text_offset": offsets,
            "token_logprobs": [None if isinstance(own, int) else own.logprob for own in found],
            "top_logprobs": [
                None if isinstance(own, int) else {self._text(id_): x for id_, x in reversed(own.top.items())}
                for own in found
            ],
        }
