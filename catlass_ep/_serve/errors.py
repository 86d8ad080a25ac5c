"""Refusals, in the form that OpenAI's clients read."""

from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

from catlass_ep._base.errors import InputError


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InputError):
            code = (
                "context_length_exceeded" if "the model's context holds" in str(error) else "invalid_request"
            )
            return cls(HTTPStatus.BAD_REQUEST, code, str(error))
        # Its text might quote the prompt.
        return cls(
            HTTPStatus.INTERNAL_SERVER_ERROR, "internal_error", f"the server met a {type(error).__name__}"
        )

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
        message = str(self).encode(errors="backslashreplace").decode()
        return {"error": {"message": message, "type": kind, "param": None, "code": self.code}}

    def response(self) -> JSONResponse:
        is_busy = self.status == HTTPStatus.TOO_MANY_REQUESTS
        return JSONResponse(self.body(), self.status, {"Retry-After": "1"} if is_busy else None)
