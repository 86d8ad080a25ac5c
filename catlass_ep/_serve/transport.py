"""Passes each request to a worker thread, and its response back. The event loop itself only does I/O."""

import asyncio
import contextlib
import threading
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from typing import Generic

from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from catlass_ep._serve.catalog import Catalog
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.guard import KEY_ID
from catlass_ep._serve.json_text import parse
from catlass_ep._serve.metrics import Metrics
from catlass_ep._serve.work import ErrorResponse, M, StartWork, Work

MOST_BODY_BYTES = 32 << 20
BODY_SECONDS = 30
# Clients give up on a silent stream, and a long prompt can take minutes on a CPU.
KEEP_ALIVE_SECONDS = 10
# Bodies above this size are parsed one at a time, or they would starve the other threads of the GIL.
_LARGE_BODY_BYTES = 256 << 10
# Wait this long to send a burst of tokens in one write. Each write wakes a local client, which costs a core.
_GATHERING_SECONDS = 0.005


class _Job:
    """The state of one request that the event loop and its worker thread share."""

    def __init__(self) -> None:
        self.work: Work | None = None
        self.streams = False
        self.keep_alive = b""
        self.refusal: Refusal | None = None
        self.error_event = b""  # the refusal, for a stream that has begun
        self.is_abandoned = False  # nobody waits for the response any more
        self.is_done = False
        self.parts: deque[bytes] = deque()
        self._loop = asyncio.get_running_loop()
        self._has_update = asyncio.Event()
        self._is_announced = False
        self._delay = 0.0  # a stream's first part is sent at once

    def announce_parts(self) -> None:
        """Wakes the event loop to send the new parts, unless a wake-up is already pending."""
        if not self._is_announced:
            self._is_announced = True
            self._loop.call_soon_threadsafe(self._loop.call_later, self._delay, self._has_update.set)
            self._delay = _GATHERING_SECONDS

    def announce_end(self) -> None:
        self.is_done = True
        self._loop.call_soon_threadsafe(self._has_update.set)

    async def wait_for_update(self) -> None:
        await self._has_update.wait()
        self._has_update.clear()
        self._is_announced = False

    async def has_update_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await self.wait_for_update()
        except TimeoutError:
            return False
        return True

    async def wait_for_beginning(self) -> None:
        """Waits for the first part or the end. A stream that is slow to start begins without either."""
        while not await self.has_update_within(KEEP_ALIVE_SECONDS):
            if self.streams:
                return

    def abandon(self) -> None:
        self.is_abandoned = True
        if work := self.work:
            work.cancel()


