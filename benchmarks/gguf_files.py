"""Runs one GGUF file here and on llama.cpp: speed, memory, the first start, and the cost of rounding.

Exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import prepare
from contenders import Contender, llama_cpp
from race import DECODE, PREFILL, PROMPT, SHORT, Race, Row, add_race_arguments
from report import Targets, model_name, print_markdown, rate_text
from runtimes import LlamaCpp, Setup

import catlass_ep
from catlass_ep._engine.divergence import divergences, log_softmax
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._opening import exported

_SCORED_TOKENS = 512


def linked(model: str, work: Path, quant: str) -> Path:
    return exported(prepare.gguf(model, work, quant))


def first_start(file: Path, threads: int) -> float:
    """The seconds that the command takes for one token, with an empty cache of ours."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "catlass_ep", "generate", str(file), "-p", "Hi", "-n", "1"]
        start = time.perf_counter()
        subprocess.run(
            [*command, f"--threads={threads}"],
            env=os.environ | {"CATLASS_EP_CACHE": cache},
            capture_output=True,
            check=True,
        )
        return time.perf_counter() - start


def packed_bytes(file: Path) -> int:
    """A tied embedding shares the output layer's memory."""
    nodes = catlass_ep.explain(file)
    head = next(node.packed_bytes for node in nodes if node.name == "lm_head")
    tied = [node for node in nodes if node.op_type == "QuantEmbedding" and node.packed_bytes == head]
    return sum(node.packed_bytes for node in nodes if node not in tied)


def rounding_costs(ours: Setup, theirs: Setup) -> list[float]:
    """Each engine's mean KL divergence from fp32 products with the same weights."""
    text = "\n".join(topics[name] for name in sorted(topics))[: 20 * _SCORED_TOKENS]
    tokens = Tokenizer(Path(ours.path)).encode(text, False, None)[:_SCORED_TOKENS]
    exact, rounded = (
        catlass_ep.LLM(ours.path, {"isa": ours.isa, **options}, ours.threads).logits(tokens)
        for options in ({"compute": "fp32"}, {})
    )
    found = (rounded, LlamaCpp(theirs).logits(tokens))
    return [float(divergences(log_softmax(exact), log_softmax(logits)).mean()) for logits in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=prepare.SMOLLM_LARGE, help="a hub id or a folder")
    parser.add_argument("--quant", default="Q4_K_M", help="llama.cpp's name of the file's type")
    parser.add_argument("--turns", type=int, default=5)
    add_race_arguments(parser)
    arguments = parser.parse_args()
    ours = Contender("catlass_ep", arguments.quant, partial(linked, quant=arguments.quant))
    theirs = llama_cpp(arguments.quant)
    rows = [
        Row("Prefill 512", PREFILL, ours, (theirs,), 2.5),
        Row("Plain decode", DECODE, ours, (theirs,), 1.1),
    ]
    race = Race(arguments.model, rows, arguments)
    race.run({PROMPT: arguments.turns, SHORT: arguments.turns})

    name = f"{model_name(arguments.model)}'s {arguments.quant}"
    table = []
    targets = Targets()
    for row in rows:
        assert row.ratio is not None
        table.append([row.title, *(rate_text(race.rate(row.measure, each)) for each in (ours, theirs))])
        targets.at_least(f"{name}: {row.title}, over llama.cpp", race.ratio(row), row.ratio)
    settings = (arguments.model, arguments.work, arguments.threads, arguments.isa)
    costs = rounding_costs(ours.set_up(*settings), theirs.set_up(*settings))
    table.append(["KL from fp32 products", *(f"{cost:.4f}" for cost in costs)])
    file = race.path(theirs)
    targets.at_most(
        f"{name}: weights in memory, over the file", packed_bytes(file) / file.stat().st_size, 1.03
    )
    targets.at_most(f"{name}: seconds to the very first token", first_start(file, arguments.threads), 5)
    print_markdown([name, "Ours", "llama.cpp"], table)
    targets.print_and_exit()


if __name__ == "__main__":
    main()
