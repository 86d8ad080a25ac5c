"""The page's files, and the one path that only the page needs."""

from collections import Counter
from importlib.resources import files

from starlette.responses import Response
from starlette.routing import Route

from catlass_ep._serve.json_text import Json
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.openai.errors import error_response
from catlass_ep._serve.transport import Endpoint, Transport
from catlass_ep._serve.work import FinishedWork, Work
from catlass_ep._tools.explain import Explanation

_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/api.js": ("api.js", "text/javascript"),
    "/pictures.js": ("pictures.js", "text/javascript"),
    "/turns.js": ("turns.js", "text/javascript"),
}
_HEADERS = {
    # The browser itself refuses to load from elsewhere, to frame the page, or to read a string as HTML.
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def file_routes() -> list[Route]:
    """These hold nothing private and need no key, since a browser could not send one for them."""
    folder = files(__package__) / "static"
    return [
        Route(
            path, Response((folder / name).read_bytes(), headers=_HEADERS, media_type=kind), methods=["GET"]
        )
        for path, (name, kind) in _FILES.items()
    ]


def kernels_route(transport: Transport) -> Route:
    return Route(
        "/kernels", Endpoint(transport, LanguageModel, _count_kernels, error_response), methods=["POST"]
    )


def _count_kernels(model: LanguageModel, _content: Json, _key_id: str) -> Work:
    """Counts a model's nodes by what runs them."""
    nodes = [node for node in Explanation(model.engine.session) if not node.fused_into]
    counts = Counter((node.op_type, node.kernel or node.provider, node.isa, node.compute) for node in nodes)
    fields = ("op", "kernel", "isa", "compute")
    rows = [dict(zip(fields, key, strict=True), nodes=count) for key, count in counts.most_common()]
    return FinishedWork({"kernels": rows})
