"""Runs single nodes through real onnxruntime sessions."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

import catlass_ep
from catlass_ep._plugin import describe
from catlass_ep._session import node_records
from catlass_ep.custom_ops import attach_bodies
from catlass_ep.custom_ops._weights import pack


def kernels_of(op_type):
    return [kernel["name"] for op in describe()["ops"] if op["type"] == op_type for kernel in op["kernels"]]


def quiet_options(**entries):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def our_session(model, options=None, **entries):
    """Creation fails if any node is left to the CPU provider."""
    return catlass_ep.create_session(
        model, options, quiet_options(**{"session.disable_cpu_ep_fallback": "1"}, **entries)
    )


def stock_session(model):
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    return ort.InferenceSession(source, quiet_options(), providers=["CPUExecutionProvider"])


def run_ours(session, feeds):
    """Also proves that each of our kernels ran."""
    before = {record.output: record.runs for record in node_records(session)}
    outputs = session.run(None, feeds)
    ours = [record for record in node_records(session) if record.kernel]
    assert ours and all(record.runs == before[record.output] + 1 for record in ours)
    return outputs


class OneNode:
    """A model of one of our ops. Arrays are inputs, and constants if they are weights and `constant` is set."""

    def __init__(self, op, constant=True, **arguments):
        self.op, self.arguments = op, {key: value for key, value in arguments.items() if value is not None}
        arrays = {key: value for key, value in self.arguments.items() if isinstance(value, np.ndarray)}
        values = {}
        for name, array in arrays.items():
            values[name] = ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
            # onnxruntime cannot be fed bfloat16 from NumPy.
            if (constant or array.dtype.name == "bfloat16") and name.startswith(
                ("weight", "scales", "zero_points")
            ):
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
        return stock_session(self.model).run(None, self.feeds)


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def random_weight(
    rng, n, k, form, block_size=32, per_channel=False, zero_points=False, scale_type=np.float16
):
    """`form` is 4, 8 or a float type."""
    if form not in (4, 8):
        return {"weight": normal(rng, n, k, dtype=form)}
    blocks = -(-k // block_size)
    columns = 1 if per_channel else blocks
    weight = {
        "weight": pack(rng.integers(0, 1 << form, (n, blocks, block_size)), form),
        "scales": (normal(rng, n, columns) / (1 << (form - 1))).astype(scale_type),
    }
    if zero_points:
        weight["zero_points"] = pack(rng.integers(0, 1 << form, (n, columns)), form)
    return weight


def assert_close(found, expected, tolerance):
    """Within `tolerance` of the largest expected magnitude, with the same shape and NaNs."""
    assert found.shape == expected.shape
    expected = expected.astype(np.float64)
    scale = np.abs(np.nan_to_num(expected)).max(initial=1.0)
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=0, atol=tolerance * scale)
