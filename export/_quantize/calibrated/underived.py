"""Runs a node whose derivative calibration does not know, in onnxruntime, one sequence at a time."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import run_session
from catlass_ep._provider.session import create_session, quiet_session_options
from catlass_ep.custom_ops import attach_bodies
from catlass_ep.custom_ops._definition import IR_VERSION, Array
from catlass_ep.export._graph.builder import plain_dims
from catlass_ep.export._graph.feeds import example_feeds


class UnderivedNode:
    """Calibration's arrays are [sequences, ...]. That axis takes the place of a graph's batch axis."""

    def __init__(self, node: ir.Node, activations: Mapping[str, ir.Value]) -> None:
        assert node.graph is not None
        self._graph, self._outputs = node.graph, node.outputs
        # Nodes that depend only on the graph's inputs, such as those that read the mask, come along.
        cut = ir.convenience.extract(node.graph, [*activations.values(), *node.graph.inputs], node.outputs)
        model = ir.Model(cut, ir_version=IR_VERSION)
        attach_bodies(model)
        self._session = create_session(ir.to_proto(model), {"compute": "fp32"}, quiet_session_options())

    def __call__(self, arrays: Mapping[ir.Value, Array], tokens: int) -> dict[ir.Value, Array]:
        others, runs = example_feeds(self._graph, 1, tokens), []
        for rows in zip(*arrays.values(), strict=True):
            own = {
                str(v.name): x[None] if _has_batch(v) else np.asarray(x)
                for v, x in zip(arrays, rows, strict=True)
            }
            runs.append(run_session(self._session, others | own))
        return {
            value: (np.concatenate if _has_batch(value) else np.stack)([run[str(value.name)] for run in runs])
            for value in self._outputs
        }


def _has_batch(value: ir.Value) -> bool:
    return plain_dims(value)[:1] == ["batch_size"]
