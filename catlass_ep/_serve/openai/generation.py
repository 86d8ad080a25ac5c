"""The code that chat completions and completions share: running their answers and sending them."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import cache, partial

from catlass_ep._engine.engine import Engine
from catlass_ep._engine.request import Piece, Request
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, encode, server_sent_event
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.openai.bodies import GenerationBody
from catlass_ep._serve.openai.errors import error_body
from catlass_ep._serve.work import TokenCounts, Work

# Both limits apply to the sum over a request's answers, since each answer keeps its own copy in memory.
MOST_PROMPT_TOKENS = 1 << 20
MOST_LOGPROBS = 2_000_000
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_END_OF_STREAM = b"data: [DONE]\n\n"


class Choice(ABC):
    """One of a request's answers, which OpenAI calls choices."""

    request: Request

    @abstractmethod
    def add(self, piece: Piece) -> None: ...

    @abstractmethod
    def chunk(self, is_last: bool) -> Json | None:
        """For a stream: what was added since the previous chunk, or None if there is nothing to send yet."""

    @abstractmethod
    def whole(self) -> Json: ...


class Generation(Work):
    """Runs a request's ``choices``: the ``n`` answers to its first prompt, then to its second, and so on."""

    id_prefix: str
    whole_kind: str  # the field "object" of a whole response
    chunk_kind: str  # the field "object" of a streamed chunk

    def __init__(self, model: LanguageModel, body: GenerationBody, choices: Sequence[Choice]) -> None:
        self.streams = body.stream
        self._engine = model.engine
        self._body = body
        self._choices = choices
        self._requests = [choice.request for choice in choices]
        self._common_fields = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": model.name,
        }
        _limit_logprobs(self._requests)

    def reply(self) -> Generator[bytes, None, None]:
        with closing(self._engine.follow(self._requests)) as pieces:
            yield from self._chunks(pieces) if self.streams else self._whole(pieces)

    def cancel(self) -> None:
        for request in self._requests:
            request.cancel()

    def error_event(self, refusal: Refusal) -> bytes:
        return server_sent_event(error_body(refusal)) + _END_OF_STREAM

    def token_counts(self) -> TokenCounts:
        """The request's usage. A prompt counts once, however many answers it has."""
        n = self._body.n
        groups = [self._requests[start : start + n] for start in range(0, len(self._requests), n)]
        return TokenCounts(
            prompt=sum(len(group[0].prompt) for group in groups),
            cached=sum(min(request.reused for request in group) for group in groups),
            completion=sum(len(request.tokens) for request in self._requests),
        )

    def _whole(self, pieces: Iterator[tuple[int, Piece]]) -> Iterator[bytes]:
        for index, piece in pieces:
            self._choices[index].add(piece)
        choices = [partial(self._whole_choice, index) for index in range(len(self._choices))]
        return encode(
            self._common_fields | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}
        )

    def _whole_choice(self, index: int) -> Json:
        return {"index": index} | self._choices[index].whole()

    def _chunks(self, pieces: Iterator[tuple[int, Piece]]) -> Iterator[bytes]:
        wants_usage = self._body.stream_options.include_usage
        common = self._common_fields | {"object": self.chunk_kind} | ({"usage": None} if wants_usage else {})
        for index, piece in pieces:
            self._choices[index].add(piece)
            if chunk := self._choices[index].chunk(is_last=piece.token is None):
                yield server_sent_event(common | {"choices": [{"index": index} | chunk]})
        if wants_usage:
            yield server_sent_event(common | {"choices": [], "usage": self._usage()})
        yield _END_OF_STREAM

    def _usage(self) -> Json:
        counts = self.token_counts()
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }


class TokenBytes:
    """Looks up each token's bytes, which responses list beside its log-probability."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        data = self._engine.token_bytes.decode_bytes([token])
        # llguidance marks a special token with a leading 0xFF, a byte that UTF-8 never uses.
        return data.removeprefix(b"\xff") or data


def finite_logprob(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def check_prompt_tokens(count: int, param: str) -> None:
    if count > MOST_PROMPT_TOKENS:
        raise Refusal(
            f"the request has at least {count:,} prompt tokens over all its answers, but the limit is "
            f"{MOST_PROMPT_TOKENS:,}; lower n, or send fewer prompts at once",
            param,
        )


def _limit_logprobs(requests: Sequence[Request]) -> None:
    """Enforces MOST_LOGPROBS: refuses if the prompts alone exceed it, and otherwise shortens the answers."""
    alternatives = requests[0].params.logprobs
    if alternatives is None:
        return
    scored = sum(len(request.prompt) for request in requests if request.scored_from is not None)
    spare_tokens = (MOST_LOGPROBS // (alternatives + 1) - scored) // len(requests)
    if spare_tokens < 1:
        count = (scored + len(requests)) * (alternatives + 1)
        raise Refusal(
            f"the request asks for {count:,} log-probabilities, but the limit is {MOST_LOGPROBS:,}; "
            "lower logprobs or n, or send fewer prompts at once",
            "logprobs",
        )
    for request in requests:
        request.limit = min(request.limit, spare_tokens)
