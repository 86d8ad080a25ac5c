"""Times the shared batch and the server: a reused prefix, many clients, a schema, and HTTP's own cost.

Exits with 1 if a target is missed.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import prepare

import catlass_ep
from catlass_ep._cli.shared import print_table
from catlass_ep._provider.machine import cpu_name

CLIENTS, PREFIX, TOKENS = 16, 2000, 48
# A text that is too long to end within the tokens that are timed.
SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string", "minLength": 999}},
    "required": ["story"],
}

Rate = Callable[[], float]


def story(number: int) -> Any:
    return [{"role": "user", "content": f"Write story number {number}."}]


def timed(work: Callable[[], float]) -> Rate:
    """``work`` returns how much it has done."""

    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    return rate


def cases(client: openai.OpenAI, llm: catlass_ep.LLM) -> list[tuple[str, Rate, Rate, float]]:
    """Each has a name, the rate to compare with, the rate in question, and the target for their ratio."""
    numbers, starts = itertools.count(1000), [0]

    def first_token(is_new: bool) -> int:
        starts[0] = next(numbers) if is_new else starts[0]
        prompt = [*range(starts[0], starts[0] + PREFIX), *[next(numbers)] * 16]
        return len(client.completions.create(model="", prompt=prompt, max_tokens=1).choices)

    def answer(**extra: Any) -> int:
        chunks = client.chat.completions.create(
            model="",
            messages=story(next(numbers)),
            max_tokens=TOKENS,
            stream=True,
            extra_body=extra or {"ignore_eos": True},
        )
        return sum(1 for _ in chunks) - 1

    def crowd() -> int:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return sum(pool.map(lambda _: answer(), range(CLIENTS)))

    def directly() -> int:
        return llm.chat(story(next(numbers)), max_new_tokens=TOKENS, ignore_eos=True).completion_tokens

    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    return [
        (
            "first tokens after a shared prefix",
            timed(lambda: first_token(True)),
            timed(lambda: first_token(False)),
            20,
        ),
        (f"tokens of {CLIENTS} clients against one", timed(answer), timed(crowd), 4),
        ("tokens under a schema", timed(answer), timed(lambda: answer(response_format=form)), 0.9),
        ("tokens of one client against LLM", timed(directly), timed(answer), 0.97),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    folder = prepare.our_export(prepare.SMOLLM, prepare.WORK, "rotated")
    command = [
        sys.executable,
        "-m",
        "catlass_ep",
        "serve",
        str(folder),
        "--port=0",
        "--json",
        f"--threads={arguments.threads}",
    ]
    rows, met = [], True
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            client = openai.OpenAI(base_url=json.loads(server.stdout.readline())["url"], api_key="none")
            for name, base, own, target in cases(client, catlass_ep.LLM(folder, threads=arguments.threads)):
                # The first turn warms up.
                turns = [(base(), own()) for _ in range(arguments.turns + 1)][1:]
                ratio = statistics.median(after / before for before, after in turns)
                rates = (f"{statistics.median(side):.2f}" for side in zip(*turns, strict=True))
                rows.append([name, *rates, f"{ratio:.2f}", f"{target}{', MISSED' * (ratio < target)}"])
                met &= ratio >= target
        finally:
            server.terminate()
    print(f"{prepare.SMOLLM}; {cpu_name()}; {arguments.threads} threads\n")
    print_table(["per second", "without", "with it", "ratio", "target"], rows)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
