"""Show what runs each node of a model, or why a node was left to the CPU provider."""

import argparse
import re
import textwrap
from collections import Counter, defaultdict
from dataclasses import asdict

from catlass_ep import get_ep_name
from catlass_ep._cli.shared import add_workload_arguments, options_of, print_json, print_table, workload_of
from catlass_ep._provider.machine import cpu_name, measure_limits
from catlass_ep._tools.explain import CPU_PROVIDER, Explanation, NodeExplanation, explain
from catlass_ep._tools.profile import PhaseProfile, profile

# Indices of nodes, by the name that stands for them.
Groups = list[tuple[str, list[int]]]

_REPEATS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument("--nodes", action="store_true", help="list every node, ungrouped")
    parser.add_argument("--profile", action="store_true", help="also run the model, and show times and rates")


def run(arguments: argparse.Namespace) -> int:
    options = options_of(arguments)
    profiles: dict[str, PhaseProfile] = {}
    limits: dict[str, float] = {}
    if arguments.profile:
        session, phases = workload_of(arguments).open(options)
        nodes = Explanation(session)
        profiles = profile(session, phases, _REPEATS)
        threads = session.get_session_options().intra_op_num_threads
        del session, phases  # stops the pool, whose spinning would lower the limits
        limits = measure_limits(threads, options.get("isa", "auto"))
    else:
        nodes = explain(arguments.model, options)
    if arguments.json:
        measured = {"limits": limits, "profile": {phase: asdict(p) for phase, p in profiles.items()}}
        plan = {"step_plan": nodes.step_plan, "step_plan_reason": nodes.step_plan_reason}
        print_json({"nodes": [asdict(node) for node in nodes]} | plan | (measured if profiles else {}))
        return 0

    groups = _group(nodes, arguments.nodes)
    _print_ours(nodes, groups)
    _print_others(nodes, arguments.nodes)
    print(
        "\nDecode steps run as a step plan"
        if nodes.step_plan
        else f"\nNo step plan: {nodes.step_plan_reason}"
    )
    if profiles:
        print(
            "\nLimits of {}: {read_gb_per_s:.1f} GB/s, int8 {int8_gop_per_s:.0f} GOP/s, "
            "fp32 {fp32_gflop_per_s:.0f} GOP/s".format(cpu_name(), **limits)
        )
    for phase, measured_phase in profiles.items():
        _print_profile(phase, measured_phase, nodes, groups, limits)
    return 0


def _group(nodes: list[NodeExplanation], apart: bool) -> Groups:
    """Joins our nodes that run alike and whose names differ only in their numbers."""
    groups: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        if node.kernel and node.provider != CPU_PROVIDER:
            pattern = node.name if apart else re.sub(r"(?<![A-Za-z\d])\d+", "*", node.name)
            groups[pattern, node.op_type, node.kernel, node.weights, node.compute, apart and index].append(
                index
            )
    return [
        (str(key[0]) if len(members) > 1 else nodes[members[0]].name, members)
        for key, members in groups.items()
    ]


def _print_ours(nodes: list[NodeExplanation], groups: Groups) -> None:
    ours = [node for node in nodes if node.provider != CPU_PROVIDER]
    isa = next((f" ({node.isa})" for node in ours if node.isa), "")
    print(f"{len(ours)} of {len(nodes)} nodes run on {ours[0].provider if ours else get_ep_name()}{isa}")
    rows = []
    for name, members in groups:
        first = nodes[members[0]]
        packed = sum(nodes[index].packed_bytes for index in members)
        megabytes = f"{packed / 1e6:.1f}" if packed else ""
        rows.append(
            [name, len(members), first.op_type, first.kernel, first.weights, first.compute, megabytes]
        )
    if rows:
        print_table(["nodes", "count", "op", "kernel", "weights", "compute", "packed MB"], rows)
    for text, count in Counter(node.note for node in ours if node.note).items():
        print(f"{count} of those {'keep their' if count > 1 else 'keeps its'} default, since {text}")
    for text, count in Counter(node.weights_note for node in nodes if node.weights_note).items():
        print(f"{count} {'nodes keep their' if count > 1 else 'node keeps its'} stored weights, since {text}")
    if fused := Counter(node.op_type for node in ours if node.fused_into):
        print(f"Fused into those: {_counts(fused)}")


def _print_others(nodes: list[NodeExplanation], apart: bool) -> None:
    others = [node for node in nodes if node.provider == CPU_PROVIDER]
    if not others:
        return
    print(f"\n{len(others)} nodes are left to the CPU provider")
    if apart:
        return print_table(
            ["node", "op", "reason"], ([node.name, node.op_type, node.reason] for node in others)
        )
    by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for node in others:
        by_reason[node.reason][node.op_type] += 1
    for reason, op_types in by_reason.items():
        text = f"{reason}: {_counts(op_types)}"
        print(textwrap.fill(text, 110, initial_indent="  ", subsequent_indent="    "))


def _counts(op_types: Counter[str]) -> str:
    return ", ".join(f"{count} {op_type}" for op_type, count in op_types.most_common())


def _print_profile(
    phase: str, measured: PhaseProfile, nodes: list[NodeExplanation], groups: Groups, limits: dict[str, float]
) -> None:
    def rate(amounts: list[int], members: list[int], seconds: float, limit: float) -> str:
        found = sum(amounts[index] for index in members) / seconds / 1e9 if seconds else 0
        return f"{found:.1f} ({found / limit:.0%})" if found else ""

    def time_cells(seconds: float) -> list[str]:
        return [f"{1e3 * seconds:.2f}", f"{seconds / measured.seconds:.0%}"]

    rows = []
    for name, members in groups:
        seconds = sum(measured.node_seconds[index] for index in members)
        peak = limits["int8_gop_per_s" if "int8" in nodes[members[0]].compute else "fp32_gflop_per_s"]
        operations = rate(measured.operations, members, seconds, peak)
        reads = rate(measured.bytes_read, members, seconds, limits["read_gb_per_s"])
        rows.append([name, *time_cells(seconds), operations, reads])
    rest = max(measured.seconds - sum(measured.node_seconds), 0)
    print()
    print_table(
        [f"{phase}: {1e3 * measured.seconds:.2f} ms", "ms", "share", "GOP/s (of limit)", "GB/s (of limit)"],
        [*rows, ["other nodes and onnxruntime itself", *time_cells(rest), "", ""]],
    )
