"""The paths of OpenAI's API."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from catlass_ep._serve.json_text import Json
from catlass_ep._serve.models import Models, model_not_found
from catlass_ep._serve.openai.chat import ChatCompletion
from catlass_ep._serve.openai.completions import Completion
from catlass_ep._serve.openai.embeddings import Embeddings
from catlass_ep._serve.openai.errors import ERRORS, error_response
from catlass_ep._serve.transport import Endpoint, Transport
from catlass_ep._serve.work import StartWork


def openai_routes(models: Models, transport: Transport) -> list[Route]:
    def post(path: str, start: StartWork) -> Route:
        return Route(path, Endpoint(transport, start, ERRORS), methods=["POST"])

    async def all_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(_description, models.names))})

    async def one_model(request: Request) -> Response:
        if not (name := request.path_params["name"]):
            return await all_models(request)
        if name not in models.names:
            return error_response(model_not_found(f"there is no model {name!r}, only {models.names}"))
        return JSONResponse(_description(name))

    return [
        post("/v1/chat/completions", lambda body, key: ChatCompletion(models.need_language(), body, key)),
        post("/v1/completions", lambda body, key: Completion(models.need_language(), body, key)),
        post("/v1/embeddings", lambda body, _: Embeddings(models.need_embedding(), body)),
        Route("/v1/models", all_models),
        # ":path" lets the name contain a slash, as a hub id does.
        Route("/v1/models/{name:path}", one_model),
    ]


def _description(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "catlass_ep"}
