"""Formats errors as Anthropic's clients expect them."""

from http import HTTPStatus

from starlette.responses import Response

from catlass_ep._serve.errors import CONTEXT_LENGTH_EXCEEDED, Refusal
from catlass_ep._serve.json_text import Json, encode

_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "api_error",
}


def error_response(refusal: Refusal) -> Response:
    content = b"".join(encode({"type": "error", "error": error_object(refusal)}))
    return Response(content, refusal.status, refusal.headers, "application/json")


def error_object(refusal: Refusal) -> Json:
    # Clients recognize a long prompt by these words, and then shorten the conversation.
    opening = "prompt is too long: " if refusal.code == CONTEXT_LENGTH_EXCEEDED else ""
    error: Json = {
        "type": _TYPES.get(refusal.status, "invalid_request_error"),
        "message": opening + refusal.message,
    }
    if refusal.param == "thread":
        # The anthropic package's tool runner asks for a thread, and goes on without one after this code.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return error
