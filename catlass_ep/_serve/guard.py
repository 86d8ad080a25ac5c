"""Middleware that checks each request's Host, Origin and API key."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from catlass_ep._serve.errors import Refusal

# Under this name, a request's ASGI scope holds the index of the API key that it was sent with.
KEY_INDEX = "catlass_ep.key_index"


def is_loopback(host: str) -> bool:
    return host == "localhost" or (_is_address(host) and ipaddress.ip_address(host).is_loopback)


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


class Guard:
    def __init__(
        self, app: ASGIApp, keys: Sequence[str], names: Collection[str], refuse: Callable[[Refusal], Response]
    ) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._names = {name.lower() for name in names}
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                self._refuse_web_pages(headers)
                if scope["path"] != "/health":
                    scope[KEY_INDEX] = self._key_index(headers)
            except Refusal as refusal:
                app = self._refuse(refusal)
        await app(scope, receive, send)

    def _refuse_web_pages(self, headers: Headers) -> None:
        """Keeps web pages out: checks Host against DNS rebinding, and Origin against cross-site requests."""
        host = headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host).strip("[]")
        if not (is_loopback(name) or name in self._names or (self._keys and _is_address(name))):
            message = "this Host is not served; --allow-host adds a name"
            raise Refusal(message, code="foreign_host", status=HTTPStatus.FORBIDDEN)
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            message = "requests from other sites' pages are refused"
            raise Refusal(message, code="foreign_origin", status=HTTPStatus.FORBIDDEN)

    def _key_index(self, headers: Headers) -> int:
        if not self._keys:
            return 0
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode("latin-1"), key) for key in self._keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = "the API key is missing or wrong"
            raise Refusal(message, code="invalid_api_key", status=HTTPStatus.UNAUTHORIZED)
        return matches.index(True)
