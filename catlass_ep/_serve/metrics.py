"""The Prometheus metrics that /metrics shows."""

from typing import Any

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import Response


class Metrics:
    def __init__(self) -> None:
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

    async def page(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
