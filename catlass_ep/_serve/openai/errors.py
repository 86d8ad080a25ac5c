"""Formats errors as OpenAI's clients expect them."""

from http import HTTPStatus

from starlette.responses import Response

from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, encode, server_sent_event
from catlass_ep._serve.work import ErrorForms

END_OF_STREAM = b"data: [DONE]\n\n"


def context_length_exceeded(limit: int, problem: str, param: str) -> Refusal:
    """Clients recognize this error by its code or by the first words of its message, so both are OpenAI's."""
    message = f"This model's maximum context length is {limit} tokens; {problem}"
    return Refusal(message, param, "context_length_exceeded")


def error_response(refusal: Refusal) -> Response:
    headers = {"Retry-After": "1"} if refusal.status == HTTPStatus.TOO_MANY_REQUESTS else None
    return Response(b"".join(encode(_body(refusal))), refusal.status, headers, "application/json")


def _body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    message = str(refusal).encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}


ERRORS = ErrorForms(error_response, lambda refusal: server_sent_event(_body(refusal)) + END_OF_STREAM)
