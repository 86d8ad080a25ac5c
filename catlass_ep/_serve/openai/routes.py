"""The paths of OpenAI's API."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from catlass_ep._serve.catalog import Catalog
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.loader import Offer
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.openai.chat import ChatCompletion
from catlass_ep._serve.openai.completions import Completion
from catlass_ep._serve.openai.errors import error_response
from catlass_ep._serve.openai.responses.reply import ResponseReply, count_input_tokens
from catlass_ep._serve.transport import Endpoint, Transport
from catlass_ep._serve.work import M, StartWork

_EPOCH = "1970-01-01T00:00:00Z"


def openai_routes(catalog: Catalog, transport: Transport) -> list[Route]:
    def post(path: str, kind: type[M], start: StartWork[M]) -> Route:
        return Route(path, Endpoint(transport, kind, start, error_response), methods=["POST"])

    def description(name: str, offer: Offer) -> Json:
        parent = None if name == offer.names[0] else offer.names[0]
        ours = {"kind": offer.kind.title, "loaded": catalog.loader.is_loaded(offer), "parent": parent}
        # Anthropic's API has the same paths for models, with these fields.
        anthropics = {"type": "model", "display_name": name, "created_at": _EPOCH, "lifecycle": "active"}
        return {"id": name, "object": "model", "created": 0, "owned_by": "catlass_ep"} | anthropics | ours

    async def all_models(_: Request) -> Response:
        data = [description(name, offer) for name, offer in catalog.offers.items()]
        return JSONResponse({"object": "list", "data": data, "has_more": False})

    async def one_model(request: Request) -> Response:
        if not (name := request.path_params["name"]):
            return await all_models(request)
        if name not in catalog.offers:
            raise catalog.unknown(name)
        return JSONResponse(description(name, catalog.offers[name]))

    return [
        post("/v1/chat/completions", LanguageModel, ChatCompletion),
        post("/v1/responses", LanguageModel, ResponseReply),
        post("/v1/responses/input_tokens", LanguageModel, count_input_tokens),
        post("/v1/completions", LanguageModel, Completion),
        Route("/v1/models", all_models),
        # ":path" lets the name contain a slash, as a hub id does.
        Route("/v1/models/{name:path}", one_model),
    ]
