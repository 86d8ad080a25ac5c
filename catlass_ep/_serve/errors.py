"""The error that the server answers a request with. Each API formats it in its own way."""

from http import HTTPStatus

from catlass_ep._base.errors import InputError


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
