"""Times the shared batch and the server: a reused prefix, many clients, a schema, and HTTP's own cost.

Exits with 1 if a target is missed.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import prepare
from servers import llama_server, our_server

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


def cases(
    client: openai.OpenAI, peer: openai.OpenAI, llm: catlass_ep.LLM
) -> list[tuple[str, Rate, Rate, float]]:
    """Each has a name, the rate to compare with, the rate in question, and the target for their ratio."""
    numbers, starts = itertools.count(1000), [0]

    def first_token(is_new: bool) -> int:
        starts[0] = next(numbers) if is_new else starts[0]
        prompt = [*range(starts[0], starts[0] + PREFIX), *[next(numbers)] * 16]
        return len(client.completions.create(model="", prompt=prompt, max_tokens=1).choices)

    def answer(server: openai.OpenAI = client, **extra: Any) -> int:
        chunks = server.chat.completions.create(
            model="",
            messages=story(next(numbers)),
            max_tokens=TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=extra or {"ignore_eos": True},
        )
        return list(chunks)[-1].usage.completion_tokens  # type: ignore[union-attr]

    def crowd(server: openai.OpenAI = client) -> int:
        with ThreadPoolExecutor(CLIENTS) as pool:
            return sum(pool.map(lambda _: answer(server), range(CLIENTS)))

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
        (
            f"tokens of {CLIENTS} clients against llama.cpp's server",
            timed(lambda: crowd(peer)),
            timed(crowd),
            2,
        ),
        ("tokens under a schema", timed(answer), timed(lambda: answer(response_format=form)), 0.9),
        ("tokens of one client against LLM", timed(directly), timed(answer), 0.97),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    folder = prepare.our_export(prepare.SMOLLM, prepare.WORK, "rotated")
    rows = []
    met = True
    peer_file = prepare.gguf(prepare.SMOLLM, prepare.WORK, "Q4_0")
    peer_flags = f"-np {CLIENTS} -c {CLIENTS * 256} --temp 0".split()
    with (
        llama_server(peer_file, arguments.threads, *peer_flags) as peer_url,
        our_server(folder, arguments.threads) as url,
    ):
        peer = openai.OpenAI(base_url=peer_url, api_key="none")
        client = openai.OpenAI(base_url=url, api_key="none")
        llm = catlass_ep.LLM(folder, threads=arguments.threads)
        for name, base, measured, target in cases(client, peer, llm):
            # The first turn warms up.
            turns = [(base(), measured()) for _ in range(arguments.turns + 1)][1:]
            ratio = statistics.median(after / before for before, after in turns)
            rates = (f"{statistics.median(side):.2f}" for side in zip(*turns, strict=True))
            rows.append([name, *rates, f"{ratio:.2f}", f"{target}{', MISSED' * (ratio < target)}"])
            met &= ratio >= target
    print(f"{prepare.SMOLLM}; {cpu_name()}; {arguments.threads} threads\n")
    print_table(["per second", "without", "with it", "ratio", "target"], rows)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