class Transport:
    def __init__(self, catalog: Catalog, capacity: int, key_count: int, metrics: Metrics) -> None:
        """At most ``capacity`` requests may run or wait at a time."""
        self._catalog = catalog
        self._capacity = capacity
        self._metrics = metrics
        self._in_flight: Counter[str] = Counter()  # the number of requests for each API key
        self._workers = ThreadPoolExecutor(capacity + key_count)
        self._large_body_lock = threading.Lock()
        metrics.in_flight.set_function(self._in_flight.total)

    async def serve(self, endpoint: "Endpoint[M]", request: Request, send: Send) -> None:
        try:
            with self._admitted(request.scope[KEY_ID]):
                outcome = await self._answer(endpoint, request, send)
        except Refusal as refusal:
            outcome = refusal.code
            await endpoint.refuse(refusal)(request.scope, request.receive, send)
        except ClientDisconnect:
            outcome = "abandoned"
        self._metrics.outcomes.labels(outcome).inc()

    @contextlib.contextmanager
    def _admitted(self, key: str) -> Iterator[None]:
        """Refuses a request if the server is full, unless its API key has no other request in flight."""
        if self._in_flight[key] and self._in_flight.total() >= self._capacity:
            message = f"the server has its {self._capacity} requests already; try again soon"
            raise Refusal(message, code="queue_full", status=HTTPStatus.TOO_MANY_REQUESTS)
        self._in_flight[key] += 1
        try:
            yield
        finally:
            self._in_flight[key] -= 1

    async def _answer(self, endpoint: "Endpoint[M]", request: Request, send: Send) -> str:
        """Runs a request, sends its response and waits for the worker. Returns the outcome for /metrics."""
        body = await _read_body(request)
        job = _Job()
        key = request.scope[KEY_ID]
        worker = asyncio.wrap_future(self._workers.submit(self._run, job, endpoint, body, key))
        # The body has been read, so the only ASGI message that can still arrive is the client's disconnect.
        disconnect = asyncio.ensure_future(request.receive())
        disconnect.add_done_callback(lambda _: job.abandon())
        try:
            await job.wait_for_beginning()
            if job.streams and (job.parts or not job.is_done):
                response = StreamingResponse(_event_parts(job), media_type="text/event-stream")
            elif job.refusal:
                raise job.refusal
            else:
                length = {"Content-Length": str(sum(map(len, job.parts)))}
                response = StreamingResponse(_json_parts(job), headers=length, media_type="application/json")
            await response.stream_response(send)
            if job.is_abandoned:
                return "abandoned"
            return job.refusal.code if job.refusal else "answered"
        finally:
            disconnect.cancel()
            job.abandon()
            await worker

    def _run(self, job: _Job, endpoint: "Endpoint[M]", body: bytes, key: str) -> None:
        """Parses, checks and answers a request. This runs on a worker thread."""
        turn = self._large_body_lock if len(body) > _LARGE_BODY_BYTES else contextlib.nullcontext()
        try:
            with self._metrics.seconds.time():
                with turn:
                    if job.is_abandoned:
                        return
                    content = parse(body)
                with self._catalog.using(endpoint.kind, content, lambda: job.is_abandoned) as model:
                    with turn:
                        job.work = endpoint.start(model, content, key)
                    self._collect(job)
        except Exception as error:
            # Every error goes to the client and not to the log, as it may quote a prompt.
            job.refusal = Refusal.of(error)
        finally:
            job.announce_end()

    def _collect(self, job: _Job) -> None:
        work = job.work
        assert work
        job.streams = work.streams
        job.keep_alive = work.keep_alive
        try:
            if job.is_abandoned:
                return
            with contextlib.closing(work.reply()) as parts:
                for part in parts:
                    if job.is_abandoned:
                        return
                    job.parts.append(part)
                    if work.streams:
                        job.announce_parts()
        except Exception as error:
            if work.streams:
                job.error_event = work.error_event(Refusal.of(error))
            raise
        finally:
            # A client that reads slowly must not keep the model in memory.
            job.work = None
            for kind, count in work.token_counts()._asdict().items():
                self._metrics.tokens.labels(kind).inc(count)


@dataclass(frozen=True)
class Endpoint(Generic[M]):
    """One path's handler. Starlette gives the raw ASGI connection to an object, but not to a function."""

    transport: Transport
    kind: type[M]  # of the models that serve this path
    start: StartWork[M]
    refuse: ErrorResponse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.transport.serve(self, Request(scope, receive), send)


async def _json_parts(job: _Job) -> AsyncIterator[bytes]:
    while job.parts:
        yield job.parts.popleft()
        # Give other connections a turn, since sending to a fast client never yields to the event loop.
        await asyncio.sleep(0)


async def _event_parts(job: _Job) -> AsyncIterator[bytes]:
    while True:
        is_last = job.is_done
        yield b"".join([job.parts.popleft() for _ in range(len(job.parts))])
        if is_last:
            break
        while not await job.has_update_within(KEEP_ALIVE_SECONDS):
            yield job.keep_alive
    yield job.error_event


async def _read_body(request: Request) -> bytes:
    data = bytearray()
    claimed = int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                data += piece
                if max(claimed, len(data)) > MOST_BODY_BYTES:
                    message = f"the body is longer than {MOST_BODY_BYTES >> 20} MiB"
                    raise Refusal(message, code="body_too_large", status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    except TimeoutError:
        message = f"the body took over {BODY_SECONDS} s"
        raise Refusal(message, code="timeout", status=HTTPStatus.REQUEST_TIMEOUT) from None
    return bytes(data)
