"""Time the kernels on a model's own shapes, and write the choices to a tuning file."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from catlass_ep._base.errors import check_count
from catlass_ep._base.files import check_writable, write_text
from catlass_ep._cli.shared import add_workload_arguments, options_of, print_json, print_table, workload_of
from catlass_ep._tools.tune.contest import Contest, tuning_text
from catlass_ep._tools.tune.evidence import FEWEST_ROUNDS
from catlass_ep._tools.tune.run import Outcome, tune
from catlass_ep._tools.workload import DECODE_STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("catlass.tuning"),
        help="the tuning file to write; default: catlass.tuning",
    )
    parser.add_argument(
        "--repeats", type=int, default=11, metavar="N", help="how often each kernel is timed; default: 11"
    )


def run(arguments: argparse.Namespace) -> int:
    out = arguments.out
    check_writable(out)
    # With fewer rounds, no gain could be told from noise.
    rounds = max(check_count("--repeats", arguments.repeats), FEWEST_ROUNDS)
    outcome = tune(workload_of(arguments), options_of(arguments), rounds)
    write_text(out, tuning_text(outcome.isa, outcome.contests))
    if arguments.json:
        facts = {key: getattr(outcome, key) for key in ("was_busy", "speed_ups", "confirmed")}
        print_json({"file": str(out), "contests": list(map(_as_json, outcome.contests)), **facts})
        return 0
    print_table(
        ["op and weight", "nodes", "rows", "choice", "ms for each candidate"],
        ([_short(c.signature), c.nodes, c.rows, c.winner(), _times(c)] for c in outcome.contests),
    )
    print(f"\n{_verdict(outcome)}\nWrote {out}. Use it with -o tuning_file={out}")
    return 0


def _verdict(outcome: Outcome) -> str:
    if outcome.was_busy:
        return "Other programs were using the CPU, so no timing can be trusted, and the defaults stay."
    lines = [
        f"{phase}: the whole model ran {ratio:.2f} times as fast with the fastest kernels"
        + ("." if phase in outcome.confirmed else ", which is no sure gain, so the defaults stay.")
        for phase, ratio in outcome.speed_ups.items()
    ]
    return "\n".join(lines) or "No kernel beats its default by more than the noise."


def _seconds(contest: Contest) -> dict[str, float]:
    """For one run of the phase."""
    runs = DECODE_STEPS if contest.phase == "decode" else 1
    return {
        kernel: statistics.median(contest.times[kernel]) / runs
        for kernel in filter(contest.is_right, contest.errors)
    }


def _as_json(contest: Contest) -> dict[str, Any]:
    facts = {
        key: getattr(contest, key) for key in ("signature", "phase", "rows", "nodes", "default", "errors")
    }
    return facts | {"seconds": _seconds(contest), "winner": contest.winner()}


def _short(signature: str) -> str:
    op_type, *words = signature.split()
    return " ".join([op_type, *[word for word in words if "[" in word][:1]])


def _times(contest: Contest) -> str:
    seconds = _seconds(contest)
    return ", ".join(
        f"{kernel} {1e3 * seconds[kernel]:.3f}" if kernel in seconds else f"{kernel} WRONG by {error:.0e}"
        for kernel, error in contest.errors.items()
    )
