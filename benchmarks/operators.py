"""Each general operator beside the fastest form of its mathematics in torch or on the CPU provider."""

import argparse
import statistics
import sys
import time

import op_sessions
import operator_rows
import torch
from turns import PAUSE_SECONDS, median_ratio, time_in_turns

from catlass_ep._provider.machine import cpu_name, measure_limits

PEAK_SHARE = 0.85


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=operator_rows.FAMILIES, default=list(operator_rows.FAMILIES)
    )
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--isa", default="auto", help="for our side only")
    arguments = parser.parse_args()
    op_sessions.OPTIONS["isa"] = arguments.isa
    torch.set_num_threads(op_sessions.THREADS)
    print(f"{cpu_name()}, {op_sessions.THREADS} threads\n")
    print("| Operator | ms | Fastest peer | Its ms | Ratio | Target |\n| --- | --- | --- | --- | --- | --- |")
    missed = False
    for family in arguments.only:
        for row in operator_rows.FAMILIES[family]():
            ours, *others = time_in_turns([row.ours, *row.peers.values()], arguments.turns)
            name, theirs = min(
                zip(row.peers, others, strict=True), key=lambda peer: statistics.median(peer[1])
            )
            ratio = median_ratio(theirs, ours)
            is_met, verdict = ratio >= row.target, f"{row.target}"
            if row.operations:
                time.sleep(PAUSE_SECONDS)
                # The peak is the best of its repeats, so it is set beside our best turn.
                peak = measure_limits(op_sessions.THREADS, arguments.isa)["int8_gop_per_s"]
                share = row.operations / 1e9 / min(ours) / peak
                is_met, verdict = (
                    is_met or share >= PEAK_SHARE,
                    f"{verdict} or {PEAK_SHARE:.0%} (has {share:.0%})",
                )
            missed, verdict = missed or not is_met, verdict + ", missed" * (not is_met)
            our_ms, their_ms = (f"{1e3 * statistics.median(seconds):.3g}" for seconds in (ours, theirs))
            print(f"| {row.title} | {our_ms} | {name} | {their_ms} | {ratio:.2f} | {verdict} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
