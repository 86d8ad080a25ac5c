"""The ways into the library, its options and its lifetime."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from nodes import OneNode, assert_close, normal, our_session, quiet_options, random_weight, run_ours
from numpy.testing import assert_array_equal

import catlass_ep
from catlass_ep import InputError, _native
from catlass_ep import custom_ops as ops
from catlass_ep._provider.machine import default_threads, measure_limits
from catlass_ep._provider.plugin import ep_device
from catlass_ep._provider.session import node_records

PREFIX = "ep.catlassexecutionprovider."


def make_case(n=300, k=256, seed=0):
    rng = np.random.default_rng(seed)
    return OneNode(ops.quant_linear, x=normal(rng, 9, k), k=k, **random_weight(rng, n, k, 4))


@pytest.fixture
def case():
    return make_case()


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


@pytest.mark.parametrize("door", ["devices", "providers", "custom ops"])
def test_each_door_runs_our_kernel_with_its_options(case, door):
    options, providers = quiet_options(), None
    if door == "devices":
        options.add_provider_for_devices([ep_device()], {"isa": "portable"})
    elif door == "providers":
        providers = [(ep_device().ep_name, {"isa": "portable"})]
    else:
        options.register_custom_ops_library(catlass_ep.get_library_path())
        options.add_session_config_entry(PREFIX + "isa", "portable")
        providers = ["CPUExecutionProvider"]
        del case.model.functions[:]
        case.model.graph.node[0].overload = ""
    record = _native.Record()
    with record:
        session = ort.InferenceSession(case.model.SerializeToString(), options, providers=providers)
    assert_close(session.run(None, case.feeds)[0], case.reference()[0], 1e-5)
    assert '"isa": "portable"' in record.read() and '"runs": 1' in record.read()
    assert (catlass_ep.get_ep_name() in session.get_providers()) == (door != "custom ops")


def test_works_with_prepacking_disabled(case):
    session = our_session(case.model, **{"session.disable_prepacking": "1"})
    assert_array_equal(run_ours(session, case.feeds), case.run())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"computer": "fp32"}, "unknown option 'computer'; did you mean 'compute'"),
        ({"compute": "fp16"}, "compute is 'fp16'.*auto, fp32, int8"),
        ({"isa": "sse"}, "isa is 'sse'.*auto, portable"),
        ({"threads": "0"}, "threads is '0'.*1 to 1024"),
        ({"threads": "2x"}, "threads is '2x'"),
        ({"backend": "tpu"}, "backend is 'tpu'.*cpu"),
        ({"backend": "cuda"}, "no CUDA kernels.*export --portable"),
    ],
)
def test_bad_option(case, options, message):
    with pytest.raises(InputError, match=message):
        catlass_ep.create_session(case.model, options)
    entries = {PREFIX + key: value for key, value in options.items()}
    with pytest.raises(InputError, match=message):
        catlass_ep.create_session(case.model, None, quiet_options(**entries))


def test_session_config_entry_is_an_option(case):
    (record,) = node_records(our_session(case.model, **{PREFIX + "compute": "fp32"}))
    assert record.compute == "fp32"


def test_bad_model_or_session_options(case, tmp_path):
    with pytest.raises(InputError, match=r"no model file at .*absent.onnx"):
        catlass_ep.create_session(tmp_path / "absent.onnx")
    with pytest.raises(InputError, match="the model: "):
        catlass_ep.create_session(b"not a model")
    used = quiet_options()
    catlass_ep.create_session(case.model, None, used)
    with pytest.raises(InputError, match="new SessionOptions"):
        catlass_ep.create_session(case.model, {"isa": "portable"}, used)


def test_registering_again_is_harmless(case):
    session = our_session(case.model)
    with pytest.raises(Exception, match="already registered"):
        ort.register_execution_provider_library(catlass_ep.get_ep_name(), catlass_ep.get_library_path())
    assert_array_equal(run_ours(session, case.feeds), case.run())


@pytest.mark.parametrize("pool", [0, 1, 8])
def test_runs_on_the_pool_alone_and_starts_no_thread(case, pool):
    options = quiet_options()
    options.intra_op_num_threads = pool
    expected, before = case.run(threads=1), set(os.listdir("/proc/self/task"))
    session = catlass_ep.create_session(case.model, None, options)
    assert_array_equal(run_ours(session, case.feeds), expected)
    assert len(set(os.listdir("/proc/self/task")) - before) == (pool or default_threads()) - 1


def test_a_pinned_process_takes_one_thread_for_each_of_its_cpus(case):
    allowed, expected = os.sched_getaffinity(0), case.run(threads=2)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        session = catlass_ep.create_session(case.model)
        assert_array_equal(run_ours(session, case.feeds), expected)
    finally:
        os.sched_setaffinity(0, allowed)
    assert node_records(session)[0].lanes < 2


def test_threads_share_one_session(case):
    session = our_session(case.model)
    inputs = [case.feeds["x"] * factor for factor in range(1, 201)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run(None, {"x": x})[0], inputs))
    assert_array_equal(results, [session.run(None, {"x": x})[0] for x in inputs])


def test_weights_that_differ_in_one_code_are_not_shared():
    first = make_case()
    changed = first.arguments["weight"].copy()
    changed[-1, -1, -1] ^= 0xFF
    second = OneNode(ops.quant_linear, **(first.arguments | {"weight": changed}))
    sessions = [our_session(case.model) for case in (first, second)]
    for case, session in zip((first, second), sessions, strict=True):
        assert_close(run_ours(session, case.feeds)[0], case.reference()[0], 1e-5)


@pytest.mark.memory
def test_sessions_of_one_model_share_its_packed_weights(smollm):
    model = smollm("w4a8") / "model.onnx"
    sessions = [catlass_ep.create_session(model, None, quiet_options())]
    before = resident_megabytes()
    sessions += [catlass_ep.create_session(model, None, quiet_options()) for _ in range(3)]
    assert resident_megabytes() - before < 45  # each further copy would take 90


@pytest.mark.memory
def test_sessions_in_turn_leave_nothing_behind():
    case = make_case(n=1024, k=1024)
    sizes = []
    for _ in range(200):
        case.run()
        sizes.append(resident_megabytes())
    assert sizes[-1] - sizes[20] < 20  # leaking the weight would add 100


def test_running_a_model_imports_no_torch_and_exits_cleanly(tiny_export):
    program = (
        "import sys, catlass_ep._cli.main; llm = catlass_ep.LLM(sys.argv[1]); llm.generate('hi', 2);"
        "live = llm.stream([1], 5, ignore_eos=True); next(live);"
        "print({'torch', 'transformers', 'onnx', 'ml_dtypes'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", program, tiny_export], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "set()\n", "")


def test_limits_can_be_measured():
    limits = measure_limits(1)
    assert set(limits) == {"read_gb_per_s", "int8_gop_per_s", "fp32_gflop_per_s"}
    # A loop that the compiler removed would report an absurd rate.
    assert all(0 < rate < 20_000 for rate in limits.values())
