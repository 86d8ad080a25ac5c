"""ONNX's own cases for the standard ops that we claim, with constant weights and no CPU fallback."""

import warnings

import numpy as np
import onnx
import pytest
from nodes import our_session, run_ours
from onnx.backend.test.case.node import collect_testcases

# For each op, the inputs that are weights and the newest opset whose cases apply.
OPS = {
    "Attention": ((), 24),
    "ConvInteger": ((1, 3), 23),
    "DynamicQuantizeLinear": ((), 23),
    "Gemm": ((1, 2), 29),
    "LayerNormalization": ((1, 2), 23),
    "MatMul": ((1,), 23),
    "MatMulInteger": ((1, 3), 23),
    "RMSNormalization": ((1,), 23),
}

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = [
        case
        for case in collect_testcases()
        if [node.op_type in OPS for node in case.model.graph.node] == [True]
        and case.model.opset_import[0].version <= OPS[case.model.graph.node[0].op_type][1]
        # A Gemm of anything but matrices needs opset 29, which onnxruntime cannot load.
        and (case.model.graph.node[0].op_type != "Gemm" or case.data_sets[0][0][0].ndim == 2)
    ]


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def test_every_op_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_onnx_case(case, isa):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, node, (inputs, outputs) = model.graph, model.graph.node[0], case.data_sets[0]
    feeds = {value.name: array_of(array) for value, array in zip(graph.input, inputs, strict=True)}
    # onnxruntime cannot load the newest opsets, in which ONNX writes its cases for Gemm.
    model.opset_import[0].version, model.ir_version = min(model.opset_import[0].version, 24), 11
    for name in [name for index, name in enumerate(node.input) if index in OPS[node.op_type][0] and name]:
        graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        graph.input.remove(next(value for value in graph.input if value.name == name))
    found = run_ours(our_session(model, {"isa": isa, "strict": 1}), feeds)
    for array, expected in zip(found, map(array_of, outputs), strict=True):
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        # The rule of ONNX's own runner, which allows bfloat16 two steps.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(
            array.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=case.atol
        )
