"""All that lies between onnxruntime and the CUDA library, with fake_gpu.cpp in its place."""

import gc
import json

import numpy as np
import onnxruntime as ort
import pytest
from nodes import OneNode, assert_close, make_model, normal, quiet_options, run_on, stock_session
from onnx.helper import make_node

import catlass_ep
from catlass_ep import LLM, InputError, explain
from catlass_ep import custom_ops as ops
from catlass_ep._provider.gpu import empty_on_gpu
from catlass_ep._provider.library import GPU_EP_NAME
from catlass_ep._provider.plugin import describe_gpu, ep_device
from catlass_ep.export import export_llm

from .sessions import CASES, CUDA, OWN_OPS, assert_only_indices_stay_on_the_cpu, gpu_cases, run_on_gpu


@pytest.fixture
def norm(rng):
    return OneNode(ops.rms_norm, x=normal(rng, 3, 40), weight=normal(rng, 40))


def test_data_goes_there_and_back(norm):
    gc.collect()
    held = describe_gpu()["held_bytes"]
    assert_close(run_on_gpu(norm)[0], norm.reference()[0], 1e-5)
    gc.collect()
    assert describe_gpu()["held_bytes"] == held


@pytest.mark.parametrize("name", OWN_OPS)
def test_no_adapter_reads_the_gpus_memory(name):
    for case, rule in gpu_cases(name, 8):
        assert [y.shape for y in run_on_gpu(case, **rule)] == [y.shape for y in case.reference()]


@pytest.mark.parametrize(("name", "values"), [("positions", [0]), ("parents", [-1])])
def test_trees_and_positions_are_refused(rng, name, values):
    case = OneNode(
        ops.paged_attention,
        qkv=normal(rng, 1, 48),
        **dict.fromkeys(["past_key", "past_value"], normal(rng, 1, 1, 4, 16)),
        block_table=np.zeros((1, 1), np.int32),
        **dict.fromkeys(["q_lens", "kv_lens"], np.array([1])),
        frequencies=normal(rng, 8),
        num_heads=1,
        **{name: np.array(values)},
    )
    with pytest.raises(Exception, match=f"{name} is not supported on the GPU"):
        run_on_gpu(case)


@pytest.mark.parametrize("graph", ["model.onnx", ""], ids=["padded", "paged"])
def test_a_decoder_downloads_only_its_logits(tiny_checkpoint, tmp_path, graph):
    # Calibration adds a Mul behind a tied table, and the GPU has no such op.
    folder = export_llm(tiny_checkpoint, tmp_path, method="rtn") / graph
    assert_only_indices_stay_on_the_cpu(folder)
    llm, before = LLM(folder, CUDA), describe_gpu()["replayed_graphs"]
    tokens = list(llm.stream([1, 2, 3], 5, speculate=False))  # one step for each
    assert len(tokens) == describe_gpu()["replayed_graphs"] - before == 5


@pytest.mark.parametrize(
    ("op_type", "numbers"),
    [
        ("Slice", [[1], [99]]),
        ("Slice", [[-3], [-1], [-1]]),
        ("Slice", [[4], [2], [1]]),
        ("Gather", [[[2, -1]]]),
        ("GatherND", [[[2, -1], [0, 3]]]),
        ("ScatterND", [[[-1], [0]], np.ones((2, 5, 8), np.float32)]),
    ],
)
def test_slice_and_gather_follow_their_input(op_type, numbers, rng):
    arrays = {"x": normal(rng, 3, 5, 8), "w": normal(rng, 8)} | {f"n{i}": n for i, n in enumerate(numbers)}
    nodes = [
        make_node("RMSNormalization", ["x", "w"], ["normed"]),
        make_node(op_type, ["normed", *list(arrays)[2:]], ["y"]),
        make_node(op_type, ["x", *list(arrays)[2:]], ["z"]),
    ]
    model, feeds = make_model(nodes, arrays, ["w"], ["y", "z"])
    reasons = {node.name: node.reason for node in explain(model, CUDA)}
    assert reasons == {"normed": "", "y": "", "z": "its input is on the CPU"}
    found = run_on(catlass_ep.create_session(model, CUDA), feeds)
    assert_close(found[0], run_on(stock_session(model), feeds)[0], 1e-5)


