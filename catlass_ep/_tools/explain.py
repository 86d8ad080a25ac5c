"""What runs each node, and why."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep._engine.runners import why_no_plan, with_default_pool
from catlass_ep._provider.library import get_ep_name
from catlass_ep._provider.options import Options, checked_options
from catlass_ep._provider.records import NodeRecord
from catlass_ep._provider.session import node_records, open_session, quiet_session_options

CPU_PROVIDER = "CPUExecutionProvider"


@dataclass(frozen=True)
class NodeExplanation:
    """One node. ``kernel``, ``isa`` and ``compute`` are empty on the CPU provider, and ``reason`` on ours."""

    name: str
    op_type: str
    provider: str
    kernel: str
    isa: str
    compute: str
    packed_bytes: int
    fused_into: str
    reason: str
    note: str = ""  # why the kernel that a rule asks for does not run the node
    weights: str = ""  # its precision; empty if the option `weights` cannot change that
    weights_note: str = ""  # why it keeps its stored precision in spite of that option


class Explanation(list[NodeExplanation]):
    """The nodes of a session. ``step_plan`` says whether LLM runs its decode steps as a step plan."""

    def __init__(self, session: ort.InferenceSession) -> None:
        super().__init__(map(_explain_node, node_records(session)))
        self.step_plan_reason = why_no_plan(session)  # empty if there is one
        self.step_plan = not self.step_plan_reason


def explain(model: Any, options: Options | None = None) -> Explanation:
    """Opens a model (or a decoder's folder) and tells what runs each node, in the graph's order.

    The nodes are those that are left after onnxruntime's basic optimizations, such as constant folding.
    Those in branches, in loops and in fused groups are listed one by one. Those of a vision graph come last.
    """
    # These load onnx, which running a model does not need.
    from catlass_ep._tools.decoders import find_model
    from catlass_ep._tools.subgraphs import DistinctModel
    from catlass_ep._tools.vision_graphs import vision_graph_of

    vision = None
    if isinstance(model, str | os.PathLike):
        model = find_model(Path(model))[0]
        options = with_default_pool(model, checked_options(options))
        vision = vision_graph_of(model)
    nodes = Explanation(DistinctModel(model).open(options, quiet_session_options))
    if vision:
        # The rules were checked for both graphs as the decoder opened.
        nodes += Explanation(open_session(vision.path, options, quiet_session_options()))
    return nodes


def _provider_of(node: NodeRecord) -> str:
    return get_ep_name() if node.fused_into or node.kernel else CPU_PROVIDER


def _explain_node(node: NodeRecord) -> NodeExplanation:
    return NodeExplanation(
        name=node.label,
        op_type=node.op_type,
        provider=_provider_of(node),
        kernel=node.kernel,
        isa=node.isa,
        compute=node.compute,
        packed_bytes=node.packed_bytes,
        fused_into=node.fused_into,
        reason=node.reason,
        note=node.note,
        weights=node.weights,
        weights_note=node.weights_note,
    )
