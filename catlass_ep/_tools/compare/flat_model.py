"""A model as the provider sees it, after onnxruntime's basic optimizations, with its weights on disk."""

from pathlib import Path

import onnx
import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._base.graph_files import load_graph, nested_graphs, nested_nodes
from catlass_ep._provider.session import quiet_session_options
from catlass_ep._tools.subgraphs import DistinctModel, rename_apart
from catlass_ep.custom_ops import DOMAIN


def _our_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in nested_nodes(*model.graph.node) if node.domain == DOMAIN]


class FlatModel:
    def __init__(self, model: DistinctModel, scratch: Path) -> None:
        self.folder = scratch
        # Without this provider, our own nodes would be inlined and half-precision ones wrapped in casts.
        model.open(None, self._saving_options)
        self.proto = onnx.load(scratch / "flat.onnx", load_external_data=False)
        graphs = [self.proto.graph, *nested_graphs(*self.proto.graph.node)]
        for graph in graphs[1:]:
            # onnxruntime 1.25 saves a subgraph's constants twice, and then refuses its own file.
            constants = graph.initializer
            del constants[: len(constants) - len({tensor.name for tensor in constants})]
        # onnxruntime may give the constants that it makes in two branches one name.
        rename_apart(self.proto.graph, lambda graph: [tensor.name for tensor in graph.initializer])
        self._restore_bodies(model.source)
        self.constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self.output_names = [value.name for value in self.proto.graph.output]
        self.input_types: dict[str, onnx.ValueInfoProto] = {
            value.name: value for value in self.proto.graph.input
        }
        declared = [value for graph in graphs for value in [*graph.input, *graph.value_info]]
        shapes = {value.name: value.type.tensor_type.shape.dim for value in declared}
        self.row_lengths = {name: dims[-1].dim_value for name, dims in shapes.items() if dims}

    def _saving_options(self) -> ort.SessionOptions:
        sess_options = quiet_session_options()
        sess_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        sess_options.optimized_model_filepath = str(self.folder / "flat.onnx")
        sess_options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "flat.data"
        )
        sess_options.add_session_config_entry("session.disable_prepacking", "1")
        return sess_options

    def constant(self, name: str) -> Array:
        # to_array fills in the tensor that it is given.
        tensor = onnx.TensorProto()
        tensor.CopyFrom(self.constants[name])
        return onnx.numpy_helper.to_array(tensor, str(self.folder))

    def _restore_bodies(self, source: str | bytes) -> None:
        """onnxruntime drops the functions of ops that it has kernels for, and an old one their overloads."""
        if not (nodes := _our_nodes(self.proto)):
            return
        original = load_graph(source)
        del self.proto.functions[:]
        self.proto.functions.extend(original.functions)
        originals = _our_nodes(original)
        by_output = {node.output[0]: node.overload for node in originals}
        by_name = {node.name: node.overload for node in originals if node.name}
        for node in nodes:
            node.overload = node.overload or by_output.get(node.output[0], by_name.get(node.name, ""))
