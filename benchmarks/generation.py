"""Times what goes past the bandwidth limit of one plain stream: batches, and speculation.

Exits with 1 if a target is missed, or if either changes a token.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import prepare

from catlass_ep._cli.shared import print_table
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._opening import open_engine
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.timing import TimedTokens, random_prompt

BATCH_TARGET, SPECULATION_COST = 2.5, 0.05
PROMPTS, DECODED = 16, 48
QUOTED = " ".join(topics["execmodel"].split()[4:130])
TASKS = {
    "quoting": f"Repeat the following text exactly, word for word.\n\n{QUOTED}",
    "not quoting": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}

Turn = tuple[
    float, float, bool
]  # tokens per second of decode without and with it, and whether the tokens agree


def timed(engine: Engine, prompt: list[int], params: SamplingParams) -> TimedTokens:
    return TimedTokens(engine.stream(engine.request(prompt, params)))


def batching(engine: Engine, prompts: list[list[int]]) -> Turn:
    def together(count: int) -> tuple[float, list[list[int]]]:
        requests, start = (
            [engine.request(ids, SamplingParams(count, True)) for ids in prompts],
            time.perf_counter(),
        )
        list(engine.complete(requests))
        return time.perf_counter() - start, [request.tokens for request in requests]

    alone = [timed(engine, ids, SamplingParams(DECODED + 1, True)).drained() for ids in prompts]
    prefill, (whole, tokens) = together(1)[0], together(DECODED + 1)
    plain = statistics.harmonic_mean([own.decode_rate() or 0 for own in alone])
    return plain, len(prompts) * DECODED / (whole - prefill), tokens == [own.ids for own in alone]


def speculation(engine: Engine, prompt: list[int]) -> Turn:
    """The two streams take turns token by token, so that the machine's drifts reach both."""
    plain, guessing = (timed(engine, prompt, SamplingParams(160, speculate=flag)) for flag in (False, True))
    list(itertools.zip_longest(plain, guessing))
    return plain.decode_rate() or 0, guessing.decode_rate() or 0, plain.ids == guessing.ids


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=prepare.SMOLLM)
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    engine = open_engine(
        prepare.our_export(arguments.model, arguments.work, "w4a8", paged=True), threads=arguments.threads
    )
    text = random_prompt(2000, engine.folder.vocabulary)
    prompts = [text[100 * index :][: 8 + 5 * index] for index in range(PROMPTS)]
    encoded = {task: engine.tokenizer.encode(prompt) for task, prompt in TASKS.items()}
    cases: list[tuple[str, Callable[[], Turn], float | None]] = [
        (f"{PROMPTS} prompts at once", lambda: batching(engine, prompts), BATCH_TARGET),
        ("speculation, quoting", lambda: speculation(engine, encoded["quoting"]), None),
        (
            "speculation, not quoting",
            lambda: speculation(engine, encoded["not quoting"]),
            1 / (1 + SPECULATION_COST),
        ),
    ]
    rows, met = [], []
    for name, measure, target in cases:
        turns = [measure() for _ in range(arguments.turns)]
        before, after = (statistics.median(turn[side] for turn in turns) for side in (0, 1))
        ratio, same = statistics.median(turn[1] / turn[0] for turn in turns), all(turn[2] for turn in turns)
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
