"""Puts the server together from its routes."""

from collections.abc import Collection, Sequence
from http import HTTPStatus
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope

from catlass_ep._serve.anthropic import errors as anthropic_errors
from catlass_ep._serve.anthropic.routes import anthropic_routes, is_for_anthropic
from catlass_ep._serve.catalog import Catalog
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.guard import Guard
from catlass_ep._serve.metrics import Metrics
from catlass_ep._serve.openai import errors as openai_errors
from catlass_ep._serve.openai.routes import openai_routes
from catlass_ep._serve.page.routes import file_routes, kernels_route
from catlass_ep._serve.retrieval.routes import retrieval_routes
from catlass_ep._serve.transport import Transport


def make_app(
    catalog: Catalog, capacity: int, keys: Sequence[str] = (), host_names: Collection[str] = ()
) -> ASGIApp:
    """Builds the ASGI app. At most ``capacity`` requests may run or wait at a time."""
    metrics = Metrics(catalog.loader)
    transport = Transport(catalog, capacity, len(keys), metrics)
    open_routes = [Route("/health", _health), *file_routes()]
    routes = [
        *openai_routes(catalog, transport),
        kernels_route(transport),
        *anthropic_routes(transport),
        *retrieval_routes(transport),
        *open_routes,
        Route("/metrics", metrics.page),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, Refusal: _refused})
    return Guard(app, keys, host_names, [route.path for route in open_routes], _error_response)


async def _health(_: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def _no_route(request: Request, error: Any) -> Response:
    refusal = Refusal(error.detail, code="unknown_url", status=HTTPStatus(error.status_code))
    return _error_response(request.scope, refusal)


async def _refused(request: Request, refusal: Any) -> Response:
    return _error_response(request.scope, refusal)


def _error_response(scope: Scope, refusal: Refusal) -> Response:
    """For a request that has reached no single API's path."""
    if is_for_anthropic(scope):
        return anthropic_errors.error_response(refusal)
    return openai_errors.error_response(refusal)
