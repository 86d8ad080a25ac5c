"""Runs a graph in the middle of an export, with every intermediate in fp32."""

import copy
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from catlass_ep._base.arrays import run_session
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._base.files import scratch_folder
from catlass_ep._provider.inlining import name_bodies_apart
from catlass_ep._provider.session import create_session, quiet_session_options
from catlass_ep.custom_ops import DOMAIN, OPS
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.weights import all_weights
from catlass_ep.export._output.store import ModelStore

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def interpret(
    model: ir.Model, feeds: dict[str, Array], scratch: Path, our_kernels: bool, every_tensor: bool
) -> dict[str, Array]:
    """The outputs in their order, and then any other tensors, by name."""
    model = model.clone()
    # In a decoder with latent attention, half precision is the cache's choice and not the ops'.
    is_decoder = any(node.op_type == "LatentAppend" for node in model.graph)
    if is_decoder or not any(map(_rounds_by_definition, model.graph.all_nodes())):
        _widen(model)
        feeds = {name: x.astype(np.float32) if "float16" in x.dtype.name else x for name, x in feeds.items()}
    if every_tensor:
        inner = (value for node in model.graph for value in node.outputs if value.uses())
        model.graph.outputs.extend(
            [v for v in inner if isinstance(v.type, ir.TensorType) and not v.is_graph_output()]
        )
    sess_options = quiet_session_options()
    sess_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    with scratch_folder(scratch) as folder, plain_ort_errors("onnxruntime"):
        path = folder / "model.onnx"
        with ModelStore(path) as store:
            store.save(model)
        if our_kernels:
            session = create_session(path, {"compute": "fp32"}, sess_options)
        else:
            stored = onnx.load(path, load_external_data=False)
            name_bodies_apart(stored)
            path.write_bytes(stored.SerializeToString())
            session = ort.InferenceSession(path, sess_options, ["CPUExecutionProvider"])
        results = run_session(session, feeds)
        del session  # it maps the files
        return results


def _rounds_by_definition(node: ir.Node) -> bool:
    """Whether it is one of our ops whose types are part of its mathematics."""
    return (
        node.domain == DOMAIN
        and "float16" in OPS[node.op_type].inputs[0].types + OPS[node.op_type].outputs[0].types
    )


def _widen(model: ir.Model) -> None:
    """Half precision rounds at every node, by more than a faulty pass might change."""

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.LazyTensor(
            lambda: ir.Tensor(tensor.numpy().astype(np.float32)),
            ir.DataType.FLOAT,
            ir.Shape(tensor.shape.numpy()),
            name=tensor.name,
        )

    kept = set(all_weights(model.graph))
    for graph in model.graphs():
        for value in [
            *graph.inputs,
            *graph.initializers.values(),
            *(v for node in graph for v in node.outputs),
        ]:
            if value.dtype in _HALVES and value not in kept:
                # A clone shares its types with the original.
                value.type = copy.deepcopy(value.type)
                value.dtype = ir.DataType.FLOAT
                if value.const_value is not None:
                    value.const_value = widened(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype") and attribute.value in _HALVES:
                    node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _HALVES:
                    node.attributes[name] = ir.AttrTensor(name, widened(attribute.value))
