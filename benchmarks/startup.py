"""Times a fresh process from opening a model to its first token, here and on genai, with its peak memory.

Exits with 1 if ours is slower or larger.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time
from pathlib import Path

from runtimes import RUNTIMES, Job, Setup

_MODULES = {"catlass_ep": "catlass_ep._llm", "genai": "onnxruntime_genai"}
_TURNS = 3


def start_up(setup: Setup) -> tuple[float, float]:
    """The seconds, imports aside, and the MB."""
    importlib.import_module(_MODULES[setup.runtime])
    start = time.perf_counter()
    # Decoding may take more memory than the first token.
    result = RUNTIMES[setup.runtime](setup)(Job(list(range(1000, 1016)), 4, []))
    seconds = time.perf_counter() - start - result.decode_seconds
    # Unlike getrusage, this does not inherit the parent's peak.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return seconds, int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main() -> None:
    # Each fresh process imports this file, and these modules would add to its memory.
    import prepare
    from contenders import GENAI, OURS
    from race import add_race_arguments
    from report import Targets, model_name, print_markdown

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a hub id or a folder; may be repeated")
    add_race_arguments(parser)
    arguments = parser.parse_args()
    rows = []
    targets = Targets()
    for model in arguments.model or (prepare.SMOLLM, prepare.SMOLLM_LARGE):
        setups = [
            each.set_up(model, arguments.work, arguments.threads, arguments.isa) for each in (OURS, GENAI)
        ]
        turns = []
        for setup in setups * _TURNS:
            with multiprocessing.get_context("spawn").Pool(1) as process:
                turns.append(process.apply(start_up, [setup]))
        ours = [statistics.median(column) for column in zip(*turns[0::2], strict=True)]
        theirs = [statistics.median(column) for column in zip(*turns[1::2], strict=True)]
        name = model_name(model)
        rows.append([name, *(f"{seconds:.2f} s and {peak:,.0f} MB" for seconds, peak in (ours, theirs))])
        targets.at_most(f"{name}: time over genai's", ours[0] / theirs[0], 1)
        targets.at_most(f"{name}: memory over genai's", ours[1] / theirs[1], 1)
    print_markdown(["Model", "Ours", "genai"], rows)
    targets.print_and_exit()


if __name__ == "__main__":
    main()
