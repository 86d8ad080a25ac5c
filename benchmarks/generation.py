"""Times what goes past the bandwidth limit of one plain stream: batches, and speculation.

Exits with 1 if a target is missed, or if either changes a token.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import prepare
import tasks

from catlass_ep._cli.shared import print_table
from catlass_ep._engine.engine import Engine, run_to_end
from catlass_ep._engine.params import SamplingParams
from catlass_ep._opening import open_engine
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.timing import random_prompt, timed_answer

BATCH_TARGET, LOOK_UP_TARGET = 2.5, 0.95
PROMPTS, DECODED = 16, 48

Turn = tuple[
    float, float, bool
]  # tokens per second of decode without and with it, and whether the tokens agree


def batching(engine: Engine, prompts: list[list[int]]) -> Turn:
    def together(count: int) -> tuple[float, list[list[int]]]:
        params = SamplingParams(count, True, speculate=False)
        requests = [engine.request(ids, params, owner=None) for ids in prompts]
        start = time.perf_counter()
        run_to_end(engine.follow(requests))
        return time.perf_counter() - start, [request.tokens for request in requests]

    alone = [timed_answer(engine, ids, SamplingParams(DECODED + 1, True, speculate=False)) for ids in prompts]
    prefill, (whole, tokens) = together(1)[0], together(DECODED + 1)
    plain = statistics.harmonic_mean([own.decode_rate() or 0 for own in alone])
    return plain, len(prompts) * DECODED / (whole - prefill), tokens == [own.ids for own in alone]


def speculation(engine: Engine, text: str, temperature: float = 0) -> Turn:
    params = SamplingParams(128, temperature=temperature, seed=0)
    prompt = engine.tokenizer.encode(text)
    plain, guessing = (timed_answer(engine, prompt, replace(params, speculate=x)) for x in (False, None))
    return plain.decode_rate() or 0, guessing.decode_rate() or 0, plain.ids == guessing.ids


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=prepare.WORK)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    small, middle, large = (
        prepare.default_export(model, arguments.work)
        for model in (prepare.SMOLLM_SMALL, prepare.SMOLLM, prepare.SMOLLM_LARGE)
    )
    engine, drafted = (
        open_engine(middle, threads=arguments.threads),
        open_engine(large, threads=arguments.threads, draft=small),
    )
    text = random_prompt(2000, engine.folder.vocabulary)
    prompts = [text[100 * index :][: 8 + 5 * index] for index in range(PROMPTS)]
    cases: list[tuple[str, Callable[[], Turn], float | None]] = [
        (f"360M, {PROMPTS} prompts at once", partial(batching, engine, prompts), BATCH_TARGET),
        ("360M, look-up, quoting", partial(speculation, engine, tasks.QUOTING), None),
        ("360M, look-up, a story", partial(speculation, engine, tasks.STORY), LOOK_UP_TARGET),
    ]
    cases += [
        (f"1.7B, draft, {task}, temperature {heat}", partial(speculation, drafted, text, heat), None)
        for heat in (0, 0.7)
        for task, text in (tasks.MIX | {"a story": tasks.STORY}).items()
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
    print(f"{cpu_name()}; {arguments.threads} threads\n")
    print_table(["decode", "plain tokens/s", "with it", "ratio", "same tokens", "target"], rows)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
