"""One running batch for the calls of all threads.

It has no thread of its own. A caller that needs a token runs a step for all, unless another is doing so.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence

from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.scheduler import Scheduler


class SharedBatch:
    def __init__(self, make_scheduler: Callable[[], Scheduler]) -> None:
        self._make_scheduler = make_scheduler
        self._reset()

    def _reset(self) -> None:
        self._process, self._turn, self._is_stepping = os.getpid(), threading.Condition(), False
        self._scheduler: Scheduler | None = None
        self._arrivals: deque[Request] = deque()
        self._inboxes: dict[Request, deque[Piece]] = {}

    def prepare(self) -> Scheduler:
        if self._process != os.getpid():
            # A forked child has none of the threads that were using the batch.
            self._reset()
        with self._turn:
            self._scheduler = self._scheduler or self._make_scheduler()
            return self._scheduler

    def follow(self, requests: Sequence[Request]) -> Generator[tuple[int, Piece], None, None]:
        """Yields each piece with the index of its request. Closing it cancels those that have not ended."""
        scheduler = self.prepare()
        inboxes: dict[int, deque[Piece]] = {index: deque() for index in range(len(requests))}
        self._inboxes.update(zip(requests, inboxes.values(), strict=True))
        self._arrivals.extend(requests)

        def has_news() -> bool:
            return any(inbox or requests[index].cancelled for index, inbox in inboxes.items())

        try:
            while inboxes:
                self._wait_or_step(scheduler, has_news)
                for index, inbox in list(inboxes.items()):
                    while index in inboxes and (inbox or requests[index].cancelled):
                        if (piece := inbox.popleft() if inbox else Piece(None, "")).token is None:
                            del inboxes[index]
                            if error := requests[index].error:
                                raise error
                        yield index, piece
        finally:
            for request in requests:
                request.cancelled = True
                self._inboxes.pop(request, None)

    def _wait_or_step(self, scheduler: Scheduler, has_news: Callable[[], bool]) -> None:
        leads = False
        try:
            with self._turn:
                self._turn.wait_for(lambda: has_news() or not self._is_stepping)
                if has_news():
                    return
                self._is_stepping = leads = True
            self._step(scheduler)
        finally:
            if leads:
                with self._turn:
                    self._is_stepping = False
                    self._turn.notify_all()

    def _step(self, scheduler: Scheduler) -> None:
        for request, token in scheduler.advance(self._coming(), is_live=True):
            if (inbox := self._inboxes.get(request)) is not None:
                inbox.append(Piece(token, "" if request.error else request.take_text()))

    def _coming(self) -> Iterator[Request]:
        while self._arrivals:
            if not (request := self._arrivals.popleft()).cancelled:
                yield request
