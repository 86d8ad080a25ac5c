"""backend=ascend, under emulation."""

import gc
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from cases import DECODER_CASES
from gguf_weights import random_blocks
from library_cases import LIBRARY_CASES
from nodes import OneNode, StockNode, assert_close, normal, our_session, random_weight, run_ours

import catlass_ep
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records
from catlass_ep.ascend._outbound import attention, linear
from catlass_ep.ascend._outbound.builders import BUILDERS
from catlass_ep.ascend._outbound.fused_attention import Scoring
from catlass_ep.custom_ops._formats.gguf import GGUF_TYPES

ASCEND = {"backend": "ascend"}
OURS = [name.removeprefix("ai.catlass.") for name in BUILDERS if name.startswith("ai.catlass.")]
FP16, BF16 = 4e-3, 3e-2  # as `compare` allows


def on_ascend(case):
    session = our_session(case.model, ASCEND)
    assert [(record.kernel, record.isa) for record in node_records(session)] == [("ascend", "emulated")]
    return run_ours(session, case.feeds)


def runnable_cases(name, wanted=15):
    """The ops' general cases, less those that the back end refuses."""
    for seed in range(2000):
        case = (DECODER_CASES | LIBRARY_CASES)[name](np.random.default_rng(seed))
        if case.node.attributes.get_string("variant", "auto") == "reference":
            continue
        try:
            session = our_session(case.model, ASCEND)
        except catlass_ep.InputError as error:
            assert "the Ascend back end cannot run this node, since" in str(error)
            continue
        if any(len(case.feeds.get(port, ())) for port in ("positions", "parents", "ahead", "places")):
            with pytest.raises(Exception, match=r"(positions|parents|ahead|places) is not empty"):
                run_ours(session, case.feeds)
            continue
        yield case
        if (wanted := wanted - 1) == 0:
            return
    raise AssertionError(f"the back end refuses nearly every {name}")


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_the_blocks_of_a_gguf_file(kind, rng):
    given = {"weight": random_blocks(rng, kind, 48, 512), "k": 512}
    products = {"x": normal(rng, 5, 512), "compute": "fp32", **given}
    for case in (
        OneNode(ops.quant_embedding, ids=np.arange(48), **given),
        OneNode(ops.quant_linear, **products),
        OneNode(ops.expert_linear, experts=rng.integers(0, 3, (5, 2)), num_experts=3, **products),
    ):
        assert_close(on_ascend(case)[0], case.reference()[0], FP16)


@pytest.mark.parametrize("name", OURS)
def test_node_matches_its_reference(name):
    for case in runnable_cases(name):
        # By blocks, the NPU's activations are fp16 and not int8.
        by_token = case.arguments.get("compute") == "int8_token"
        changes = {"compute": "fp32"} if "k" in case.arguments and "Linear" in name and not by_token else {}
        for found, expected in zip(on_ascend(case), case.reference(**changes), strict=True):
            if found.dtype == np.int8:
                assert (
                    found.shape == expected.shape and np.abs(found - expected.astype(int)).max(initial=0) <= 1
                )
            else:
                types = {str(getattr(x, "dtype", "")) for x in (found, *case.arguments.values())}
                assert_close(found, expected, BF16 if by_token or types & {"bfloat16"} else FP16)


def stock_cases(rng):
    x, row = normal(rng, 2, 3, 64), lambda: normal(rng, 64)
    weight = random_weight(rng, 24, 64, 4, zero_points=True, scale_type=np.float32)
    sizes = {"K": 64, "N": 24, "bits": 4, "block_size": 32}
    yield StockNode("com.microsoft.MatMulNBits", {"x": x, **weight}, weight, **sizes)
    yield StockNode("MatMul", {"x": x.astype(np.float16), "w": normal(rng, 64, 5, dtype=np.float16)}, "w")
    yield StockNode("RMSNormalization", {"x": x, "w": row()}, "w")
    yield StockNode("SimplifiedLayerNormalization", {"x": x, "w": row()}, "w")
    yield StockNode("LayerNormalization", {"x": x, "w": row(), "b": row()}, "wb", ("y", "mean", "inverse"))
    skip, outputs = {"x": x, "skip": x[::-1].copy(), "w": row(), "b": row()}, ("y", "", "", "sum")
    yield StockNode("com.microsoft.SkipSimplifiedLayerNormalization", skip, "wb", outputs)
    yield StockNode("com.microsoft.SkipLayerNormalization", skip | {"c": row()}, "wbc", outputs)
    for total, lengths in [(3, [2, 1]), (8, [7, 4])]:
        inputs = {"qkv": normal(rng, 2, 3, 128), "k": None, "v": None}
        inputs |= {name: normal(rng, 2, 2, 9, 16) for name in ("past_k", "past_v")}
        inputs |= {"lengths": np.int32(lengths), "total": np.int32(total)}
        inputs |= {name: normal(rng, 9, 8) for name in ("cos", "sin")}
        settings = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 4}
        yield StockNode("com.microsoft.GroupQueryAttention", inputs, (), ("y", "new_k", "new_v"), **settings)


