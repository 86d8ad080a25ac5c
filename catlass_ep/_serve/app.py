"""The routes, and the way of a request from the event loop to a thread that runs the model and back."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

import prometheus_client as prometheus
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._encoder import Encoder
from catlass_ep._engine.engine import Engine
from catlass_ep._serve.answers import Answers, ChatAnswers, Json, TextAnswers
from catlass_ep._serve.bodies import Body
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.guard import Guard

MOST_BODY_BYTES, BODY_SECONDS, MOST_INPUTS = 8 << 20, 30, 2048
# Each write wakes the event loop and the client, which take a core from the kernels.
_SECONDS_BETWEEN_WRITES = 0.05


@dataclass(frozen=True)
class Models:
    engine: Engine | None = None
    engine_name: str = ""
    encoder: Encoder | None = None
    encoder_name: str = ""


class _Job:
    """What the event loop and a worker thread share of one request."""

    def __init__(self, body: Body) -> None:
        self.body, self.answers, self.is_abandoned = body, list[Answers](), False
        self.replies: asyncio.Queue[Json | Refusal | None] = asyncio.Queue()

    def receive(self, replies: list[Json | Refusal | None]) -> None:
        for reply in replies:
            self.replies.put_nowait(reply)

    def abandon(self) -> None:
        self.is_abandoned = True
        for request in (request for own in self.answers for request in own.requests):
            request.cancelled = True


class _Server:
    def __init__(self, models: Models, capacity: int) -> None:
        self._models, self._capacity, self._busy = models, capacity, 0
        self._workers, self._registry = ThreadPoolExecutor(capacity), prometheus.CollectorRegistry()
        named: dict[str, Any] = {"namespace": "catlass_ep", "registry": self._registry}
        self._outcomes = prometheus.Counter(
            "requests", "Requests to a model, by outcome", ["outcome"], **named
        )
        self._tokens = prometheus.Counter(
            "tokens", "Tokens of prompts, cached ones, and of answers", ["kind"], **named
        )
        self._seconds = prometheus.Histogram("request_seconds", "The time in a worker", **named)
        prometheus.Gauge("requests_in_flight", "Running or waiting", **named).set_function(lambda: self._busy)

    async def models(self, _: Request) -> Response:
        names = filter(None, (self._models.engine_name, self._models.encoder_name))
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "catlass_ep"} for name in names]
        return JSONResponse({"object": "list", "data": data})

    async def metrics(self, _: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def generate(self, kind: type[Answers], job: _Job) -> Iterator[Json]:
        if (engine := self._models.engine) is None:
            raise Refusal(HTTPStatus.NOT_FOUND, "model_not_found", "the server has no language model")
        job.answers.append(answers := kind(engine, self._models.engine_name, job.body))
        try:
            yield from () if job.is_abandoned else answers.replies()
        finally:
            usage = answers.usage()
            for name, count in (usage | usage["prompt_tokens_details"]).items():
                if name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                    self._tokens.labels(name.removesuffix("_tokens")).inc(count)

    def embed(self, job: _Job) -> Iterator[Json]:
        if (encoder := self._models.encoder) is None:
            raise Refusal(HTTPStatus.NOT_FOUND, "model_not_found", "the server was started without --encoder")
        job.body.allow("input", "encoding_format")
        form = check_choice(
            "encoding_format", job.body.get("encoding_format", str, "float"), ("float", "base64")
        )
        if len(texts := job.body.one_or_more("input")) > MOST_INPUTS:
            raise InputError(f"input has {len(texts)} texts, but the limit is {MOST_INPUTS}")
        vectors = (
            own.tolist() if form == "float" else base64.b64encode(own.tobytes()).decode()
            for own in encoder.embed(texts)
        )
        data = [
            {"object": "embedding", "index": index, "embedding": own} for index, own in enumerate(vectors)
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(encoder.count_tokens, texts)))
        yield {"object": "list", "data": data, "model": self._models.encoder_name, "usage": usage}

    async def serve(
        self, work: Callable[[_Job], Iterator[Json]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            if self._busy >= self._capacity:
                message = f"the server has its {self._capacity} requests already; try again soon"
                raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, "queue_full", message)
            self._busy += 1
            try:
                outcome = await self._answer(
                    work, _Job(await _read_body(Request(scope, receive))), scope, receive, send
                )
            finally:
                self._busy -= 1
        except Refusal as refusal:
            outcome = refusal.code
            await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            outcome = "abandoned"
        self._outcomes.labels(outcome).inc()

    async def _answer(
        self, work: Callable[[_Job], Iterator[Json]], job: _Job, scope: Scope, receive: Receive, send: Send
    ) -> str:
        """Returns the outcome, once the worker is free again."""
        loop = asyncio.get_running_loop()
        worker = loop.run_in_executor(
            self._workers,
            self._work,
            work,
            job,
            lambda replies: loop.call_soon_threadsafe(job.receive, replies),
        )
        # With the body read, the only message left to come says that the client has gone.
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: job.abandon())
        try:
            first = await job.replies.get()
            if isinstance(first, Refusal):
                raise first
            if job.is_abandoned:
                return "abandoned"
            if not (job.answers and job.answers[0].streams):
                await JSONResponse(first)(scope, receive, send)
                return "answered"
            await StreamingResponse(_events(first, job), media_type="text/event-stream").stream_response(send)
            return (
                "abandoned"
                if any(own.finish == "cancelled" for own in job.answers[0].requests)
                else "answered"
            )
        finally:
            leaving.cancel()
            job.abandon()
            await worker

    def _work(self, work: Callable[[_Job], Iterator[Json]], job: _Job, post: Callable[[Any], object]) -> None:
        start, due = time.perf_counter(), 0.0
        held: list[Json | Refusal] = []
        try:
            for reply in work(job):
                held.append(reply)
                if (now := time.perf_counter()) >= due:
                    post(held)
                    held, due = [], now + _SECONDS_BETWEEN_WRITES
        except Exception as error:  # the client must hear of any, and the log of none that quotes it
            held.append(Refusal.of(error))
        finally:
            self._seconds.observe(time.perf_counter() - start)
            post([*held, None])


async def _events(reply: Json | Refusal | None, job: _Job) -> AsyncIterator[str]:
    text = ""
    while reply is not None:
        text += f"data: {json.dumps(reply.body() if isinstance(reply, Refusal) else reply)}\n\n"
        if job.replies.empty():
            yield text
            text = ""
        reply = await job.replies.get()
    yield f"{text}data: [DONE]\n\n"


async def _read_body(request: Request) -> Body:
    data, claimed = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if max(claimed, len(data)) > MOST_BODY_BYTES:
                    message = f"the body is longer than {MOST_BODY_BYTES >> 20} MiB"
                    raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "body_too_large", message)
        content = json.loads(data)
    except TimeoutError:
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "timeout", f"the body took over {BODY_SECONDS} s") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise Refusal(HTTPStatus.BAD_REQUEST, "invalid_json", "the body must be a JSON object")
    return Body(content)


@dataclass(frozen=True)
class _Endpoint:
    """Starlette gives an object, unlike a function, the raw connection."""

    server: _Server
    work: Callable[[_Job], Iterator[Json]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.server.serve(self.work, scope, receive, send)


def make_app(models: Models, capacity: int, key: str = "", host_names: Collection[str] = ()) -> ASGIApp:
    """``capacity`` is the most requests that may run or wait."""

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def no_route(_: Request, error: Any) -> Response:
        return Refusal(HTTPStatus(error.status_code), "unknown_url", error.detail).response()

    server = _Server(models, capacity)
    works: dict[str, Callable[[_Job], Iterator[Json]]] = {
        "chat/completions": partial(server.generate, ChatAnswers),
        "completions": partial(server.generate, TextAnswers),
        "embeddings": server.embed,
    }
    routes = [Route(f"/v1/{path}", _Endpoint(server, work), methods=["POST"]) for path, work in works.items()]
    routes += [
        Route("/v1/models", server.models),
        Route("/health", health),
        Route("/metrics", server.metrics),
    ]
    return Guard(Starlette(routes=routes, exception_handlers={HTTPException: no_route}), key, host_names)
