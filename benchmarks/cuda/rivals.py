"""Times our sessions and PyTorch's CUDA graphs in turns, each from the host and until the GPU is idle."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

import catlass_ep
from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._provider.gpu import empty_on_gpu
from catlass_ep._provider.session import quiet_session_options
from catlass_ep.custom_ops import attach_bodies
from catlass_ep.custom_ops._definition import IR_VERSION, Op

Run = Callable[[], object]

_TURNS = 9
_TURN_SECONDS = 0.03
_READ_BY_HOST = ("q_lens", "kv_lens", "block_table")


def our_run(op: Op, calls: Sequence[Mapping[str, Any]], constants: Sequence[str] = ()) -> Run:
    """One session with a node for each call. Its tensors stay on the GPU, and a cache is updated in place."""
    values: dict[int, ir.Value] = {}
    feeds: dict[str, ort.OrtValue] = {}

    def value_of(port: str, array: Array) -> ir.Value:
        if id(array) not in values:
            name = f"{port}_{len(values)}"
            values[id(array)] = ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
            if port in constants:
                values[id(array)].const_value = ir.tensor(array, name=name)
            else:
                feeds[name] = ort_value(array) if port in _READ_BY_HOST else _on_gpu(array)
        return values[id(array)]

    nodes = [
        op.node(
            f"node{index}", **{k: value_of(k, x) if isinstance(x, np.ndarray) else x for k, x in call.items()}
        )
        for index, call in enumerate(calls)
    ]
    graph = ir.Graph(
        [value for value in values.values() if value.const_value is None],
        [output for node in nodes for output in node.outputs],
        nodes=nodes,
        initializers=[value for value in values.values() if value.const_value is not None],
        name="benchmark",
    )
    model = ir.Model(graph, ir_version=IR_VERSION)
    attach_bodies(model)
    sess_options = quiet_session_options()
    # Equal nodes would be merged.
    sess_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = catlass_ep.create_session(ir.to_proto(model), {"backend": "cuda", "strict": 1}, sess_options)
    binding = session.io_binding()
    for name, feed in feeds.items():
        binding.bind_ortvalue_input(name, feed)
    for node in nodes:
        y: Any = node.outputs[0]
        binding.bind_ortvalue_output(y.name, empty_on_gpu(y.shape.numpy(), y.dtype.numpy()))
        for past, present in zip(node.inputs[1:], node.outputs[1:], strict=False):
            binding.bind_ortvalue_output(present.name, feeds[str(past and past.name)])
    return lambda: session.run_with_iobinding(binding) or feeds


def _on_gpu(array: Array) -> ort.OrtValue:
    value = empty_on_gpu(array.shape, array.dtype)
    ort.copy_tensors([ort_value(array)], [value])
    return value


def torch_run(work: Run) -> Run:
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()

    def run() -> object:
        graph.replay()
        torch.cuda.synchronize()
        # The graph holds no reference to its tensors.
        return results, work

    return run


def seconds_in_turns(runs: Mapping[str, Run], calls_in_run: int = 1) -> dict[str, float]:
    """The median for one call."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_TURNS):
        for name, run in runs.items():
            marks = [time.perf_counter()]
            while len(marks) < 4 or marks[-1] - marks[0] < _TURN_SECONDS:
                run()
                marks.append(time.perf_counter())
            seconds[name].append(float(np.median(np.diff(marks)[1:])))
    return {name: statistics.median(own) / calls_in_run for name, own in seconds.items()}
