"""The callers' side of the engine: it hands requests to the engine's thread, and reads their pieces."""

import itertools
import os
import weakref
from collections.abc import Callable, Generator, Iterable
from functools import partial

from catlass_ep._base.errors import InputError
from catlass_ep._engine.call import Call
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.scheduler import Scheduler
from catlass_ep._engine.thread import EngineThread, SchedulerSlot


class EngineClient:
    """Passes calls to the engine, ``max_submitted`` requests at a time so that long lists slow no step."""

    def __init__(self, make_scheduler: Callable[[], Scheduler], max_submitted: int) -> None:
        self._make_scheduler = make_scheduler
        self._max_submitted = max_submitted
        # A forked child has none of its parent's threads, and starts anew.
        self._by_process: dict[int, tuple[SchedulerSlot, EngineThread]] = {}
        # Start the thread now: its stack and heap take address space, which the pool's size must allow for.
        self._open()

    @property
    def scheduler(self) -> Scheduler | None:
        """None before the first request. Only its counters may be read while a request runs."""
        return self._open()[0].scheduler

    def follow(
        self, requests: Iterable[Request], steps_ahead: int, keeps_going: bool
    ) -> Generator[tuple[int, Piece], None, None]:
        """As ``Engine.follow`` says."""
        _, thread = self._open()
        reader = _Reader(thread, Call(steps_ahead))
        coming = enumerate(requests)
        try:
            while reader.submit(itertools.islice(coming, self._max_submitted - len(reader.unfinished))):
                yield from reader.read_step(keeps_going)
        finally:
            reader.close()

    def _open(self) -> tuple[SchedulerSlot, EngineThread]:
        """Starts this process's thread, unless it has one."""
        process = os.getpid()
        if process not in self._by_process:
            slot = SchedulerSlot(self._make_scheduler)
            # If two callers race, the loser's slot is freed, and its thread ends.
            self._by_process.setdefault(process, (slot, EngineThread(slot)))
        return self._by_process[process]


class _Reader:
    """The state of one call that only its caller touches."""

    def __init__(self, thread: EngineThread, call: Call) -> None:
        self.unfinished: dict[int, Request] = {}
        self._thread = thread
        self._call = call
        self._on_cancel = partial(_notify, thread, call)
        # Ctrl-C may land in ``close`` itself. The call then ends when its reader is freed.
        call.reader = weakref.ref(self, partial(_close, thread, weakref.ref(call)))

    def submit(self, requests: Iterable[tuple[int, Request]]) -> bool:
        """Returns whether any request has not ended yet."""
        if new := list(requests):
            self.unfinished.update(new)
            for _, request in new:
                request.on_cancel = self._on_cancel
            self._thread.submit(self._call, new)
        return bool(self.unfinished)

    def read_step(self, keeps_going: bool) -> Generator[tuple[int, Piece], None, None]:
        call = self._call
        while not call.unread:
            self._thread.wait_for(call)
            if call.failure and not call.unread:
                raise call.failure
            if call.awaiting_images:
                call.awaiting_images.popleft().encode_awaited_images()
                self._thread.submit(call, [])
        for index, piece in call.unread[0]:
            request = self.unfinished[index]
            if piece.token is not None:
                request.is_cut_short = request.cancelled
                if not request.is_cut_short:
                    yield index, piece
                continue
            del self.unfinished[index]
            request.on_cancel = None
            if request.error and not (keeps_going and isinstance(request.error, InputError)):
                raise request.error
            yield index, Piece(None, "") if request.is_cut_short else piece
        if call.mark_read():
            self._thread.submit(call, [])

    def close(self) -> None:
        for request in self.unfinished.values():
            request.is_cut_short = True
            request.cancelled = True
        if self.unfinished:
            self._on_cancel()
        self._call.reader = None


def _notify(thread: EngineThread, call: Call) -> None:
    """Tells the engine that one of the call's requests was cancelled."""
    thread.submit(call, [])
    thread.stop_run()


def _close(thread: EngineThread, call_reference: "weakref.ref[Call]", _: object) -> None:
    if call := call_reference():
        call.is_closed = True
        thread.submit(call, [])
