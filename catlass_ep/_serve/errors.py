"""Why a request gets no answer. Each API gives a refusal its own form."""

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
        """``param`` is the field of the body that is at fault."""
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            return cls(str(error))
        # Its text might quote the prompt.
        message = f"the server met a {type(error).__name__}"
        return cls(message, code="internal_error", status=HTTPStatus.INTERNAL_SERVER_ERROR)
