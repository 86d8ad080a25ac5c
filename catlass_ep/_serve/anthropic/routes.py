"""The paths of Anthropic's API."""

from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import Scope

from catlass_ep._serve.anthropic.errors import error_response
from catlass_ep._serve.anthropic.messages import MessageReply, count_tokens
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.transport import Endpoint, Transport
from catlass_ep._serve.work import StartWork

_MESSAGES = "/v1/messages"


def anthropic_routes(transport: Transport) -> list[Route]:
    def post(path: str, start: StartWork[LanguageModel]) -> Route:
        return Route(path, Endpoint(transport, LanguageModel, start, error_response), methods=["POST"])

    return [post(_MESSAGES, MessageReply), post(f"{_MESSAGES}/count_tokens", count_tokens)]


def is_for_anthropic(scope: Scope) -> bool:
    """Whether a request, perhaps to a path that we lack, expects an error in Anthropic's form."""
    return scope["path"].startswith(_MESSAGES) or "anthropic-version" in Headers(scope=scope)
