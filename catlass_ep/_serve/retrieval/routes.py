"""The paths for search, under each name that clients use."""

from starlette.routing import Route

from catlass_ep._serve.models import EncoderModel, Model
from catlass_ep._serve.openai.errors import error_response
from catlass_ep._serve.retrieval.embeddings import Embeddings
from catlass_ep._serve.retrieval.rerank import Reranking
from catlass_ep._serve.retrieval.tokens import detokenize, tokenize
from catlass_ep._serve.transport import Endpoint, Transport
from catlass_ep._serve.work import M, StartWork

_RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking")


def retrieval_routes(transport: Transport) -> list[Route]:
    def post(paths: tuple[str, ...], kind: type[M], start: StartWork[M]) -> list[Route]:
        endpoint = Endpoint(transport, kind, start, error_response)
        return [Route(path, endpoint, methods=["POST"]) for path in paths]

    return [
        *post(("/v1/embeddings",), EncoderModel, lambda model, body, _: Embeddings(model, body)),
        *post(_RERANK_PATHS, EncoderModel, lambda model, body, _: Reranking(model, body)),
        *post(("/tokenize", "/v1/tokenize"), Model, tokenize),  # type: ignore[type-abstract]
        *post(("/detokenize", "/v1/detokenize"), Model, detokenize),  # type: ignore[type-abstract]
    ]
