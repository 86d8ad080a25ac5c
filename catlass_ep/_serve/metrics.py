"""The Prometheus metrics that /metrics shows."""

from typing import Any

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import Response

from catlass_ep._serve.loader import Loader


class Metrics:
    def __init__(self, loader: Loader) -> None:
        self._registry = prometheus.CollectorRegistry()
        common: dict[str, Any] = {"namespace": "catlass_ep", "registry": self._registry}
        self.outcomes = prometheus.Counter(
            "requests", "Requests to a model, by outcome", ["outcome"], **common
        )
        self.tokens = prometheus.Counter(
            "tokens", "Tokens of prompts, cached ones, and of answers", ["kind"], **common
        )
        self.seconds = prometheus.Histogram("request_seconds", "The time in a worker", **common)
        self.in_flight = prometheus.Gauge("requests_in_flight", "Running or waiting", **common)
        held = prometheus.Gauge("model_bytes", "The weights and caches of the loaded models", **common)
        held.set_function(loader.held_bytes)
        loads = prometheus.Gauge("model_loads", "How often a model has been loaded", **common)
        loads.set_function(lambda: loader.loads)

    async def page(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
