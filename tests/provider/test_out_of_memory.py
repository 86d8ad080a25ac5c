"""A failed allocation is an error, and the session works afterwards."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import DECODER_CASES
from library_cases import LIBRARY_CASES
from nodes import OneNode, normal, our_session, random_weight, run_on

import catlass_ep
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records

HERE = Path(__file__).parents[1]


def in_child(function, *arguments, **environment):
    code = f"import provider.{__name__} as tests; tests.{function.__name__}(*{[str(a) for a in arguments]})"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=HERE, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-3000:]
    return done.stdout


def failures_of(job, stride=1):
    """Fails each allocation of the job in turn. Yields its result, or None if it raised."""
    fail_after = ctypes.CDLL(None).fail_after
    for count in range(0, 10**6, stride):
        fail_after(ctypes.c_long(count))
        try:
            result = job()
        except Exception as error:
            assert isinstance(error, MemoryError) or "out of memory" in str(error), repr(error)
            result = None
        if not fail_after(ctypes.c_long(-1)):
            return
        yield result


def same(found, expected):
    return all(a.tobytes() == b.tobytes() for a, b in zip(found, expected, strict=True))


def fail_each_allocation():
    rng, failed = np.random.default_rng(0), 0
    wide = OneNode(ops.quant_linear, x=normal(rng, 3, 256), k=256, **random_weight(rng, 900, 256, 4))
    cases = [wide, *(make(rng) for make in [*(DECODER_CASES | LIBRARY_CASES).values()] * 3)]
    for index, case in enumerate(cases):
        print(case.op.name, flush=True)
        options = {"threads": 3, "pool": "own" if index % 2 == 0 else "onnxruntime"}
        if case.op.name == "FinalizeRouting":
            options["kernel.op.FinalizeRouting"] = "deterministic"
        session = our_session(case.model, options)
        expected = run_on(session, case.feeds)
        for result in failures_of(lambda session=session, case=case: run_on(session, case.feeds)):
            failed += result is None
            assert same(result or run_on(session, case.feeds), expected)
    expected = wide.run()
    for session in failures_of(lambda: catlass_ep.create_session(wide.model)):
        failed += session is None
        if session is not None:
            assert same(run_on(session, wide.feeds), expected) and node_records(session)[0].runs == 1
    print(failed)


@pytest.mark.slow
def test_any_of_our_allocations_may_fail(tmp_path):
    shim = tmp_path / "failing_new.so"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-shared", "-fPIC", "-O1", HERE / "failing_new.cpp", "-o", shim], check=True)
    assert int(in_child(fail_each_allocation, LD_PRELOAD=str(shim)).split()[-1]) > 500


def cap_memory(spare_megabytes):
    import resource

    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (spare_megabytes << 20), resource.RLIM_INFINITY))


def outgrow_a_cap(folder):
    llm, paged = (catlass_ep.LLM(Path(folder, name), threads=2) for name in ("model.onnx", ""))
    expected = llm.generate("Hello", 4)
    cap_memory(100)
    # There is no room for its pool either, so each call takes just what it needs.
    assert paged.generate(["Hello"], 4) == [paged.generate("Hello", 4)] == [expected]
    with pytest.raises(catlass_ep.InputError, match="no room for a cache"):
        llm.generate("Hello", 8000)
    with pytest.raises(catlass_ep.InputError, match="context holds 8192"):
        llm.generate("word " * 3_000_000)
    with pytest.raises(catlass_ep.InputError, match="context holds 8192"):
        llm.logits([1] * 100_000)
    with pytest.raises(catlass_ep.InputError, match=r"logits of 4000 tokens take 0\.8 GB"):
        llm.logits([1] * 4000)
    assert llm.generate("Hello", 4) == expected


def test_under_a_memory_cap_large_jobs_are_refused_and_small_ones_run(smollm):
    in_child(outgrow_a_cap, smollm("w4a8"))


def open_oversized_files(export, checkpoint, scratch):
    import shutil

    from catlass_ep._cli.main import main

    main(["generate", export, "-p", "a", "-n", "1"])
    cap_memory(400)
    jobs = [(checkpoint, "config.json", ["export", "{}", f"{scratch}/out"])]
    for name in ("genai_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        jobs.append((export, name, ["generate", "{}", "-p", "a"]))
    jobs.append((export, "big", ["generate", "{}", "--prompts", "{}/big"]))
    jobs.append((export, "big", ["generate", "{}", "-p", "a", "-o", "tuning_file={}/big"]))
    jobs.append((export, "big", ["compare", "{}", "--text", "{}/big"]))
    sys.stderr = sys.stdout
    for index, (source, name, command) in enumerate(jobs):
        folder = Path(shutil.copytree(source, Path(scratch, str(index))))
        with (folder / name).open("wb") as file:
            file.truncate(50 << 30)
        assert main([word.format(folder) for word in command]) == 2


def test_oversized_files_are_refused_unread(tiny_export, tiny_checkpoint, tmp_path):
    messages = in_child(open_oversized_files, tiny_export, tiny_checkpoint, tmp_path).splitlines()[-8:]
    assert all("limit" in message and str(tmp_path) in message for message in messages), messages
