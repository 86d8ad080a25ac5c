"""What the transport needs of a request, whatever API it was written for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import NamedTuple

from starlette.responses import Response

from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json


class TokenCounts(NamedTuple):
    prompt: int
    cached: int = 0  # those of the prompt that were not computed again
    completion: int = 0


class Work(ABC):
    """Making one checks the whole request. Only ``cancel`` is called on the event loop."""

    streams = False

    @abstractmethod
    def reply(self) -> Generator[bytes, None, None]:
        """The parts of the reply's body: server-sent events if it streams, and otherwise JSON."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def token_counts(self) -> TokenCounts: ...


# Gets the body, and the index of the caller's API key.
StartWork = Callable[[Json, int], Work]


class ErrorForms(NamedTuple):
    """How one API tells of a refusal."""

    response: Callable[[Refusal], Response]
    end_of_stream: Callable[[Refusal], bytes]  # for a stream that has begun
