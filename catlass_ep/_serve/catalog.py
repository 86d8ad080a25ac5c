"""Chooses a request's model by its name, among those that the server was started with."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from typing import cast

from catlass_ep._base.validation import LONGEST_NAME
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.loader import Loader, Offer
from catlass_ep._serve.models import Model
from catlass_ep._serve.work import M


class Catalog:
    """A request's ``model`` is only ever looked up here. It is never taken for a path or a hub id."""

    def __init__(
        self, offers: Sequence[Offer], budget_bytes: float = math.inf, checks_names: bool = True
    ) -> None:
        """Without ``checks_names``, an unknown name gets the first model that can serve the path."""
        self.offers = {name: offer for offer in offers for name in offer.names}
        self.loader = Loader(offers, budget_bytes)
        self._checks_names = checks_names

    @contextlib.contextmanager
    def using(self, kind: type[M], body: Json, is_abandoned: Callable[[], bool]) -> Iterator[M]:
        name = self._choose(kind, body.get("model"))
        with self.loader.using(self.offers[name], is_abandoned) as models:
            yield cast(M, models[name])

    def unknown(self, name: str, kind: type[Model] = Model) -> Refusal:
        names = ", ".join(map(repr, self._names_of(kind)))
        message = f"the server has no {kind.title}"
        if names:
            message += f" {name[:LONGEST_NAME]!r}, only {names}"
        return Refusal(message, "model", "model_not_found", HTTPStatus.NOT_FOUND)

    def _choose(self, kind: type[Model], name: object) -> str:
        if not isinstance(name, str | None):
            raise Refusal(f"model is a {type(name).__name__}, but must be a text", "model")
        names = self._names_of(kind)
        if name in names:
            return name
        if not names or (name and self._checks_names):
            raise self.unknown(name or "", kind)
        if len(names) > 1 and self._checks_names:
            raise Refusal(
                f"the request has no model; it must be one of {', '.join(map(repr, names))}", "model"
            )
        return names[0]

    def _names_of(self, kind: type[Model]) -> list[str]:
        return [name for name, offer in self.offers.items() if issubclass(offer.kind, kind)]
