"""The interface between the transport and an API such as OpenAI's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from starlette.responses import Response

from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, encode
from catlass_ep._serve.models import Model


class TokenCounts(NamedTuple):
    prompt: int
    cached: int = 0  # prompt tokens that were reused from the KV cache
    completion: int = 0


class Work(ABC):
    """One request, checked by the constructor. All methods run on a worker thread, except ``cancel``."""

    streams = False
    # What a stream sends now and then while it has nothing else to send. A line with a colon is a comment.
    keep_alive = b": still working\n\n"

    @abstractmethod
    def reply(self) -> Generator[bytes, None, None]:
        """Yields the response's body in parts: server-sent events if ``streams``, and otherwise JSON."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def token_counts(self) -> TokenCounts: ...

    def error_event(self, refusal: Refusal) -> bytes:
        """The end of a stream that fails after it has begun. Only a Work that streams needs this."""
        raise NotImplementedError


class FinishedWork(Work):
    """For a path that runs no model, and has its whole reply once it has read the request."""

    def __init__(self, reply: Json) -> None:
        self._reply = reply

    def reply(self) -> Generator[bytes, None, None]:
        yield from encode(self._reply)

    def cancel(self) -> None:
        """There is nothing to stop."""

    def token_counts(self) -> TokenCounts:
        return TokenCounts(0)


M = TypeVar("M", bound=Model)
# Makes the Work for a request, from its model, its body and the id of its API key.
StartWork = Callable[[M, Json, str], Work]
# Formats a refusal in the way of one API.
ErrorResponse = Callable[[Refusal], Response]
