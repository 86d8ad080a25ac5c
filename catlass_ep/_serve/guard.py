"""Middleware that checks each request's Host, Origin and API key."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Callable, Collection, Sequence
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from catlass_ep._serve.errors import Refusal

# Under this name, a request's ASGI scope holds the id of the API key that it was sent with. The id is a hash,
# since saved prompts are filed under it. Without keys it is empty.
KEY_ID = "catlass_ep.key_id"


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
        self,
        app: ASGIApp,
        keys: Sequence[str],
        names: Collection[str],
        open_paths: Collection[str],
        refuse: Callable[[Scope, Refusal], Response],
    ) -> None:
        """``names`` are further values for Host, and ``open_paths`` need no key."""
        self._app = app
        self._keys = [key.encode() for key in keys]
        self._names = {name.lower() for name in names}
        self._open_paths = open_paths
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            try:
                self._refuse_web_pages(headers)
                if scope["path"] not in self._open_paths:
                    scope[KEY_ID] = self._key_id(headers)
            except Refusal as refusal:
                app = self._refuse(scope, refusal)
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

    def _key_id(self, headers: Headers) -> str:
        if not self._keys:
            return ""
        for given in _given_keys(headers):
            if any(hmac.compare_digest(given, key) for key in self._keys):
                return hashlib.sha256(given).hexdigest()
        message = "the API key is missing or wrong"
        raise Refusal(message, code="invalid_api_key", status=HTTPStatus.UNAUTHORIZED)


def _given_keys(headers: Headers) -> list[bytes]:
    """OpenAI's clients send a bearer token, and Anthropic's the header x-api-key, or both."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    return [key.encode("latin-1") for key in (bearer, headers.get("x-api-key", ""))]
