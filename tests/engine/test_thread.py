"""The engine's thread: failures in a step, its lifetime, forks, and the end of the process."""

import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
from models import answered

import catlass_ep
from catlass_ep import LLM, InputError
from catlass_ep._engine import thread
from catlass_ep._engine.batch import Batch
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.call import Call
from catlass_ep._engine.engine import tokens_of
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Piece

PARAMS = SamplingParams(20, True, speculate=False)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_every_call_runs_on_one_other_thread(tiny_export):
    def noting_norm(x, weight, **attributes):
        idents.add(threading.get_ident())
        return catlass_ep.custom_ops.rms_norm(x, weight, **attributes)

    idents = set()
    catlass_ep.register_kernel("RmsNorm", "noting", noting_norm)
    llm = LLM(tiny_export, {"kernel.node.model.norm": "noting"}, threads=1)
    llm.generate("a", 2)
    llm.chat([{"role": "user", "content": "a"}], max_new_tokens=2)
    llm.score("a", ["b"])
    llm.logits([1] * 50)
    list(llm.stream([1], 2))
    assert len(idents) == 1 and threading.get_ident() not in idents


def test_a_kernel_that_calls_its_own_model_gets_an_error(tiny_export):
    catlass_ep.register_kernel("RmsNorm", "recursive", lambda *_, **__: llm.logits([1]))
    llm = LLM(tiny_export, {"kernel.node.model.norm": "recursive"}, threads=1)
    with pytest.raises(InputError, match="a kernel cannot call the model"):
        llm.logits([1])


def fail_once(monkeypatch, owner, method):
    def fail(*_):
        monkeypatch.undo()
        raise ZeroDivisionError("unexpected")

    monkeypatch.setattr(owner, method, fail)


def begun(engine):
    """The first token of an answer, and the rest, which the engine computes only when they are read."""
    rest = tokens_of(engine.follow([engine.request([1, 2], PARAMS)], steps_ahead=1))
    return next(rest), rest


def test_an_error_in_a_run_reaches_only_the_calls_in_that_step(tiny_export, monkeypatch):
    engine = LLM(tiny_export, threads=1)._engine
    first, rest = begun(engine)
    fail_once(monkeypatch, CacheManager, "_run")
    with pytest.raises(ZeroDivisionError, match="unexpected"):
        answered(engine, [3], PARAMS)
    assert [first, *rest] == answered(engine, [1, 2], PARAMS).tokens


@pytest.mark.parametrize("method", ["add", "grow", "remove"])
def test_an_error_in_the_scheduler_reaches_every_call(tiny_export, monkeypatch, method):
    engine = LLM(tiny_export, threads=1)._engine
    expected = answered(engine, [1, 2], PARAMS).tokens
    _, rest = begun(engine)
    fail_once(monkeypatch, Batch, method)
    with pytest.raises(ZeroDivisionError, match="unexpected"):
        answered(engine, [3], PARAMS)
    with pytest.raises(ZeroDivisionError, match="unexpected"):
        list(rest)
    assert answered(engine, [1, 2], PARAMS).tokens == expected


@pytest.mark.parametrize("method", ["add", "take"])
def test_an_error_in_one_answer_leaves_the_others_in_its_step_alone(tiny_export, method):
    class Faulty:
        def add(self, token):
            return 1 / (method != "add") == 0

        def take(self, last):
            return str(1 / (method != "take"))

    engine = LLM(tiny_export, threads=1)._engine
    pieces = engine.follow([healthy := engine.request([1, 2], PARAMS)])
    next(pieces)
    with pytest.raises(ZeroDivisionError):
        answered(engine, [3], PARAMS, answer=Faulty())
    list(pieces)
    assert healthy.tokens == answered(engine, [1, 2], PARAMS).tokens