def test_an_op_without_a_gpu_kernel_runs_on_our_cpu_kernel(rng):
    case = CASES["RouteTokens"](rng)
    (node,) = explain(case.model, CUDA)
    assert (node.provider, node.reason) == (
        "CPUExecutionProvider",
        "there is no kernel for this op on the device",
    )
    assert np.array_equal(run_on(catlass_ep.create_session(case.model, CUDA), case.feeds)[0], case.run()[0])
    with pytest.raises(InputError, match=r"RouteTokens 'node': strict is set.*no kernel for this op"):
        explain(case.model, CUDA | {"strict": 1})
    with pytest.raises(InputError, match="asks for the kernel 'cuda', but there is no kernel for this op"):
        explain(case.model, CUDA | {"kernel.node.*": "cuda"})


def test_a_node_whose_output_is_copied_to_the_host_is_listed_once(rng):
    nodes = [make_node("RMSNormalization", ["x", "w"], ["normed"]), make_node("Neg", ["normed"], ["y"])]
    model, _ = make_model(nodes, {"x": normal(rng, 3, 8), "w": normal(rng, 8)}, ["w"], ["y"])
    assert [(node.name, node.kernel) for node in explain(model, CUDA)] == [("normed", "cuda"), ("y", "")]


def test_rules_choose_kernels_and_devices(tiny_export, cli):
    rules = {
        "kernel.op.QuantLinear": "cuda_gemm",
        "kernel.node.lm_head": "basic",
        "kernel.op.RmsNorm": "cpu_ep",
    }
    nodes = {node.name: node for node in explain(tiny_export, CUDA | rules)}
    assert (nodes["lm_head"].provider, nodes["lm_head"].kernel) == ("CPUExecutionProvider", "basic")
    assert nodes["model.layers.0.mlp.down_proj"].kernel == "cuda_gemm"
    assert not any(node.op_type == "RmsNorm" for node in nodes.values())
    status, out, _ = cli("explain", tiny_export, "-obackend=cuda", "-okernel.node.lm_head=basic")
    assert (
        status == 0
        and f"run on {GPU_EP_NAME}" in out
        and "no kernel 'basic' on the GPU: 1 QuantLinear" in out
    )
    assert json.loads(cli("info", "--json")[1])["gpu_kernels"]["QuantLinear"][1]["name"] == "cuda_stream"


def test_compare_names_the_first_node_that_the_fake_leaves_undone(tiny_export):
    result = catlass_ep.compare(tiny_export, options=CUDA, tokens=8)
    assert result.first_bad.op_type == "QuantEmbedding"
    assert all(node.passed == (node.op_type == "RmsNorm") for node in result.nodes)


def test_onnxruntimes_own_api(norm):
    def session(device, options):
        sess_options = quiet_options()
        sess_options.add_provider_for_devices([device], options)
        return ort.InferenceSession(norm.model.SerializeToString(), sess_options, enable_fallback=False)

    gpu = ep_device(on_gpu=True)
    assert catlass_ep.get_ep_names() == [catlass_ep.get_ep_name(), GPU_EP_NAME]
    assert gpu.device.type == ort.OrtHardwareDeviceType.GPU and gpu.create_sync_stream().get_handle()
    assert_close(run_on(session(gpu, {}), norm.feeds)[0], norm.reference()[0], 1e-5)
    with pytest.raises(Exception, match=f"backend is 'cuda', which needs the device of {GPU_EP_NAME}"):
        session(ep_device(), CUDA)


def test_running_out_of_memory_is_an_error():
    with pytest.raises(InputError, match="out of memory"):
        empty_on_gpu([1 << 40], np.float32)
