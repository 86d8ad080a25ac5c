"""Ctrl-C stops a job in the middle, and leaves nothing broken. benchmarks/interrupts.py times it."""

import signal
import subprocess
import sys
import threading
import time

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
    assert node_records(llm._engine.session)[-1].runs == last_runs
    assert llm.generate("Hello", 4) == expected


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
