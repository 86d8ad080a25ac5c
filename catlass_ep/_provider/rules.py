"""Refuses a rule or a tuning file that has no effect. Its author would take our default for their choice."""

import difflib
from collections.abc import Mapping, Sequence

from catlass_ep import _native
from catlass_ep._base.errors import InputError
from catlass_ep._provider.options import INLINED_MARK, tuned_nodes, tuned_signatures
from catlass_ep._provider.records import TAKEN_AWAY, NodeRecord

_NODE_RULE = "kernel.node."
_OP_RULE = "kernel.op."
_WEIGHTS_NODE_RULE = "weights.node."
_WEIGHTS_OP_RULE = "weights.op."
_LISTING = "`catlass-ep explain --nodes` lists the nodes that remain after onnxruntime's basic optimizations"


def check_rules(options: Mapping[str, str], nodes: Sequence[NodeRecord], label: str) -> None:
    for key, value in options.items():
        if key.startswith((_NODE_RULE, _WEIGHTS_NODE_RULE)):
            _check_pattern_matches(key, nodes, label)
        elif key.startswith((_OP_RULE, _WEIGHTS_OP_RULE)) and value != "cpu_ep":
            _check_op_occurs(key, value, nodes, label)
    # The records also know the rules that came as session config entries.
    for key in sorted({node.rule for node in nodes if node.asked not in ("", "cpu_ep")}):
        _check_obeyed(key, nodes, label)
    for key in sorted({node.weights_rule for node in nodes if node.weights_asked != "stored"}):
        _check_rounds(key, nodes, label)
    if "tuning_file" in options:
        _check_tuning_fits(options, nodes, label)


def _check_pattern_matches(key: str, nodes: Sequence[NodeRecord], label: str) -> None:
    pattern = key.split(".", 2)[2]
    names = [node.name.partition(INLINED_MARK)[0] for node in nodes]
    if key.startswith(_WEIGHTS_NODE_RULE):
        names += [node.output for node in nodes if not node.name]
    if not any(_native.rule_for({_NODE_RULE + pattern: "basic"}, "", name) for name in names):
        near = difflib.get_close_matches(pattern, names, n=1)
        hint = f"did you mean '{near[0]}'?" if near else _LISTING
        raise InputError(f"option {key} matches no node of {label}; {hint}")


def _check_op_occurs(key: str, kernel: str, nodes: Sequence[NodeRecord], label: str) -> None:
    op_type = key.split(".", 2)[2]
    if any(node.op_type == op_type and INLINED_MARK not in node.name for node in nodes):
        return
    hint = _LISTING
    paged = [node for node in nodes if node.op_type == "PagedAttention"]
    if op_type == "CachedAttention" and paged:
        # The plugin passes this rule on to PagedAttention, unless that op lacks the kernel or has a rule.
        if any(node.asked == kernel for node in paged):
            return
        hint = "give a kernel for this graph's PagedAttention, or name model.onnx in place of its folder"
    raise InputError(f"option {key} matches no node of {label}; {hint}")


def _check_obeyed(key: str, nodes: Sequence[NodeRecord], label: str) -> None:
    """A kernel may decline some of a rule's nodes, but not all, and none may be taken from it."""
    ruled = [node for node in nodes if node.rule == key]
    if lost := [node for node in ruled if node.reason == TAKEN_AWAY]:
        raise InputError(
            f"option {key} cannot be obeyed for '{lost[0].label}' in {label}, since "
            f"{TAKEN_AWAY}; set the session's graph_optimization_level to ORT_ENABLE_BASIC"
        )
    kernels = {node.label: node.kernel for node in nodes}
    if not any(node.asked in (node.kernel, kernels.get(node.fused_into)) for node in ruled):
        node = max(ruled, key=lambda node: bool(node.note))
        why = node.note or (f"it is fused into '{node.fused_into}'" if node.fused_into else node.reason)
        raise InputError(f"option {key} finds no node in {label}. For '{node.label}', {why}")


def _check_rounds(key: str, nodes: Sequence[NodeRecord], label: str) -> None:
    """Some of the nodes for which an option asks for a lower precision must get one."""
    ruled = [node for node in nodes if node.weights_rule == key and node.weights_asked != "stored"]
    if any(node.is_rounded for node in ruled):
        return
    products = [node for node in ruled if node.op_type in ("MatMul", "Gemm", "Conv") and node.reason]
    node = next((node for node in ruled if node.weights_note), (products or ruled)[0])
    why = node.weights_note or (node.reason if products else "there is no constant weight of floats")
    raise InputError(f"option {key} changes no node of {label}. For '{node.label}', {why}")


def _check_tuning_fits(options: Mapping[str, str], nodes: Sequence[NodeRecord], label: str) -> None:
    """A file without a choice is what tune writes when no kernel beats the default."""
    if missing := tuned_nodes(options) - {node.label for node in nodes}:
        raise InputError(
            f"the tuning file {options['tuning_file']} names the node '{min(missing)}', which {label} lacks; "
            "run catlass-ep tune on this model"
        )
    signatures = tuned_signatures(options)
    # A node that a rule sends to the CPU provider has no signature.
    has_all_signatures = all(node.asked != "cpu_ep" for node in nodes)
    if signatures and has_all_signatures and not any(node.signature in signatures for node in nodes):
        raise InputError(
            f"the tuning file {options['tuning_file']} matches no node of {label}; "
            "run catlass-ep tune on this model"
        )
