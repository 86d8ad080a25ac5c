"""What one caller shares with the engine's thread.

Ctrl-C can land between any two bytecodes of the caller. The caller therefore takes no lock, and each change
that it makes here is one operation of a built-in type.
"""

import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from catlass_ep._engine.request import Piece, Request

Pieces = list[tuple[int, Piece]]  # each with the index of its request

# A caller that wakes takes a core from the kernels, so fast steps are handed over several at a time.
_WAKEUP_NANOSECONDS = 50_000_000
# When a step serves more calls than this, each caller is woken half as often.
_FEW_CALLS = 4
# The caller polls this often: Ctrl-C cannot end a wait on Windows, and not every piece sends a wakeup.
_LONGEST_WAIT_SECONDS = 0.2


class Call:
    """The results of one ``Engine.follow``. The call pauses while ``steps_ahead`` steps are unread."""

    def __init__(self, steps_ahead: int) -> None:
        self.unread: deque[Pieces] = deque()  # an entry for each step
        self.awaiting_images: deque[Request] = deque()  # for the caller to encode
        self.failure: BaseException | None = None  # ends the whole call
        self.is_closed = False  # the caller has gone without cancelling its requests
        self.reader: object = None  # a weak reference to the caller's reader; freeing that closes the call
        self._steps_ahead = steps_ahead
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._next_wakeup = 0

    @property
    def is_paused(self) -> bool:
        return len(self.unread) >= self._steps_ahead

    def wait(self) -> None:
        """Blocks the caller until there is something to read or to encode, or a failure."""
        while not self.unread and not self.awaiting_images and self.failure is None:
            with suppress(Empty):
                self._wakeups.get(timeout=_LONGEST_WAIT_SECONDS)

    def ask_for_images(self, request: Request) -> None:
        """Called by the engine's thread."""
        self.awaiting_images.append(request)
        self._wakeups.put(None)

    def mark_read(self) -> bool:
        """The caller has read the oldest step. Returns whether the call was paused, or may have been."""
        self.unread.popleft()
        return len(self.unread) + 1 >= self._steps_ahead

    def deliver(self, update: Pieces | BaseException, calls: int) -> None:
        """Called by the engine's thread with what a step has for this call, which is one of ``calls``."""
        if isinstance(update, BaseException):
            self.failure = update
            is_urgent = True
        else:
            self.unread.append(update)
            is_urgent = 2 * len(self.unread) >= self._steps_ahead
            for _, piece in update:
                if piece.token is None:
                    is_urgent = True
        now = time.monotonic_ns()
        if (is_urgent or now >= self._next_wakeup) and self._wakeups.empty():
            self._wakeups.put(None)
            interval = _WAKEUP_NANOSECONDS if calls <= _FEW_CALLS else 2 * _WAKEUP_NANOSECONDS
            # All callers wake at the same ticks of the clock, so that they disturb one step and not each.
            self._next_wakeup = (now // interval + 1) * interval
