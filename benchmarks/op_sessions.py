"""Sessions of one op or a few, as functions to time."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

import catlass_ep
from catlass_ep import custom_ops as ops
from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._provider.session import quiet_session_options
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import IR_VERSION, Op

Run = Callable[[], Any]

THREADS = 2
OPTIONS: dict[str, Any] = {"threads": THREADS}
_WEIGHTS = (
    "b",
    "b_scale",
    "b_real",
    "b_imag",
    "w",
    "w_uv",
    "w_o",
    "values",
    "index",
    "scale",
    "weight",
    "scales",
    "weight_2",
    "scales_2",
)
_random = np.random.default_rng(0)


def normal(*shape: int, dtype: Any = np.float32) -> Array:
    return _random.standard_normal(shape, np.float32).astype(dtype)


def wide(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32))


def _runner(
    nodes: list[ir.Node],
    arrays: dict[ir.Value, Array],
    options: dict[str, Any] | None,
    outputs: Sequence[ir.Value],
) -> Run:
    """Without options, it runs on the CPU provider."""
    inputs = [value for value in arrays if value.const_value is None]
    constants = [value for value in arrays if value not in inputs]
    model = ir.Model(
        ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=constants,
            name="row",
        ),
        ir_version=IR_VERSION,
    )
    ops.attach_bodies(model)
    source, sess_options = ir.to_proto(model).SerializeToString(), quiet_session_options()
    sess_options.intra_op_num_threads = THREADS
    if options is not None:
        session = catlass_ep.create_session(source, OPTIONS | options, sess_options)
    else:
        session = ort.InferenceSession(source, sess_options, ["CPUExecutionProvider"])
    feeds = {value.name: ort_value(arrays[value]) for value in inputs}
    return lambda: arrays and session.run_with_ort_values(None, feeds)


def _values(
    arguments: dict[str, Any], suffix: str = "", weights: Sequence[str] = _WEIGHTS
) -> dict[str, ir.Value]:
    return {
        name: ir.val(
            name + suffix,
            ir.DataType.from_numpy(x.dtype),
            x.shape,
            const_value=ir.tensor(x) if name in weights else None,
        )
        for name, x in arguments.items()
        if isinstance(x, np.ndarray)
    }


def node(op: Op, ours: bool = True, copies: int = 1, /, **arguments: Any) -> Run:
    """Weights are constants. The CPU provider runs the function body, with its constant parts folded."""
    nodes, shared = [], _values(arguments)
    arrays: dict[ir.Value, Array] = {}
    for index in range(copies):
        # Equal weights would be held once, and so stay in the cache.
        rolled = {name: np.roll(arguments[name], index, 0) for name in shared if name in _WEIGHTS}
        values = shared | _values(rolled, str(index))
        arrays |= {value: (arguments | rolled)[name] for name, value in values.items()}
        nodes.append(op.node(f"node{index}", **(arguments | values)))
    return _runner(nodes, arrays, {} if ours else None, [y for own in nodes for y in own.outputs])


def with_kernel(op: Op, kernel: str, has_constants: bool, arguments: dict[str, Any]) -> Run:
    values = _values(arguments, weights=_WEIGHTS if has_constants else ())
    only, options = op.node("node", **(arguments | values)), {f"kernel.op.{op.name}": kernel, "pool": "own"}
    return _runner([only], {value: arguments[name] for name, value in values.items()}, options, only.outputs)


def stock(build: Callable[..., object], **arrays: Array) -> Run:
    g, values = Builder(), _values(arrays)
    build(g, *values.values())
    return _runner(
        g.nodes, {value: arrays[name] for name, value in values.items()}, None, g.nodes[-1].outputs
    )


def chain(steps: Sequence[tuple[Op | None, dict[str, Any]]], used: int = 1, **options: Any) -> Run:
    """An argument (step, output) stands for an earlier result, and the op None for a Reshape.

    The last step's first outputs, as many as `used`, are the graph's.
    """
    nodes: list[ir.Node] = []
    arrays: dict[ir.Value, Array] = {}
    for index, (op, arguments) in enumerate(steps):
        values = _values(arguments, str(index))
        arrays |= {value: arguments[name] for name, value in values.items()}
        values |= {name: nodes[x[0]].outputs[x[1]] for name, x in arguments.items() if isinstance(x, tuple)}
        if op:
            nodes.append(op.node(f"step{index}", **(arguments | values)))
            continue
        sizes = np.array(arguments["shape"])
        shape = ir.val(f"shape{index}", ir.DataType.INT64, sizes.shape, const_value=ir.tensor(sizes))
        arrays[shape], result = sizes, ir.val(f"reshaped{index}", values["x"].dtype, sizes.tolist())
        nodes.append(ir.node("Reshape", [values["x"], shape], outputs=[result]))
    return _runner(nodes, arrays, options, nodes[-1].outputs[:used])
