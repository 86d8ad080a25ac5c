"""The engine's thread. Python raises Ctrl-C only in the main thread, so it never lands inside a step."""

import _thread
import atexit
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from catlass_ep._base.errors import InputError
from catlass_ep._engine.call import Call
from catlass_ep._engine.request import Request
from catlass_ep._engine.scheduler import Scheduler, Updates

_Submission = tuple[Call, list[tuple[int, Request]]]

# How long a fork and the end of the process wait for a step, which a user's kernel may hold up for ever.
_FORK_WAIT_SECONDS = 5
_EXIT_WAIT_SECONDS = 30
_POLL_SECONDS = 0.001

# While this lock is held, no engine starts a step.
_step_lock = threading.RLock()
_threads: "set[EngineThread]" = set()
_exiting = threading.Event()


@dataclass(eq=False)
class SchedulerSlot:
    """Holds a scheduler, which is made at its first use, and again after an unexpected failure."""

    make: Callable[[], Scheduler]
    scheduler: Scheduler | None = None


class EngineThread:
    """Runs the steps. To keep no model alive, it holds the slot weakly, and ends when the slot is freed."""

    def __init__(self, slot: SchedulerSlot) -> None:
        self.is_in_step = False
        self.ident: int | None = None
        # When the slot is freed, its weak reference is put in the mailbox, which wakes the thread to end.
        self._mailbox: SimpleQueue[_Submission | weakref.ref[SchedulerSlot]] = SimpleQueue()
        self._slot = weakref.ref(slot, self._mailbox.put)
        self._process = os.getpid()
        started: SimpleQueue[None] = SimpleQueue()
        _refuse_if_finalizing()
        try:
            # threading.Thread.start takes locks, which Ctrl-C could leave held.
            _thread.start_new_thread(self._serve, (started,))
        except RuntimeError as error:
            raise InputError(f"the system refused the engine a thread: {error}") from None
        started.get()

    def wait_for(self, call: Call) -> None:
        """Returns when the call has something to read, or has failed."""
        if self._process != os.getpid():
            raise InputError("this answer was begun before a fork, and only the parent process can read it")
        if threading.get_ident() == self.ident:
            raise InputError("a kernel cannot call the model that it is a part of")
        _refuse_if_finalizing()
        if not (_exiting.is_set() and threading.get_ident() == threading.main_thread().ident):
            return call.wait()
        # The caller is an exit handler that runs after _stop_for_exit, so steps are allowed for this wait.
        _step_lock.release()
        try:
            call.wait()
        finally:
            _stop_for_exit()

    def submit(self, call: Call, requests: list[tuple[int, Request]]) -> None:
        """An empty list makes the scheduler look at the call again, for instance after a cancellation."""
        self._mailbox.put((call, requests))

    def stop_run(self, force: bool = False) -> None:
        slot = self._slot()
        if scheduler := slot and slot.scheduler:
            scheduler.stop_run(force)

    def _serve(self, started: SimpleQueue[None]) -> None:
        self.ident = threading.get_ident()
        _threads.add(self)
        started.put(None)
        is_idle = True
        while self._slot() is not None:
            is_idle = self._take_turn(is_idle)
        _threads.discard(self)

    def _take_turn(self, is_idle: bool) -> bool:
        """Reads the mailbox and runs one step. Returns whether there was nothing to do."""
        submissions = []
        while is_idle or not self._mailbox.empty():
            is_idle = False
            message = self._mailbox.get()
            if isinstance(message, tuple):
                submissions.append(message)
        with _step_lock:
            self.is_in_step = True
        updates = self._step(submissions)
        self.is_in_step = False
        if updates is None:
            return True
        for call, update in updates.items():
            call.deliver(update, len(updates))
        return False

    def _step(self, submissions: list[_Submission]) -> Updates | None:
        slot = self._slot()
        if slot is None or not (slot.scheduler or any(requests for _, requests in submissions)):
            return None
        try:
            slot.scheduler = slot.scheduler or slot.make()
            for call, requests in submissions:
                slot.scheduler.submit(call, requests)
            return slot.scheduler.step()
        except BaseException as error:  # nobody may be left waiting
            calls = [call for call, _ in submissions] + (slot.scheduler.calls if slot.scheduler else [])
            slot.scheduler = None
            return dict.fromkeys(calls, error)


def _refuse_if_finalizing() -> None:
    if sys.is_finalizing():
        raise InputError("a model cannot run while Python shuts down, since no other thread can")


def _wait_for_steps(seconds: float, stops_them: bool) -> None:
    deadline = time.monotonic() + seconds
    for thread in list(_threads):
        while thread.is_in_step and thread.ident != threading.get_ident() and time.monotonic() < deadline:
            if stops_them:
                thread.stop_run(force=True)
            time.sleep(_POLL_SECONDS)


@atexit.register
def _stop_for_exit() -> None:
    """Stops all steps, since the process aborts if a thread leaves native code while Python shuts down."""
    _exiting.set()
    _step_lock.acquire()
    _wait_for_steps(_EXIT_WAIT_SECONDS, stops_them=True)


if hasattr(os, "fork"):
    # In the middle of a step, a child could inherit a native lock that nobody will release.
    os.register_at_fork(
        before=lambda: _wait_for_steps(_FORK_WAIT_SECONDS, stops_them=False), after_in_child=_threads.clear
    )
    # The lock is taken before that wait. These are built-in methods, so Ctrl-C cannot leave it held.
    os.register_at_fork(
        before=_step_lock.acquire, after_in_parent=_step_lock.release, after_in_child=_step_lock.release
    )