def test_stock_nodes_match_the_cpu_back_end(rng):
    cases = list(stock_cases(rng))
    assert {case.op_type for case in cases} | set(OURS) == {name.rpartition(".")[2] for name in BUILDERS}
    for case in cases:
        for found, expected in zip(on_ascend(case), case.run(), strict=True):
            assert_close(found, expected, FP16)


@pytest.mark.parametrize(
    ("dtype", "compute", "tolerance"), [(np.float16, "fp16", FP16), (ml_dtypes.bfloat16, "bf16", BF16)]
)
def test_attention_reports_how_it_rounds(rng, dtype, compute, tolerance):
    q, k, v = (normal(rng, 24, 2, 32).astype(dtype) for _ in range(3))
    case = OneNode(ops.attention, q=q, k=k, v=v, q_lens=np.array([24]), kv_lens=np.array([24]))
    (node,) = catlass_ep.compare(case.model, case.feeds, ASCEND).nodes
    assert (node.passed, node.compute, node.tolerance) == (True, compute, tolerance)


def test_a_product_by_token_reports_both_roundings(rng):
    weight = {"weight": rng.integers(0, 256, (24, 1, 64), np.uint8), "scales": np.ones((24, 1), np.float32)}
    case = OneNode(
        ops.quant_linear, x=normal(rng, 3, 64), k=64, block_size=64, compute="int8_token", **weight
    )
    (node,) = catlass_ep.compare(case.model, case.feeds, ASCEND).nodes
    assert (node.passed, node.compute, node.tolerance) == (True, "int8_token+fp16", 0.5)
    assert 1e-4 < node.exact_input_error < FP16


def test_compare_allows_for_queries_in_fp16_but_for_nothing_more(rng, monkeypatch):
    q, k, v = (normal(rng, 1, 2, 24, 32) for _ in range(3))
    # Two huge channels whose products cancel.
    q[..., :2] = 100 + q[..., :2] / 10
    k[..., 0] *= 30
    k[..., 1] = -k[..., 0]
    case = OneNode(ops.dot_product_attention, q=q, k=k, v=v)
    (node,) = catlass_ep.compare(case.model, case.feeds, ASCEND).nodes
    assert node.passed and node.own_error > 2 * FP16 == 2 * node.tolerance and "to fp16" in node.verdict
    monkeypatch.setattr(attention, "Scoring", lambda _: Scoring(1.01 * 32**-0.5))
    assert not catlass_ep.compare(case.model, case.feeds, ASCEND).passed


def test_compare_allows_for_activations_in_fp16_but_for_no_wrong_column(rng, monkeypatch):
    x, codes = normal(rng, 1, 64), rng.integers(126, 131, (4096, 2, 32), np.uint8)
    # In the first column alone, two large terms cancel.
    x[0, :2], codes[:, 0, :2], codes[0, 0, :2] = (8, 7.998), 128, (255, 1)
    weight = {"weight": codes, "scales": np.ones((4096, 2), np.float16)}
    case = OneNode(ops.quant_linear, x=x, k=64, compute="fp32", **weight)
    (node,) = catlass_ep.compare(case.model, case.feeds, ASCEND).nodes
    assert node.passed and node.own_error > 2 * FP16 == 2 * node.tolerance and "to fp16" in node.verdict
    fault = 1 + 0.02 * (torch.arange(4096) == 0)
    monkeypatch.setitem(linear.ACTIVATIONS, "none", lambda z: z * fault.to(z.device))
    assert not catlass_ep.compare(case.model, case.feeds, ASCEND).passed


