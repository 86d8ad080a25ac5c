"""Each general operator beside the fastest form of its mathematics in torch or on the CPU provider."""

import argparse
import statistics
import sys

import operator_rows
import torch
from turns import median_ratio, time_in_turns

from catlass_ep._provider.machine import cpu_name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=operator_rows.FAMILIES, default=list(operator_rows.FAMILIES)
    )
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--isa", default="auto", help="for our side only")
    arguments = parser.parse_args()
    operator_rows.OPTIONS["isa"] = arguments.isa
    torch.set_num_threads(operator_rows.THREADS)
    print(f"{cpu_name()}, {operator_rows.THREADS} threads\n")
    print("| Operator | ms | Fastest peer | Its ms | Ratio | Target |\n| --- | --- | --- | --- | --- | --- |")
    missed = False
    for family in arguments.only:
        for row in operator_rows.FAMILIES[family]():
            ours, *others = time_in_turns([row.ours, *row.peers.values()], arguments.turns)
            name, theirs = min(
                zip(row.peers, others, strict=True), key=lambda peer: statistics.median(peer[1])
            )
            ratio = median_ratio(theirs, ours)
            missed |= ratio < (row.target or 0)
            verdict = "" if row.target is None else f"{row.target}{'' if ratio >= row.target else ', missed'}"
            our_ms, their_ms = (f"{1e3 * statistics.median(seconds):.3g}" for seconds in (ours, theirs))
            print(f"| {row.title} | {our_ms} | {name} | {their_ms} | {ratio:.2f} | {verdict} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
