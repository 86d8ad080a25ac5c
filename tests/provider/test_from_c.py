"""The plugin in a C program, with no Python."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from layer_graphs import relative_error
from nodes import OneNode, StockNode, assert_close, normal, random_weight

import catlass_ep
from catlass_ep import custom_ops as ops

TESTS = Path(__file__).parents[1]


@pytest.fixture
def run_in_c(tmp_path):
    headers = TESTS.parent / "csrc" / "third_party" / "onnxruntime"
    flags = ["-std=c11", "-Wall", "-Werror", f"-isystem{headers}"]
    subprocess.run(["cc", *flags, TESTS / "load_plugin.c", "-o", tmp_path / "program", "-ldl"], check=True)
    (runtime,) = (Path(ort.__file__).parent / "capi").glob("libonnxruntime.so.*")

    def run(case, constant, *options):
        case.model.graph.initializer.append(onnx.numpy_helper.from_array(case.feeds[constant], constant))
        del case.model.graph.input[1]
        onnx.save(case.model, tmp_path / "model.onnx")
        command = [tmp_path / "program", runtime, catlass_ep.get_library_path(), tmp_path / "model.onnx"]
        return np.array([subprocess.check_output([*command, *options]).split()], float)

    return run


def test_our_kernel(rng, run_in_c):
    x = np.arange(32, dtype=np.float32)[None]
    case = OneNode(ops.quant_linear, x=x, k=32, bias=normal(rng, 4), **random_weight(rng, 4, 32, 4))
    found = run_in_c(case, "bias", "kernel.op.QuantLinear", "gemv", "threads", "2")
    assert_close(found, case.reference()[0], 1e-6)


def test_the_option_weights(rng, run_in_c):
    inputs = {"x": np.arange(32, dtype=np.float32)[None], "w": normal(rng, 32, 4)}
    case = StockNode("MatMul", inputs, outputs=["node.y"])
    found = run_in_c(case, "w", "weights", "int8", "threads", "2")
    assert 1e-3 < relative_error(found, inputs["x"] @ inputs["w"]) < 0.03


def test_a_users_kernel(rng, run_in_c, tmp_path):
    flags = ["-shared", "-fPIC", f"-I{catlass_ep.get_include()}"]
    subprocess.run(["cc", *flags, TESTS / "kernel_library.c", "-o", tmp_path / "own.so"], check=True)
    case = OneNode(ops.gated_activation, gate=normal(rng, 1, 32), up=normal(rng, 1, 32))
    case.model.graph.input[0].name = case.model.graph.node[0].input[0] = "x"
    found = run_in_c(case, "up", "kernel_library", tmp_path / "own.so", "kernel.op.GatedActivation", "sevens")
    assert found.tolist() == [[7] * 4]
