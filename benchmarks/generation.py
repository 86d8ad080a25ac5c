"""Times what goes past the bandwidth limit of one plain stream: batches, and speculation.

Exits with 1 if a target is missed, or if either changes a token.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import prepare

from catlass_ep import LLM
from catlass_ep._cli.shared import print_table
from catlass_ep._machine import cpu_name
from catlass_ep._timing import TimedTokens, random_prompt

BATCH_TARGET, SPECULATION_COST = 2.5, 0.05
PROMPTS, DECODED = 16, 48
QUOTED = " ".join(topics["execmodel"].split()[4:130])
TASKS = {
    "quoting": f"Repeat the following text exactly, word for word.\n\n{QUOTED}",
    "not quoting": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}

Run = Callable[[], tuple[float, list[list[int]]]]  # tokens per second of decode, and the tokens


def in_turns(plain: Run, faster: Run, turns: int) -> tuple[float, float, float, bool]:
    """Each side's median rate, the median of their ratios, and whether all tokens agree."""
    pairs = [(plain(), faster()) if turn % 2 else (faster(), plain())[::-1] for turn in range(turns)]
    rates = [statistics.median(pair[side][0] for pair in pairs) for side in (0, 1)]
    return (
        rates[0],
        rates[1],
        statistics.median(b[0] / a[0] for a, b in pairs),
        all(a[1] == b[1] for a, b in pairs),
    )


def one_at_a_time(llm: LLM, prompts: list[list[int]], count: int, speculate: bool = False) -> Run:
    def run() -> tuple[float, list[list[int]]]:
        timed = [
            TimedTokens(llm.stream(ids, count, len(prompts) > 1, speculate=speculate)).drained()
            for ids in prompts
        ]
        return statistics.harmonic_mean([own.decode_rate() or 0 for own in timed]), [own.ids for own in timed]

    return run


def together(llm: LLM, prompts: list[list[int]]) -> Run:
    def seconds_for(count: int) -> tuple[float, list[list[int]]]:
        requests, start = [llm._request(ids, count, True) for ids in prompts], time.perf_counter()
        list(llm._complete(requests))
        return time.perf_counter() - start, [request.tokens for request in requests]

    def run() -> tuple[float, list[list[int]]]:
        prefill, (whole, tokens) = seconds_for(1)[0], seconds_for(DECODED + 1)
        return len(prompts) * DECODED / (whole - prefill), tokens

    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=prepare.SMOLLM)
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    llm = LLM(
        prepare.our_export(arguments.model, arguments.work, "w4a8", paged=True), threads=arguments.threads
    )
    text = random_prompt(2000, llm._folder.vocabulary)
    prompts = [text[100 * index :][: 8 + 5 * index] for index in range(PROMPTS)]
    cases: list[tuple[str, Run, Run, int, float | None]] = [
        (
            f"{PROMPTS} prompts at once",
            one_at_a_time(llm, prompts, DECODED + 1),
            together(llm, prompts),
            1,
            BATCH_TARGET,
        )
    ]
    for task, prompt in TASKS.items():
        ids = [llm._encode(prompt, True, None)]
        runs = one_at_a_time(llm, ids, 160), one_at_a_time(llm, ids, 160, True)
        cases.append(
            (f"speculation, {task}", *runs, 2, None if task == "quoting" else 1 / (1 + SPECULATION_COST))
        )
    rows, met = [], []
    for name, plain, faster, weight, target in cases:
        before, after, ratio, same = in_turns(plain, faster, weight * arguments.turns)
        met.append(same and ratio >= (target or 0))
        rows.append(
            [
                name,
                f"{before:.1f}",
                f"{after:.1f}",
                f"{ratio:.2f}",
                "yes" if same else "NO",
                (f"{target:.2f}" if target else "") + ", MISSED" * (not met[-1]),
            ]
        )
    print(f"{arguments.model}; {cpu_name()}; {arguments.threads} threads\n")
    print_table(["decode", "plain tokens/s", "with it", "ratio", "same tokens", "target"], rows)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
