"""The error that the server answers a request with. Each API formats it in its own way."""

from http import HTTPStatus

from catlass_ep._base.errors import InputError

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class Refusal(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str = "invalid_request",
        status: HTTPStatus = HTTPStatus.BAD_REQUEST,
    ) -> None:
        """``param`` names the wrong field of the request's body."""
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    @property
    def message(self) -> str:
        """The message as valid Unicode, although it may quote text from the request that is not."""
        return str(self).encode(errors="backslashreplace").decode()

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": "1"} if self.status == HTTPStatus.TOO_MANY_REQUESTS else {}

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            # A copy has no traceback, whose frames would keep a model in memory.
            return cls(str(error), error.param, error.code, error.status)
        if isinstance(error, InputError):
            return cls(str(error))
        # Report only the type of an unexpected error, because its message might quote a prompt.
        message = f"the server met a {type(error).__name__}"
        return cls(message, code="internal_error", status=HTTPStatus.INTERNAL_SERVER_ERROR)


def context_length_exceeded(limit: int, problem: str, param: str) -> Refusal:
    """Clients recognize this error by its code or by the first words of its message, so both are OpenAI's."""
    message = f"This model's maximum context length is {limit} tokens; {problem}"
    return Refusal(message, param, CONTEXT_LENGTH_EXCEEDED)
