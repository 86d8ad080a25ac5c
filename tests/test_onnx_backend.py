"""ONNX's own node tests for the standard ops that we claim, with weights as initializers and no CPU fallback."""

import warnings

import numpy as np
import onnx
import pytest
from nodes import our_session, run_on, run_ours
from onnx.backend.test.case.node import collect_testcases

from catlass_ep import explain

# For each op, the inputs that are weights and the newest opset whose version of it we run.
OPS = {
    "Attention": ((), 24),
    "Gemm": ((1, 2), 23),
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
    ]


def array_of(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def expected_reason(node, arrays):
    """The uses that docs/existing-models.md lists as left to the CPU provider."""
    if node.op_type == "MatMul" and arrays[node.input[1]].ndim != 2:
        return "the weight is not a matrix"
    if node.op_type == "Attention":
        if any(node.input[6:]):
            return "input nonpad_kv_seqlen is not supported"
        if any(node.output[3:]):
            return "output qk_matmul_output is not supported"
    return ""


def test_every_op_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == set(OPS)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_onnx_case(case, isa):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, node, (inputs, outputs) = model.graph, model.graph.node[0], case.data_sets[0]
    feeds = {value.name: array_of(array) for value, array in zip(graph.input, inputs, strict=True)}
    reason = expected_reason(node, feeds)
    for name in [name for index, name in enumerate(node.input) if index in OPS[node.op_type][0] and name]:
        graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        graph.input.remove(next(value for value in graph.input if value.name == name))
    if reason:
        # Under strict, the reason comes before the CPU provider's own opinion of the node.
        with pytest.raises(ValueError, match=reason):
            explain(model, {"strict": 1})
        return
    found = run_on(our_session(model, {"isa": isa, "strict": 1}), feeds, run_ours)
    for array, expected in zip(found, map(array_of, outputs), strict=True):
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        # The rule of ONNX's own runner, which allows bfloat16 two steps.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(
            array.astype(np.float64), expected.astype(np.float64), rtol=rtol, atol=case.atol
        )