@pytest.mark.parametrize("graph", ["", "model.onnx"])
def test_a_model_is_freed_with_its_last_user_and_its_thread_ends(tiny_export, graph):
    gc.disable()
    try:
        llm = LLM(tiny_export / graph, threads=1, draft=tiny_export)
        llm.generate(["a", "b"], 5)
        session = weakref.ref(llm._engine.session)
        its_thread = llm._engine.client._open()[1]
        stream = llm.stream([1], 200, True)
        del llm
        assert len(list(stream)) == 200
        assert session() is None
        wait_until(lambda: its_thread not in thread._threads)
        llm = LLM(tiny_export / graph, threads=1)
        session = weakref.ref(llm._engine.session)
        next(llm.stream([1], 600, True))
        del llm
        wait_until(lambda: session() is None)
    finally:
        gc.enable()


def run_program(program, folder):
    result = subprocess.run(
        [sys.executable, "-c", program, folder], capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


BUSY = """
import os, signal, sys, threading, warnings, catlass_ep
warnings.simplefilter("ignore", DeprecationWarning)
llm = catlass_ep.LLM(sys.argv[1], threads=2)
expected = llm.generate("a", 9)
stream = llm.stream([1], 600, True)
next(stream)
is_busy = threading.Event()
def keep_busy():
    while True:
        llm.logits([2] * 600)
        list(llm.stream([3], 20, True))
        is_busy.set()
threading.Thread(target=keep_busy, daemon=True).start()
is_busy.wait()
"""


def test_the_process_ends_cleanly_while_requests_run(tiny_export):
    # Handlers run in reverse order, so one of these comes after the engine's own.
    handler = "import atexit; atexit.register(lambda: print(llm.generate('a', 9) == expected))\n"
    assert run_program(handler + BUSY + handler, tiny_export) == "True\nTrue\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_step_works(tiny_export):
    forks = """
for _ in range(10):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            list(stream)
        except catlass_ep.InputError as error:
            os._exit("before a fork" not in str(error) or llm.generate("a", 9) != expected)
        os._exit(2)
    assert os.wait()[1] == 0
assert len(list(stream)) == 599
"""
    run_program(BUSY + forks, tiny_export)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_does_not_wait_for_ever_for_a_kernel(tiny_export):
    program = """
import os, signal, sys, threading, warnings, catlass_ep
from catlass_ep._engine import thread
warnings.simplefilter("ignore", DeprecationWarning)
thread._FORK_WAIT_SECONDS = 0.1
calls, is_stuck, may_go_on = [], threading.Event(), threading.Event()
def stuck_once(x, weight, **attributes):
    calls.append(None)
    if len(calls) == 6:
        is_stuck.set()
        may_go_on.wait()
    return x * weight
catlass_ep.register_kernel("RmsNorm", "stuck_once", stuck_once)
llm = catlass_ep.LLM(sys.argv[1], {"kernel.node.model.norm": "stuck_once"}, threads=2)
def answer():
    return list(llm.stream([1], 3, True, speculate=False))
expected = answer()
threading.Thread(target=answer).start()
is_stuck.wait()
if os.fork() == 0:
    signal.alarm(60)
    sys.exit(answer() != expected)
may_go_on.set()
sys.exit(os.wait()[1] != 0)
"""
    run_program(program, tiny_export)


@pytest.mark.parametrize(("calls", "wakeups"), [(1, 20), (16, 10)])
def test_callers_are_woken_together_and_a_crowd_half_as_often(calls, wakeups, monkeypatch):
    early = Call(10_000)
    late = Call(10_000)
    woken = {early: [], late: []}
    for step in range(1000):
        clock = SimpleNamespace(monotonic_ns=lambda milliseconds=step: milliseconds * 1_000_000)
        monkeypatch.setattr("catlass_ep._engine.call.time", clock)
        for call in [early, late] if step >= 17 else [early]:
            call.deliver([(0, Piece(1, "a"))], calls)
            if not call._wakeups.empty():
                call._wakeups.get()
                woken[call].append(step)
    assert len(woken[early]) == wakeups
    assert woken[late] == [17, *woken[early][1:]]
