"""Formats errors as OpenAI's clients expect them."""

from http import HTTPStatus

from starlette.responses import Response

from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, encode


def error_response(refusal: Refusal) -> Response:
    content = b"".join(encode(error_body(refusal)))
    return Response(content, refusal.status, refusal.headers, "application/json")


def error_body(refusal: Refusal) -> Json:
    kind = "server_error" if refusal.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.code}}
