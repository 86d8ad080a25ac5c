"""Time the kernels on a model's own shapes, and write the choices to a tuning file."""

import argparse
from dataclasses import asdict
from pathlib import Path

from catlass_ep._base.errors import check_count
from catlass_ep._base.files import check_writable
from catlass_ep._cli.shared import add_workload_arguments, options_of, print_json, print_table, workload_of
from catlass_ep._tools.tune import Contest, tune, write_tuning_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("catlass.tuning"),
        help="the tuning file to write; default: catlass.tuning",
    )
    parser.add_argument(
        "--repeats", type=int, default=3, metavar="N", help="how often each kernel is timed; default: 3"
    )


def run(arguments: argparse.Namespace) -> int:
    out = arguments.out
    check_writable(out)
    isa, contests = tune(
        workload_of(arguments), options_of(arguments), check_count("--repeats", arguments.repeats)
    )
    write_tuning_file(out, isa, contests)
    if arguments.json:
        print_json({"file": str(out), "contests": [asdict(c) | {"winner": c.winner()} for c in contests]})
        return 0
    print_table(
        ["op and weight", "nodes", "rows", "choice", "ms for each candidate"],
        ([_short(c.signature), c.nodes, c.rows, c.winner(), _times(c)] for c in contests),
    )
    print(f"\nWrote {out}. Use it with -o tuning_file={out}")
    return 0


def _short(signature: str) -> str:
    op_type, *words = signature.split()
    return " ".join([op_type, *[word for word in words if "[" in word][:1]])


def _times(contest: Contest) -> str:
    return ", ".join(
        f"{kernel} {1e3 * contest.seconds[kernel]:.2f}"
        if kernel in contest.seconds
        else f"{kernel} WRONG by {error:.0e}"
        for kernel, error in contest.errors.items()
    )
