"""Checks the candidates, times them in turns, and then confirms the whole model's gain."""

import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import write_text
from catlass_ep._base.progress import track
from catlass_ep._provider.machine import default_threads
from catlass_ep._provider.options import checked_options, library_kernels
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import node_records
from catlass_ep._tools.tune.contest import Contest, hold_weights_once
from catlass_ep._tools.tune.evidence import is_busy, is_faster, speed_up
from catlass_ep._tools.tune.file import kernels_text
from catlass_ep._tools.workload import DECODE_STEPS, Workload

_LEAST_MODEL_GAIN = 1.01


@dataclass
class Outcome:
    isa: str
    contests: list[Contest]
    was_busy: bool = False
    speed_ups: dict[str, float] = field(default_factory=dict)  # of the whole model, for each phase tried
    confirmed: list[str] = field(default_factory=list)  # the phases that keep their winners


class _Entrant:
    """The model under one choice of kernels. All stay open at once, and share their packed weights."""

    def __init__(self, workload: Workload, options: dict[str, str]) -> None:
        self.session, self._phases = workload.open(options, takes_turns=True)
        self.seconds: dict[str, list[float]] = {phase: [] for phase in self._phases}
        self.node_seconds: list[Counter[tuple[str, str, str]]] = []  # by signature, phase and kernel

    def run_phases(self) -> Iterator[str]:
        for phase, run in self._phases.items():
            start = time.perf_counter()
            for _ in range(DECODE_STEPS if phase == "decode" else 1):
                run()
            self.seconds[phase].append(time.perf_counter() - start)
            yield phase

    def take_turn(self) -> None:
        sums: Counter[tuple[str, str, str]] = Counter()
        self.node_seconds.append(sums)
        before = node_records(self.session)
        for phase in self.run_phases():
            after = node_records(self.session)
            for old, new in zip(before, after, strict=True):
                sums[new.signature, phase, new.kernel] += new.nanoseconds - old.nanoseconds
            before = after


def check_tunable(options: dict[str, str]) -> None:
    if ruled := [key for key in options if key.startswith("kernel.") or key == "tuning_file"]:
        raise InputError(f"tune chooses the kernels itself, so it cannot take the option {ruled[0]}")
    if checked_options(options).get("backend", "cpu") != "cpu":
        raise InputError(
            f"tune chooses among the CPU's kernels, so it cannot go with backend={options['backend']}"
        )


def tune_kernels(workload: Workload, options: dict[str, str], rounds: int) -> Outcome:
    check_tunable(options)
    default = _Entrant(workload, options)
    ours = [node for node in node_records(default.session) if node.kernel]
    rivals = _rivals({(node.op_type, node.kernel) for node in ours}, options)
    if not rivals:
        raise InputError(f"{workload.model} has no node with a choice of kernels; see catlass-ep explain")
    # Each trial gives every op its next candidate, as long as it has one.
    trials = [
        options
        | {"_may_decline": "1"}
        | {f"kernel.op.{op}": names[index] for op, names in rivals.items() if index < len(names)}
        for index in range(max(map(len, rivals.values())))
    ]
    counts = Counter(node.signature for node in ours if node.op_type in rivals)
    contests: dict[tuple[str, str], Contest] = {}
    for own in track([options, *trials], "Checking kernels"):
        _check(workload, own, counts, contests)
    entrants = [default, *(_Entrant(workload, own) for own in trials)]
    was_busy = _race(entrants, rounds, "Timing kernels")
    for entrant in entrants[::-1]:
        for signature, phase, kernel in entrant.node_seconds[0]:
            if contest := contests.get((signature, phase)):
                contest.times[kernel] = [own[signature, phase, kernel] / 1e9 for own in entrant.node_seconds]
    del entrants[1:]
    # An output layer has one row in both phases; the later one stands.
    outcome = Outcome(
        ours[0].isa, list({(c.signature, c.rows): c for c in contests.values()}.values()), was_busy
    )
    hold_weights_once(outcome.contests)
    _confirm(workload, options, default, outcome, 2 * rounds)
    return outcome


def _rivals(defaults: set[tuple[str, str]], options: dict[str, str]) -> dict[str, list[str]]:
    """For each op that has any, the kernels that differ from its nodes' own."""
    rivals: dict[str, list[str]] = {}
    for op in describe()["ops"]:
        real = {kernel["name"]: kernel["alias_of"] or kernel["name"] for kernel in op["kernels"]}
        used = {real.get(kernel, kernel) for op_type, kernel in defaults if op_type == op["type"]}
        names = [
            *real.values(),
            *(name for op_type, name in library_kernels(options) if op_type == op["type"]),
        ]
        skipped = {"reference", *(used if len(used) == 1 else ())}
        if used and (others := [name for name in dict.fromkeys(names) if name not in skipped]):
            rivals[op["type"]] = others
    return rivals


def _check(
    workload: Workload,
    options: dict[str, str],
    counts: Counter[str],
    contests: dict[tuple[str, str], Contest],
) -> None:
    entrant = _Entrant(workload, options | {"_check": "1"})
    for phase in entrant.run_phases():
        for node in node_records(entrant.session):
            if node.error is not None and node.signature in counts:
                new = Contest(node.signature, phase, max(node.rows, 1), counts[node.signature], node.kernel)
                contests.setdefault((node.signature, phase), new).errors[node.kernel] = node.error


def _race(entrants: list[_Entrant], rounds: int, title: str) -> bool:
    """Each round has a new order, so a slow moment favours none. Returns whether the machine was busy."""
    order, busy = random.Random(0), []
    threads = min(entrants[0].session.get_session_options().intra_op_num_threads, default_threads())
    for entrant in entrants:
        entrant.take_turn()
        entrant.node_seconds.clear()
        for seconds in entrant.seconds.values():
            seconds.clear()
    for _ in track(range(rounds), title):
        for entrant in order.sample(entrants, len(entrants)):
            entrant.take_turn()
        busy.append(is_busy(threads))
    return statistics.mean(busy) > 1 / 3


def _confirm(
    workload: Workload, options: dict[str, str], default: _Entrant, outcome: Outcome, rounds: int
) -> None:
    """A kernel can slow its neighbours by evicting their data, so only a faster model keeps its winners."""
    changed = {contest.phase for contest in outcome.contests if contest.winner() != contest.default}
    if changed and not outcome.was_busy:
        with tempfile.TemporaryDirectory() as scratch:
            write_text(path := Path(scratch, "trial.tuning"), kernels_text(outcome.isa, outcome.contests))
            tuned = _Entrant(workload, options | {"tuning_file": str(path)})
        outcome.was_busy = _race([default, tuned], rounds, "Confirming")
        for phase in changed:
            outcome.speed_ups[phase] = speed_up(default.seconds[phase], tuned.seconds[phase])
            if not outcome.was_busy and is_faster(
                default.seconds[phase], tuned.seconds[phase], _LEAST_MODEL_GAIN
            ):
                outcome.confirmed.append(phase)
    for contest in outcome.contests:
        if contest.phase not in outcome.confirmed:
            contest.keep_default()
    hold_weights_once(outcome.contests)
