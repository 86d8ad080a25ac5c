"""Finds the fastest right kernel for each kind of node, and writes the tuning file."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import write_text
from catlass_ep._base.progress import track
from catlass_ep._provider.machine import cpu_name
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import node_records
from catlass_ep._tools.profile import profile
from catlass_ep._tools.workload import Workload

_VERSION = 1
# Another kernel must win by more than timing noise to replace the default.
_MARGIN = 0.95
# Errors are relative to the output's largest element: fp32 sums, or one step of a 16-bit result.
_TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10}
_FP32_TOLERANCE = 1e-4


@dataclass
class Contest:
    """The candidates for the nodes of one signature, in one phase."""

    signature: str
    phase: str
    rows: int
    nodes: int
    default: str
    seconds: dict[str, float] = field(default_factory=dict)  # for all its nodes; only right kernels are timed
    errors: dict[str, float] = field(default_factory=dict)
    ruled_out: str = ""  # a kernel that may not win, however fast

    def is_right(self, kernel: str) -> bool:
        activation_type = self.signature.split()[1].partition("[")[0]
        return self.errors[kernel] <= _TOLERANCES.get(activation_type, _FP32_TOLERANCE)

    def winner(self) -> str:
        if not self.seconds:
            raise InputError(
                f"no kernel matches the reference for {self.signature}; the errors are {self.errors}"
            )
        allowed = [kernel for kernel in self.seconds if kernel != self.ruled_out] or self.seconds
        return min(
            allowed, key=lambda kernel: self.seconds[kernel] * (_MARGIN if kernel == self.default else 1)
        )


def tune(workload: Workload, options: dict[str, str], repeats: int) -> tuple[str, list[Contest]]:
    """Returns the instruction set and the contests."""
    if ruled := [key for key in options if key.startswith("kernel.") or key == "tuning_file"]:
        raise InputError(f"tune chooses the kernels itself, so it cannot take the option {ruled[0]}")
    if options.get("backend") == "cuda":
        raise InputError("tune chooses among the CPU's kernels, so it cannot go with backend=cuda")
    candidates = {
        op["type"]: [k["name"] for k in op["kernels"] if k["name"] != "reference"] for op in describe()["ops"]
    }
    ours = [node for node in node_records(workload.open(options)[0]) if node.kernel]
    op_types = {node.op_type for node in ours if len(candidates[node.op_type]) > 1}
    if not op_types:
        raise InputError(f"{workload.model} has no node with a choice of kernels; see catlass-ep explain")
    # Each trial gives every op its next candidate, as long as it has one.
    trials = [
        {f"kernel.op.{op}": candidates[op][index] for op in op_types if index < len(candidates[op])}
        for index in range(max(len(candidates[op]) for op in op_types))
    ]
    signatures = {node.signature for node in ours if node.op_type in op_types}
    contests: dict[tuple[str, str], Contest] = {}
    for rules in track(trials, "Checking kernels"):
        _check(workload, options | rules, signatures, contests)
    _time(workload, [options | rules for rules in trials], repeats, contests)
    # An output layer has one row in both phases; the later one stands.
    kept = list({(c.signature, c.rows): c for c in contests.values()}.values())
    hold_weights_once(kept)
    return ours[0].isa, kept


def hold_weights_once(contests: list[Contest]) -> None:
    """A general product's gemv reads the weight unpacked, so it must win at every row count or at none."""
    packed = {contest.signature for contest in contests if contest.winner() != "gemv"}
    for contest in contests:
        # Only the general products have the kernel padding.
        if "padding" in contest.errors and contest.signature in packed:
            contest.ruled_out = "gemv"


def _check(
    workload: Workload,
    options: dict[str, str],
    signatures: set[str],
    contests: dict[tuple[str, str], Contest],
) -> None:
    session, phases = workload.open(options | {"_check": "1"})
    for phase, run in phases.items():
        run()
        records = node_records(session)
        for node in records:
            if node.error is not None and node.signature in signatures:
                count = sum(other.signature == node.signature for other in records)
                new = Contest(node.signature, phase, max(node.rows, 1), count, node.kernel)
                contests.setdefault((node.signature, phase), new).errors[node.kernel] = node.error


def _time(
    workload: Workload, trials: list[dict[str, str]], repeats: int, contests: dict[tuple[str, str], Contest]
) -> None:
    """The trials take turns, so that a slow moment of the machine does not fall on one of them."""
    samples: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    # A session that stayed open would keep its pool spinning on the next one's cores.
    for options in track(trials * repeats, "Timing kernels"):
        session, phases = workload.open(options)
        for phase, measured in profile(session, phases, 2).items():
            sums: dict[tuple[str, str, str], float] = defaultdict(float)
            for node, seconds in zip(node_records(session), measured.node_seconds, strict=True):
                sums[node.signature, phase, node.kernel] += seconds
            for key, seconds in sums.items():
                samples[key].append(seconds)
        del session, phases
    for contest in contests.values():
        for kernel in filter(contest.is_right, contest.errors):
            contest.seconds[kernel] = statistics.median(samples[contest.signature, contest.phase, kernel])


def write_tuning_file(path: Path, isa: str, contests: list[Contest]) -> None:
    ordered = sorted(contests, key=lambda contest: (contest.signature, contest.rows))
    lines = [f"catlass_ep_tuning {_VERSION}", f"cpu {cpu_name()}", f"isa {isa}"]
    lines += [f"use {contest.winner()} {contest.rows} {contest.signature}" for contest in ordered]
    write_text(path, "\n".join([*lines, "end", ""]))
