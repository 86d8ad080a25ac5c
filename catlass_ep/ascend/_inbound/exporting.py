"""Turns the torch_npu calls of a traced program into calls of our ops."""

import copy
from typing import Any

import onnx_ir as ir
import torch

from catlass_ep.ascend._inbound import lowering_of
from catlass_ep.ascend._inbound.attention import ASSERTION


class _OnOurKernels(torch.fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        is_npu = getattr(target, "namespace", "") == "npu"
        return (lowering_of(target) if is_npu else target)(*args, **kwargs)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Copies, since a module may write to its buffers."""
        return copy.deepcopy(super().get_attr(target, args, kwargs))


def lowered(program: Any, npu_ops: list[Any], arguments: tuple[Any, ...]) -> Any:
    """It first runs the example, since a trace cannot see that a mask or a list of groups is wrong."""
    interpreter = _OnOurKernels(program.module())
    interpreter.extra_traceback = False
    interpreter.run(*copy.deepcopy(arguments))
    return program.run_decompositions({op: lowering_of(op) for op in npu_ops})


def name_assertions(graph: ir.Graph) -> None:
    """onnxruntime's error shows only the name of the node that has failed."""
    for node in graph.all_nodes():
        if message := node.metadata_props.get(ASSERTION):
            node.name = f"{message} ({node.name})"