@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_longer_than_an_npu_takes_is_cut_into_tiles(rng, bits):
    for n, k in [(70001, 64), (3, 65600)]:
        weight = random_weight(rng, n, k, bits, zero_points=True)
        ids = np.array([0, n - 1, n // 2])
        for case in (
            OneNode(ops.quant_linear, x=normal(rng, 2, k), k=k, compute="fp32", **weight),
            OneNode(ops.quant_embedding, ids=ids, k=k, **weight),
        ):
            assert_close(on_ascend(case)[0], case.reference()[0], FP16)


def test_weights_move_once_stay_packed_and_go_with_the_session(rng):
    case = OneNode(ops.quant_linear, x=normal(rng, 2, 64), k=64, **random_weight(rng, 48, 64, 4))
    gc.collect()
    empty = torch.npu.memory_allocated()
    session = our_session(case.model, ASCEND)
    assert torch.npu.memory_allocated() - empty == 48 * (32 + 4)
    before = torch.npu.transferred_bytes()
    for _ in range(3):
        run_ours(session, case.feeds)
    assert torch.npu.transferred_bytes() - before == 3 * 2 * (64 + 48) * 4
    del session
    gc.collect()
    assert torch.npu.memory_allocated() == empty


def test_a_node_that_it_cannot_run_fails_the_session_unless_a_rule_keeps_it(rng):
    case = LIBRARY_CASES["ComplexMatmul"](rng)
    with pytest.raises(
        catlass_ep.InputError, match=r"'node'.*no kernel for this op.*kernel\.op\.ComplexMatmul"
    ):
        our_session(case.model, ASCEND)
    case.run(**ASCEND, **{"kernel.op.ComplexMatmul": "fused"})


def test_direct_calls_refuse_it(rng):
    with pytest.raises(catlass_ep.InputError, match="backend=ascend is for sessions"):
        catlass_ep.kernels.swi_glu(normal(rng, 2, 4), options=ASCEND)


def in_new_process(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_without_a_device_session_creation_says_what_is_missing(tiny_export):
    done = in_new_process(f"import catlass_ep; catlass_ep.LLM({str(tiny_export)!r}, {ASCEND})")
    assert "InputError: backend=ascend needs an NPU, but torch_npu" in done.stderr
    done = in_new_process(
        "import onnxruntime as ort; from catlass_ep._provider.plugin import ep_device\n"
        f"options = ort.SessionOptions(); options.add_provider_for_devices([ep_device()], {ASCEND})\n"
        f"ort.InferenceSession({str(tiny_export / 'model.onnx')!r}, options, enable_fallback=False)"
    )
    assert done.returncode == 1 and "open the model with catlass_ep.create_session" in done.stderr


def test_nothing_imports_torch_npu_unasked(tiny_export):
    done = in_new_process(
        "import sys; asked = []\n"
        "class Watch:\n    def find_spec(name, *_): asked.append(name)\n"
        "sys.meta_path.insert(0, Watch)\n"
        "import catlass_ep, catlass_ep.ascend, catlass_ep.export, catlass_ep._cli.main\n"
        f"catlass_ep.LLM({str(tiny_export)!r}).generate('a', 2)\n"
        "print('catlass_ep.ascend' in asked, {'torch', 'torch_npu', 'pypto'} & set(asked))"
    )
    assert done.stdout == "True set()\n", done.stderr


def test_the_owners_command_passes_under_emulation(cli, tiny_export):
    status, out, _ = cli("ascend", "check", tiny_export, "--emulate")
    assert status == 0 and "ascend" in out and "PASSED" in out


def test_only_its_registration_and_its_command_test_for_its_name():
    root = Path(__file__).parents[2]
    sources = [*root.glob("csrc/**/*.cpp"), *root.glob("csrc/**/*.h"), *root.glob("catlass_ep/**/*.py")]
    naming = {path.relative_to(root).as_posix() for path in sources if '"ascend"' in path.read_text()}
    # The package lists it as a submodule.
    assert naming == {"csrc/backends/backend.cpp", "catlass_ep/_cli/ascend.py", "catlass_ep/__init__.py"}
