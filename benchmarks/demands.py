"""What one token of an export asks of the machine, to set beside the machine's measured limits."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import onnx

from catlass_ep._model.folder import open_folder
from catlass_ep._model.graph_names import STATES
from catlass_ep._model.states import DeclaredState

_MATMULS = ("QuantLinear", "ExpertLinear", "MatMulNBits")
# Latent attention multiplies by its weights in these. Their dimensions count weights, not packed codes.
_GENERAL_MATMULS = ("Matmul", "AttentionPost")


def _bytes(dims: Iterable[int], data_type: int) -> int:
    return math.prod(dims) * onnx.helper.tensor_dtype_to_np_dtype(data_type).itemsize


class Demands:
    def __init__(self, folder: Path) -> None:
        self._model = onnx.load(open_folder(folder).model, load_external_data=False)
        self.prefill_operations = 0.0  # of the matmuls alone
        self._weight_bytes = 0.0
        tensors = {tensor.name: tensor for tensor in self._model.graph.initializer}
        top_k = 0
        is_prefilled = True
        for node in self._model.graph.node:
            numbers = {attribute.name: attribute.i for attribute in node.attribute}
            top_k = numbers.get("top_k", top_k)
            # From here on, the graph computes only a prompt's last token.
            if node.name.endswith(".wanted") or "lm_head" in node.name:
                is_prefilled = False
            if node.op_type not in _MATMULS + _GENERAL_MATMULS:
                continue
            used = top_k / numbers["num_experts"] if "num_experts" in numbers else 1
            for tensor in (tensors[name] for name in node.input if name in tensors):
                self._weight_bytes += used * _bytes(tensor.dims, tensor.data_type)
                if not is_prefilled:
                    continue
                if node.op_type in _GENERAL_MATMULS:
                    self.prefill_operations += 2 * math.prod(tensor.dims)
                elif tensor.name == node.input[1] or tensor.name.endswith(".weight"):
                    self.prefill_operations += used * 2 * (numbers.get("k") or numbers["K"]) * tensor.dims[0]

    def decode_bytes(self, context: float) -> float:
        """The weights that a token uses, and the states after ``context`` tokens."""
        metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        declared = [DeclaredState(*fields) for fields in json.loads(metadata.get(STATES, "[]"))]
        windows = {state.past: state.window for state in declared}
        total = self._weight_bytes
        for state in self._model.graph.input:
            if not state.name.startswith("past"):
                continue
            kind = state.type.tensor_type
            size = _bytes((dim.dim_value or 1 for dim in kind.shape.dim), kind.elem_type)
            if state.name.endswith(("key", "value")):
                total += size * min(context, windows.get(state.name) or context)
            else:
                # A recurrent state is read and written.
                total += size * 2
        return total
