"""Ctrl-C stops a job in the middle, and leaves nothing broken. benchmarks/interrupts.py times it."""

import itertools
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from families import tiny_model
from models import answered

import catlass_ep
from catlass_ep._engine.params import SamplingParams
from catlass_ep._provider.session import node_records


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A background job starts with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_a_prefill_stops_between_two_nodes_and_the_model_still_answers(smollm):
    def slow_norm(x, weight, **attributes):
        if x.shape[-2] > 100:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)
        return catlass_ep.custom_ops.rms_norm(x, weight, **attributes)

    catlass_ep.register_kernel("RmsNorm", "interrupting", slow_norm)
    llm = catlass_ep.LLM(smollm("w4a8"), {"kernel.node.model.layers.2.input_layernorm": "interrupting"})
    expected = llm.generate("Hello", 4)
    last_runs = node_records(llm._engine.session)[-1].runs
    with pytest.raises(KeyboardInterrupt):
        next(llm.stream(list(range(1000, 1400))))
    # This runs once, after the prefill, and would be the second to reach the last node.
    llm.logits([1])
    assert node_records(llm._engine.session)[-1].runs == last_runs + 1
    assert llm.generate("Hello", 4) == expected


def calls_of(llm):
    """One for each public way to run the model."""
    sampling = {"temperature": 1.5, "seed": 1}
    said = [{"role": "user", "content": "Name three rivers."}]
    return [
        lambda: llm.generate(["one", "two " * 40], 6, **sampling),
        lambda: "".join(llm.chat(said, stream=True, max_new_tokens=8, **sampling)),
        lambda: llm.score("The sea is " * 5, [" salty", " sweet"]),
        lambda: list(llm.stream([5, 6, 7], 10, True, **sampling)),
        lambda: llm.logits(list(range(60))).tobytes(),
    ]


@contextmanager
def second_caller(calls, expected):
    """Checks its answers all the while."""
    is_over = threading.Event()

    def keep_calling():
        for count in itertools.count():
            assert calls[count % len(calls)]() == expected[count % len(calls)]
            if is_over.is_set():
                return count

    with ThreadPoolExecutor(1) as threads:
        calling = threads.submit(keep_calling)
        try:
            yield
        finally:
            is_over.set()
        assert calling.result(60) > len(calls)


def assert_idle(llm):
    llm.logits([1])
    assert not llm._engine.client.scheduler.calls


@pytest.fixture
def lost_interrupts(monkeypatch):
    """One may land in a finalizer, where Python can only report it. pytest would keep its frames alive."""
    kinds = set()
    monkeypatch.setattr(sys, "unraisablehook", lambda report: kinds.add(report.exc_type))
    yield
    assert kinds <= {KeyboardInterrupt}


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer that sends signals")
@pytest.mark.parametrize("count", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_randomly_timed_interrupts_leave_no_hang_and_no_changed_answer(tiny_export, count, lost_interrupts):
    def interrupt(*_):
        if is_armed:
            raise KeyboardInterrupt

    llm = catlass_ep.LLM(tiny_export, threads=1, pool_tokens=512)
    calls = calls_of(llm)
    expected = [call() for call in calls]
    dice = random.Random(0)
    previous = signal.signal(signal.SIGALRM, interrupt)
    interrupts = 0
    try:
        with second_caller(calls, expected):
            while interrupts < count:
                which = dice.randrange(len(calls))
                try:
                    is_armed = True
                    signal.setitimer(signal.ITIMER_REAL, 10 ** dice.uniform(-5, -1.5))
                    answer = calls[which]()
                    is_armed = False
                except KeyboardInterrupt:
                    is_armed = False
                    interrupts += 1
                    answer = calls[which]() if interrupts % 4 == 0 else expected[which]
                assert answer == expected[which]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert_idle(llm)


def test_an_interrupt_while_settings_are_checked_stays_an_interrupt():
    class Interrupted:
        def __index__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        SamplingParams(Interrupted())


def test_an_interrupt_at_each_bytecode_of_the_callers_side_does_no_harm(tiny_export, lost_interrupts):
    def interrupt_at_new_places(frame, event, _):
        if not frame.f_code.co_filename.endswith(("client.py", "call.py", "thread.py")):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and (place := (frame.f_code, frame.f_lasti)) not in places:
            places.add(place)
            raise KeyboardInterrupt
        return interrupt_at_new_places

    def read_a_little():
        return next(llm.stream([5, 6, 7], 600, True))

    llm = catlass_ep.LLM(tiny_export, threads=1)
    calls = calls_of(llm)
    expected = [call() for call in calls]
    places = set()
    with second_caller(calls, expected):
        for call in (calls[3], read_a_little):
            known = -1
            while known < len(places):
                known = len(places)
                sys.settrace(interrupt_at_new_places)
                with suppress(KeyboardInterrupt):
                    call()
                sys.settrace(None)
    assert len(places) > 200 and [call() for call in calls] == expected
    assert_idle(llm)


def test_sigterm_ends_a_process_whose_native_code_is_stuck():
    program = """
import ctypes
from catlass_ep._cli import info, main
def stuck(_):
    # PyDLL keeps the interpreter's lock, and a mutex goes on waiting after a signal.
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    print(flush=True)
    libc.pthread_mutex_lock(mutex)
info.run, main._SECONDS_TO_UNWIND = stuck, 1
main.main(["info"])
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.3)
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()


@pytest.mark.parametrize(("graph", "reused"), [("", 20), ("model.onnx", 0)])
def test_a_recurrent_state_that_moved_on_halfway_is_not_trusted(graph, reused, tmp_path):
    def failing_norm(x, weight, **attributes):
        if x.shape[-2] == 7 and not failed:
            failed.append(True)
            raise ValueError("once")
        return catlass_ep.custom_ops.rms_norm(x, weight, **attributes)

    failed = []
    catlass_ep.register_kernel("RmsNorm", "failing_once", failing_norm)
    folder = catlass_ep.export.export_llm(tiny_model("qwen3_5"), tmp_path, "none") / graph
    engine = catlass_ep.LLM(folder, {"kernel.node.model.layers.2.input_layernorm": "failing_once"})._engine
    params = SamplingParams(1, True)
    answered(engine, list(range(20)), params)
    with pytest.raises(catlass_ep.InputError, match="once"):
        answered(engine, list(range(27)), params)
    again, fresh = (answered(engine, list(range(27)), SamplingParams(9, True), owner=x) for x in ("", None))
    assert again.tokens == fresh.tokens and again.reused == reused
