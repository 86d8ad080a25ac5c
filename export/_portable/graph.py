"""The pass that replaces each of our nodes by stock ones."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import Sequential, common

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops import DOMAIN, OPS
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Site
from catlass_ep.export._graph.padded import unpaddable_node
from catlass_ep.export._portable import attention, experts, linear, norms

# The newest opset for which the providers of GPUs and browsers have all common kernels.
_OPSETS = {"": 21, "com.microsoft": 1}
_IR_VERSION = 10
_CHECKS = {
    "QuantLinear": [linear.why_not],
    "QuantEmbedding": [linear.why_not],
    "ExpertLinear": [linear.why_not, experts.why_not],
    "PagedAttention": [attention.why_not],
}

Emitter = Callable[[Builder, Site], Sequence[ir.Value]]


def check_portable(paged: ir.Graph, model_name: str) -> None:
    """Refuses a model that has no fast form in stock ops. It is asked before the long work of quantizing."""
    if node := unpaddable_node(paged):
        raise _refusal(model_name, node, "has no stock op with a cache of that kind")
    for node in paged:
        for why_not in _CHECKS.get(node.op_type, ()):
            if reason := why_not(OPS[node.op_type].site(node)):
                raise _refusal(model_name, node, reason)


def make_portable(padded: ir.Model, context: int) -> None:
    """Ops for which onnxruntime has a fused kernel become that. The others become their function bodies."""
    graph = padded.graph
    attentions = attention.Attentions(context)
    emitters: dict[str, Emitter] = {
        "QuantLinear": linear.emit_linear,
        "QuantEmbedding": linear.emit_embedding,
        "ExpertLinear": experts.emit_mixture,
        "RmsNorm": norms.emit_rms_norm,
        "HeadNorm": norms.emit_head_norm,
        "CachedAttention": attentions.emit_cached,
        "SharedAttention": attentions.emit_shared,
    }
    ours = [node for node in graph if node.domain == DOMAIN]
    for node in ours:
        if not experts.is_inner(node):
            _replace(node, emitters.get(node.op_type, OPS[node.op_type].emit_body))
    norms.fuse_residuals(graph)
    graph.opset_imports.update(_OPSETS)
    padded.ir_version = _IR_VERSION
    tidy = Sequential(
        common.RemoveUnusedNodesPass(),
        common.CommonSubexpressionEliminationPass(),
        common.LiftConstantsToInitializersPass(size_limit=0),
        common.NameFixPass(),
    )
    tidy(padded)


def _replace(node: ir.Node, emit: Emitter) -> None:
    assert node.graph is not None
    g = Builder()
    results = emit(g, OPS[node.op_type].site(node))
    for number, new in enumerate(g.nodes):
        new.name = new.name or f"{node.name}/{number}_{new.op_type}"
        for index, value in enumerate(new.outputs):
            value.name = f"{node.name}/{number}.{index}"
    old = list(node.outputs)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], g.nodes, old, results[: len(old)])


def _refusal(model_name: str, node: ir.Node, reason: str) -> InputError:
    return InputError(
        f"{model_name} cannot be portable: for {node.op_type} '{node.name}', onnxruntime {reason}"
    )
