"""Decides who may talk to the server."""

import hmac
import ipaddress
import re
from collections.abc import Collection
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from catlass_ep._serve.errors import Refusal


def is_loopback(host: str) -> bool:
    return host == "localhost" or (_is_address(host) and ipaddress.ip_address(host).is_loopback)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


class Guard:
    """A web page can reach a local server under its own name, or from its own origin. Both are refused."""

    def __init__(self, app: ASGIApp, key: str, names: Collection[str]) -> None:
        self._app, self._key, self._names = app, key, {name.lower() for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Refusal | None:
        host = headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host).strip("[]")
        if not (is_loopback(name) or name in self._names or (self._key and _is_address(name))):
            return Refusal(
                HTTPStatus.FORBIDDEN, "foreign_host", "this Host is not served; --allow-host adds a name"
            )
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            return Refusal(
                HTTPStatus.FORBIDDEN, "foreign_origin", "requests from other sites' pages are refused"
            )
        scheme, _, given = headers.get("authorization", "").partition(" ")
        has_key = scheme.lower() == "bearer" and hmac.compare_digest(
            given.encode("latin-1"), self._key.encode()
        )
        if self._key and not has_key and path != "/health":
            return Refusal(HTTPStatus.UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong")
        return None
