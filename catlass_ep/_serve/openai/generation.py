"""What the replies of chat completions and of completions share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache, partial

from catlass_ep._base.errors import ContextLengthError
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.request import Piece, Request
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, encode, server_sent_event
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.openai.bodies import GenerationBody
from catlass_ep._serve.openai.errors import END_OF_STREAM, context_length_exceeded
from catlass_ep._serve.work import TokenCounts, Work

# Both count over all answers of a request, since each answer holds its own copy in memory.
MOST_PROMPT_TOKENS = 1 << 20
MOST_LOGPROBS = 2_000_000
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(ABC):
    """One of a request's answers."""

    request: Request

    @abstractmethod
    def add(self, piece: Piece) -> None: ...

    @abstractmethod
    def chunk(self, is_last: bool) -> Json | None:
        """What has been added since the chunk before, or None if there is nothing to show yet."""

    @abstractmethod
    def whole(self) -> Json: ...


class Generation(Work):
    """``choices`` has the ``n`` answers of the first prompt, then those of the second, and so on."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: LanguageModel, body: GenerationBody, choices: Sequence[Choice]) -> None:
        self.streams = body.stream
        self._engine = model.engine
        self._body = body
        self._choices = choices
        self._requests = [choice.request for choice in choices]
        self._head = {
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

    def token_counts(self) -> TokenCounts:
        """A prompt counts once, however many answers it has."""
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
        return encode(self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()})

    def _whole_choice(self, index: int) -> Json:
        return {"index": index} | self._choices[index].whole()

    def _chunks(self, pieces: Iterator[tuple[int, Piece]]) -> Iterator[bytes]:
        wants_usage = self._body.stream_options.include_usage
        head = self._head | {"object": self.chunk_kind} | ({"usage": None} if wants_usage else {})
        for index, piece in pieces:
            self._choices[index].add(piece)
            if chunk := self._choices[index].chunk(is_last=piece.token is None):
                yield server_sent_event(head | {"choices": [{"index": index} | chunk]})
        if wants_usage:
            yield server_sent_event(head | {"choices": [], "usage": self._usage()})
        yield END_OF_STREAM

    def _usage(self) -> Json:
        counts = self.token_counts()
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.completion,
            "total_tokens": counts.prompt + counts.completion,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }


class Spelling:
    """The bytes of tokens, for log-probabilities."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.bytes_of = cache(self._bytes_of)

    def _bytes_of(self, token: int) -> bytes:
        spelled = self._engine.token_bytes.decode_bytes([token])
        # llguidance puts a byte that UTF-8 never has in front of a special token.
        return spelled.removeprefix(b"\xff") or spelled


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


@contextmanager
def prompt_field(engine: Engine, param: str) -> Iterator[None]:
    """Blames this field for a prompt that is too long."""
    try:
        yield
    except ContextLengthError as error:
        raise context_length_exceeded(engine.longest, str(error), param) from None


def check_prompt_tokens(count: int, param: str) -> None:
    if count > MOST_PROMPT_TOKENS:
        raise Refusal(
            f"the request has at least {count:,} prompt tokens over all its answers, but the limit is "
            f"{MOST_PROMPT_TOKENS:,}; lower n, or send fewer prompts at once",
            param,
        )


def _limit_logprobs(requests: Sequence[Request]) -> None:
    """Refuses too many for the prompts, and ends the answers where theirs would pass the limit."""
    if (alternatives := requests[0].params.logprobs) is None:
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
