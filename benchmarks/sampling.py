"""Times what each mix of sampling settings adds to a greedy step, with a vocabulary of 262,144 tokens.

The weights are random, so all tokens are about as likely, which is the worst case for the filters.
Exits with 1 if the target is missed.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import prepare
import shapes
from report import Targets, print_markdown

from catlass_ep._engine.params import SamplingParams
from catlass_ep._opening import open_engine
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.timing import random_prompt, timed_answer

TARGET_MS = 0.4
GREEDY = SamplingParams(33, ignore_eos=True, seed=0, speculate=False)
PROMPT_TOKENS = 256

_WARM: dict[str, Any] = {"temperature": 0.7}
_PENALTIES: dict[str, Any] = {
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.5,
    "logit_bias": {token: -1.0 for token in range(100)},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "Temperature 0.7": _WARM,
    "With `top_k`": _WARM | {"top_k": 40},
    "With `top_p`": _WARM | {"top_p": 0.9},
    "With `min_p`": _WARM | {"min_p": 0.05},
    "With penalties and a bias": _WARM | _PENALTIES,
    "Greedy, with 20 log-probabilities": {"logprobs": 20},
    "All of these but `top_k`": _WARM | _PENALTIES | {"top_p": 0.9, "min_p": 0.05, "logprobs": 20},
    "All of these": _WARM | _PENALTIES | {"top_k": 40, "top_p": 0.9, "min_p": 0.05, "logprobs": 20},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=prepare.WORK, help="where the export is kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    folder = prepare.default_export(shapes.LARGE_VOCABULARY, arguments.work)
    engine = open_engine(folder, threads=arguments.threads)
    prompt = random_prompt(PROMPT_TOKENS, engine.folder.vocabulary)

    def step_ms(params: SamplingParams) -> float:
        rate = timed_answer(engine, prompt, params).decode_rate()
        assert rate
        return 1e3 / rate

    print(f"{cpu_name()}; {arguments.threads} threads; a greedy step takes {step_ms(GREEDY):.1f} ms")
    rows = []
    targets = Targets()
    for name, settings in SETTINGS.items():
        params = replace(GREEDY, **settings)
        added = statistics.median(step_ms(params) - step_ms(GREEDY) for _ in range(arguments.turns))
        rows.append([name, f"{added:.2f}"])
        targets.at_most(name, added, TARGET_MS)
    print_markdown(["Settings", "Added ms"], rows)
    targets.print_and_exit()


if __name__ == "__main__":
    main()
