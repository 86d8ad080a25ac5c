"""Counts a decode step's barriers and serial time, and estimates from them the speed on more cores.

The estimate is no measurement. The parallel part of a step shrinks with the cores, but takes at least as long
as memory needs for its bytes. The serial parts stay, and each barrier adds BARRIER_SECONDS.
"""

import argparse
import statistics
from pathlib import Path

import prepare
from demands import Demands

from catlass_ep._cli.shared import print_table
from catlass_ep._engine.params import SamplingParams
from catlass_ep._opening import open_engine
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.timing import timed_answer

CORES, BARRIER_SECONDS, BANDWIDTHS = 16, 2e-6, (80e9, 200e9)
PROMPT = list(range(1000, 1040))
TOKENS = 48


def measure(folder: Path, threads: int, tokens: int) -> tuple[float, float, float, float]:
    """For one step: its barriers, and its seconds in parallel, serial in native code, and in Python."""
    engine = open_engine(folder, threads=threads)
    # The first answer makes the plan.
    timed_answer(engine, PROMPT, SamplingParams(2, True, speculate=False))
    scheduler = engine.client.scheduler
    plan = scheduler and scheduler.caches.plan
    assert plan
    before = plan.counts()
    # The prompt is too long for the plan, which so counts only the decode steps.
    rate = timed_answer(engine, PROMPT, SamplingParams(tokens + 1, True, speculate=False)).decode_rate()
    assert rate
    added = {key: (count - before[key]) / tokens for key, count in plan.counts().items()}
    native, parallel = added["nanoseconds"] / 1e9, added["parallel_nanoseconds"] / 1e9
    return added["barriers"], parallel, native - parallel, 1 / rate - native


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    rows = []
    for model in (prepare.SMOLLM_SMALL, prepare.SMOLLM, prepare.SMOLLM_LARGE):
        folder = prepare.default_export(model, arguments.work)
        turns = [measure(folder, arguments.threads, TOKENS) for _ in range(3)]
        _, parallel, native, python = map(statistics.median, zip(*turns, strict=True))
        barriers = measure(folder, CORES, 2)[0]
        traffic = Demands(folder).decode_bytes(len(PROMPT) + TOKENS / 2)
        row = [Path(model).name, f"{barriers:.0f}", *(f"{1e3 * x:.2f}" for x in (parallel, native, python))]
        row.append(f"{(native + python) / (parallel + native + python):.1%}")
        for bandwidth in BANDWIDTHS:
            shared = max(parallel * arguments.threads / CORES, traffic / bandwidth)
            step = shared + native + python + barriers * BARRIER_SECONDS
            row.append(f"{1 / step:.0f} ({traffic / bandwidth / step:.0%})")
        rows.append(row)
    print(f"{cpu_name()}; measured on {arguments.threads} threads, and estimated for {CORES}\n")
    estimates = [f"tokens/s at {bandwidth / 1e9:.0f} GB/s" for bandwidth in BANDWIDTHS]
    print_table(
        ["model", "barriers", "parallel ms", "serial ms", "Python ms", "serial share", *estimates], rows
    )


if __name__ == "__main__":
    main()
