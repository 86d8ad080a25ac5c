"""Choose a model's fastest kernels, or its fastest precisions within an error, and write a tuning file."""

import argparse
import statistics
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import catlass_ep
from catlass_ep._base.errors import InputError, check_count
from catlass_ep._base.files import check_writable, write_text
from catlass_ep._cli.shared import add_workload_arguments, options_of, print_json, print_table, workload_of
from catlass_ep._tools.compare.results import UNBOUNDED
from catlass_ep._tools.tune.contest import Contest
from catlass_ep._tools.tune.evidence import FEWEST_ROUNDS
from catlass_ep._tools.tune.file import kernels_text
from catlass_ep._tools.tune.run import Outcome, tune_kernels
from catlass_ep._tools.workload import DECODE_STEPS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument(
        "--max-error",
        type=fraction,
        metavar="E",
        help="choose each node's precision, so that no output moves by more than this share of its norm, "
        "such as 0.01 or 1%%; needs --inputs, which may then be a folder of .npz files",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("catlass.tuning"),
        help="the tuning file to write; default: catlass.tuning",
    )
    parser.add_argument(
        "--repeats", type=int, default=11, metavar="N", help="how often each kernel is timed; default: 11"
    )


def fraction(text: str) -> float:
    return float(text.removesuffix("%")) / 100 if text.endswith("%") else float(text)


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_error is None:
        _choose_kernels(arguments)
    else:
        _choose_precisions(arguments)
    if not arguments.json:
        print(f"Wrote {arguments.out}. Use it with -o tuning_file={arguments.out}")
    return 0


def _choose_precisions(arguments: argparse.Namespace) -> None:
    if arguments.inputs is None or arguments.dim:
        raise InputError(
            "--max-error needs real inputs, since random ones give other errors; give --inputs and no --dim"
        )
    tuned = catlass_ep.tune(
        arguments.model,
        arguments.inputs,
        options_of(arguments),
        max_error=arguments.max_error,
        out=arguments.out,
        repeats=arguments.repeats,
    )
    if arguments.json:
        return print_json({"error": tuned.error} | asdict(tuned))
    choices = {f"weights={name}": found for name, found in tuned.uniform.items()} | {"tuned": tuned}
    print_table(
        ["choice", "speed over the float model", "error"],
        ([title, f"{found.speed_up:.2f}", _percent(found.error)] for title, found in choices.items()),
    )
    counts = ", ".join(f"{count} {name}" for name, count in Counter(tuned.precisions.values()).most_common())
    print(f"\nNodes: {counts}. On these inputs, every output is within {_percent(arguments.max_error)}.")
    if tuned.unreached:
        print(
            f"{len(tuned.unreached)} node(s) stay as stored, since no timed input runs them, "
            f"such as '{tuned.unreached[0]}'."
        )
    if tuned.was_busy:
        print("Other programs were using the CPU. The error holds, but a faster choice may exist.")


def _percent(error: float) -> str:
    return "another shape or other integers" if error >= UNBOUNDED else f"{100 * error:.3g}%"


def _choose_kernels(arguments: argparse.Namespace) -> None:
    out = arguments.out
    check_writable(out)
    # With fewer rounds, no gain could be told from noise.
    rounds = max(check_count("--repeats", arguments.repeats), FEWEST_ROUNDS)
    outcome = tune_kernels(workload_of(arguments), options_of(arguments), rounds)
    write_text(out, kernels_text(outcome.isa, outcome.contests))
    if arguments.json:
        facts = {key: getattr(outcome, key) for key in ("was_busy", "speed_ups", "confirmed")}
        print_json({"file": str(out), "contests": list(map(_as_json, outcome.contests)), **facts})
        return
    print_table(
        ["op and weight", "nodes", "rows", "choice", "ms for each candidate"],
        ([_short(c.signature), c.nodes, c.rows, c.winner(), _times(c)] for c in outcome.contests),
    )
    print(f"\n{_verdict(outcome)}")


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
