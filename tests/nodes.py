"""Runs single nodes through real onnxruntime sessions."""

import os
import re

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import catlass_ep
from catlass_ep._base.arrays import run_session
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops import attach_bodies, pack_4bit
from catlass_ep.custom_ops._formats.format import pack

ORT_VERSION = tuple(map(int, ort.__version__.split(".")[:2]))
RUNS_EXPORTS_WITHOUT_PLUGIN = ORT_VERSION >= (1, 27)


def kernels_of(op_type):
    return next(
        [kernel["name"] for kernel in op["kernels"]] for op in describe()["ops"] if op["type"] == op_type
    )


def quiet_options(**entries):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    # Inside the arena, AddressSanitizer would not see where a tensor ends.
    options.enable_cpu_mem_arena = "ASAN_OPTIONS" not in os.environ
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def our_session(model, options=None, **entries):
    """Creation fails if any node is left to the CPU provider."""
    return catlass_ep.create_session(
        model, options, quiet_options(**{"session.disable_cpu_ep_fallback": "1"}, **entries)
    )


def stock_session(model, optimized=True):
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    if not RUNS_EXPORTS_WITHOUT_PLUGIN:
        proto = onnx.load(model, load_external_data=False) if source is model else model
        if proto.functions:
            pytest.skip("running our exports without the plugin needs onnxruntime 1.27")
    options = quiet_options()
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_on(session, feeds):
    return list(run_session(session, feeds).values())


def run_ours(session, feeds):
    """Also proves that each of our kernels ran."""
    before = {record.output: record.runs for record in node_records(session)}
    outputs = run_on(session, feeds)
    ours = [record for record in node_records(session) if record.kernel]
    assert ours and all(record.runs == before[record.output] + 1 for record in ours)
    return outputs


WEIGHTS = re.compile(r"weight.*|scales.*|zero_points.*|b|b_.*|w|w_.*|values|index|scale|offset")


class OneNode:
    """A model of one of our ops. Arrays are inputs, but weights are constants if `constant` is set."""

    def __init__(self, op, constant=True, **arguments):
        self.op, self.arguments = op, {key: value for key, value in arguments.items() if value is not None}
        arrays = {key: value for key, value in self.arguments.items() if isinstance(value, np.ndarray)}
        values = {}
        for name, array in arrays.items():
            values[name] = ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
            if constant and WEIGHTS.fullmatch(name):
                values[name].const_value = ir.tensor(array, name=name)
        self.feeds = {name: arrays[name] for name, value in values.items() if value.const_value is None}
        self.node = op.node("node", **(self.arguments | values))
        graph = ir.Graph(
            [values[name] for name in self.feeds],
            self.node.outputs,
            nodes=[self.node],
            initializers=[value for value in values.values() if value.const_value is not None],
            name="test",
        )
        model = ir.Model(graph, ir_version=11)
        attach_bodies(model)
        self.model = ir.to_proto(model)

    def reference(self, **changes):
        result = self.op(**(self.arguments | changes))
        return list(result) if isinstance(result, tuple) else [result]

    def run(self, **options):
        session = our_session(self.model, options)
        outputs = run_ours(session, self.feeds)
        (record,) = node_records(session)
        assert record.isa == options.get("isa", record.isa)
        assert record.kernel == options.get(f"kernel.op.{self.op.name}", record.kernel)
        return outputs

    def run_body(self):
        return run_on(stock_session(self.model), self.feeds)


class StockNode:
    """A model of one stock node. `inputs` maps names to arrays, in order; None leaves one out."""

    def __init__(self, op_type, inputs, constants=(), outputs=("y",), opset=23, **attributes):
        domain, _, self.op_type = op_type.rpartition(".")
        names = ["" if array is None else name for name, array in inputs.items()]
        given = {key: value for key, value in attributes.items() if value is not None}
        node = onnx.helper.make_node(self.op_type, names, outputs, "node", domain=domain, **given)
        self.model, self.feeds = make_model(
            [node], inputs, constants, [name for name in outputs if name], opset
        )

    def run(self, **options):
        return run_ours(our_session(self.model, options), self.feeds)

    def run_stock(self):
        return run_on(stock_session(self.model), self.feeds)


def make_model(nodes, arrays, constants, outputs, opset=23):
    """Returns the model and its feeds. onnxruntime infers the outputs' types."""
    arrays = {name: np.asarray(array) for name, array in arrays.items() if array is not None}
    feeds = {name: array for name, array in arrays.items() if name not in constants}
    helper = onnx.helper
    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for n, a in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name in constants],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11), feeds


def step_of(dtype):
    """One rounding to a 16-bit type, or an fp32 sum of a few hundred terms."""
    return {"float16": 2**-10, "bfloat16": 2**-7}.get(np.dtype(dtype).name, 1e-5)


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def random_weight(
    rng, n, k, form, block_size=32, per_channel=False, zero_points=False, scale_type=np.float16
):
    """`form` is 4, 8, the name of a narrow float scheme, or a float type."""
    if form in ("fp8", "mxfp8", "mxfp4"):
        blocks = -(-k // block_size)
        levels, shape = normal(rng, n, blocks, block_size) * 2, (n, 1 if per_channel else blocks)
        return {
            "weight": pack_4bit(levels, "e2m1")
            if form == "mxfp4"
            else levels.astype(ml_dtypes.float8_e4m3fn),
            "scales": normal(rng, *shape, dtype=scale_type)
            if form == "fp8"
            else rng.integers(122, 127, shape, np.uint8),
        }
    if form not in (4, 8):
        return {"weight": normal(rng, n, k, dtype=form)}
    blocks = -(-k // block_size)
    columns = 1 if per_channel else blocks
    weight = {
        "weight": pack(rng.integers(0, 1 << form, (n, blocks, block_size)), form),
        "scales": (normal(rng, n, columns) / (1 << (form - 1))).astype(scale_type),
    }
    if zero_points == "floats":
        weight["zero_points"] = rng.random((n, columns), np.float32) * (1 << form)
    elif zero_points:
        weight["zero_points"] = pack(rng.integers(0, 1 << form, (n, columns)), form)
    return weight


def assert_close(found, expected, tolerance):
    """With the same shape and NaNs, and within `tolerance` of the size of each element's row and column."""
    assert found.shape == expected.shape
    found, expected = (np.atleast_2d(array.astype(np.float64)) for array in (found, expected))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    sizes = np.where(finite, np.abs(expected), 0)
    scale = np.minimum(_sizes_along(sizes, -1), _sizes_along(sizes, tuple(range(sizes.ndim - 1))))
    errors = np.abs(found[finite] - expected[finite]) / scale[finite]
    assert (errors <= tolerance).all(), (
        f"off by {errors.max():.2g} of the scale, where {tolerance:.2g} is allowed"
    )


def _sizes_along(sizes, axes):
    """The largest of each row or column. A small one may be left of larger terms, so it gets a floor."""
    largest = sizes.max(axis=axes, keepdims=True, initial=0)
    if sizes.size < 8 * largest.size or not largest.any():
        # So few elements say little of the terms' size.
        return np.full(largest.shape, sizes.max(initial=1.0))
    return np.maximum(largest, np.median(largest[largest > 0]))


def tensor_of(array):
    from catlass_ep.torch._ops import tensor_of as sharing

    return sharing(np.array(array, order="C"))
