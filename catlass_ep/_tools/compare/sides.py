"""The ways to run a model or a piece of it."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime as ort

from catlass_ep._base.cache import WEIGHTS_FOLDER_KEY
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._base.graph_files import nested_nodes
from catlass_ep._provider.inlining import name_bodies_apart
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import open_session, quiet_session_options

# The starts of the keys that can set a node's precision.
_PRECISION_KEYS = ("weights", "tuning_file")


def sleepy_session_options() -> ort.SessionOptions:
    """For sessions that take turns: none may spin, or keep memory, while another runs."""
    sess_options = quiet_session_options()
    sess_options.enable_cpu_mem_arena = False
    sess_options.enable_mem_pattern = False
    sess_options.add_session_config_entry("session.force_spinning_stop", "1")
    return sess_options


def basic_session_options() -> ort.SessionOptions:
    """Without onnxruntime's further optimizations, a whole model computes just what its pieces do."""
    sess_options = sleepy_session_options()
    sess_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    return sess_options


@dataclass(frozen=True)
class Side:
    title: str
    options: dict[str, str] | None  # of this provider; None for the CPU provider alone
    weights_folder: Path

    def open(self, model: onnx.ModelProto) -> ort.InferenceSession:
        sess_options = sleepy_session_options()
        sess_options.add_session_config_entry(WEIGHTS_FOLDER_KEY, str(self.weights_folder))
        # The model has had its basic optimizations. The others would give the CPU provider int8 activations.
        sess_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.options is not None:
            return open_session(model, self.options, sess_options)
        with plain_ort_errors(self.title):
            return ort.InferenceSession(_in_full_precision(model), sess_options, ["CPUExecutionProvider"])

    def without_rules(self) -> "Side":
        """With the default kernels, and with the stored weights, which are what a user's kernel gets."""
        options = (self.options or {}).items()
        kept = {key: value for key, value in options if not key.startswith(("kernel.", *_PRECISION_KEYS))}
        return Side(self.title, kept, self.weights_folder)

    def referee(self) -> "Side":
        """The float64 kernels, which round nothing."""
        return self._reference({"compute": "fp32"})

    def rounding_referee(self, fp16_attention: bool) -> "Side":
        """The float64 kernels, rounding their inputs and their weights as this side's kernels promise to."""
        deciding = ("compute", "fuse", "isa", *_PRECISION_KEYS)
        options = {key: value for key, value in (self.options or {}).items() if key.startswith(deciding)}
        if fp16_attention:
            options["_fp16_attention"] = "1"
        return self._reference(options)

    def _reference(self, options: dict[str, str]) -> "Side":
        rules = {f"kernel.op.{op['type']}": "reference" for op in describe()["ops"]}
        return Side("the float64 reference", options | rules, self.weights_folder)


def _in_full_precision(model: onnx.ModelProto) -> bytes:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for node in nested_nodes(*copy.graph.node):
        for attribute in node.attribute:
            if node.op_type in ("MatMulNBits", "QMoE") and attribute.name == "accuracy_level":
                attribute.i = 0
    name_bodies_apart(copy)
    return bytes(copy.SerializeToString())
