"""Runs uvicorn, with timeouts for clients that stop reading and for shutting down."""

import asyncio
import socket
import time

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

STALL_SECONDS = 30
DRAIN_SECONDS = 60
_POLL_SECONDS = 0.1


class _Connection(H11Protocol):
    """Aborts if the client reads nothing for STALL_SECONDS. The request then ends as after a disconnect."""

    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With a limit of 0, asyncio calls pause_writing as soon as the socket cannot take a whole write.
        transport.set_write_buffer_limits(0)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_stall_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._stall_timer:
            self._stall_timer.cancel()

    def _start_stall_timer(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(STALL_SECONDS, self._check_progress, unsent)

    def _check_progress(self, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent >= unsent_before:
            self.transport.abort()
        elif unsent:
            self._start_stall_timer()


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits up to DRAIN_SECONDS, then disconnects the rest. uvicorn's own timeout prints tracebacks."""
        draining = asyncio.ensure_future(super().shutdown(sockets))
        deadline = time.monotonic() + DRAIN_SECONDS
        while not (draining.done() or self.force_exit or time.monotonic() > deadline):
            await asyncio.sleep(_POLL_SECONDS)
        for connection in list(self.server_state.connections):
            if isinstance(connection, _Connection):
                connection.transport.abort()
        await asyncio.gather(draining, *self.server_state.tasks)


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Serves until SIGTERM or Ctrl-C."""
    config = uvicorn.Config(
        app, http=_Connection, ws="none", lifespan="off", log_level="error", access_log=False
    )
    _Server(config).run([listener])
