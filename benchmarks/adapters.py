"""Times what an unmerged adapter costs, and the first token behind a saved prompt after a restart.

Exits with 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import prepare
from prompts import KINDS
from race import add_race_arguments
from report import Targets, model_name, print_markdown
from safetensors.numpy import save_file

from catlass_ep._adapters import open_adapter, read_sites
from catlass_ep._engine.engine import Engine, run_to_end
from catlass_ep._engine.lora import Lora
from catlass_ep._engine.params import SamplingParams
from catlass_ep._opening import open_engine
from catlass_ep._tools.timing import random_prompt

_RANK = 16
_SAVED_TOKENS = 8000
_RESTARTS = 3
_BATCH = 8


def write_adapter(engine: Engine, folder: Path, seed: int) -> Lora | None:
    """For all linear layers but the output layer. B is tiny, so both sides write the same text."""
    rng = np.random.default_rng(seed)
    tensors = {}
    sites = read_sites(engine.folder.model, engine.session.get_modelmeta().custom_metadata_map)
    for site in sites.nodes[:-1]:
        for weight in site.weights:
            module = f"base_model.model.model.{weight.source.removesuffix('.weight')}"
            outputs, inputs = weight.shape
            tensors[f"{module}.lora_A.weight"] = rng.standard_normal((_RANK, inputs), np.float32)
            # Weights of zeros would all share one piece of memory, and so be read faster.
            tensors[f"{module}.lora_B.weight"] = 1e-20 * rng.standard_normal((outputs, _RANK), np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": _RANK}))
    return open_adapter(engine, folder)


def seconds_of(
    engine: Engine, prompt: list[int], params: SamplingParams, adapters: list[Lora | None]
) -> tuple[float, float]:
    """Of prefill and of decode, for a batch with a request for each adapter."""
    requests = [engine.request(prompt, params, owner=None, adapter=adapter) for adapter in adapters]
    start = time.perf_counter()
    arrivals = [time.perf_counter() for _ in engine.follow(requests)]
    return arrivals[0] - start, arrivals[-1] - arrivals[0]


def adapter_costs(engine: Engine, turns: int, scratch: Path) -> dict[str, float]:
    """The time with an adapter over that without, as the median of pairs of turns."""
    first, second = (write_adapter(engine, scratch, seed) for seed in range(2))
    prompts = [engine.tokenizer.encode(texts[0]) for texts in KINDS.values()]
    plain = SamplingParams(24, True, speculate=False)
    cases = {
        "Plain decode": (prompts, plain, [first]),
        "Decode with guessing": (prompts, SamplingParams(32, True), [first]),
        f"{_BATCH} requests with 2 adapters": ([prompts[0][:4]], plain, [first, second] * (_BATCH // 2)),
        "Prefill 256": ([random_prompt(256, engine.folder.vocabulary)], SamplingParams(1, True), [first]),
    }
    costs = {}
    for name, (texts, params, adapters) in cases.items():
        phase = 0 if name.startswith("Prefill") else 1
        ratios = []
        for turn in range(turns * len(texts) + 1):
            sides: list[list[Lora | None]] = [adapters, [None] * len(adapters)]
            seconds = [0.0, 0.0]
            for side in (0, 1) if turn % 2 else (1, 0):
                seconds[side] = seconds_of(engine, texts[turn % len(texts)], params, sides[side])[phase]
            ratios.append(seconds[0] / seconds[1])
        # The first turn warms up.
        costs[name] = statistics.median(ratios[1:])
    return costs


def first_token(folder: Path, options: dict[str, str], cache: Path) -> tuple[float, list[int]]:
    """The seconds from the request to its first token, and the answer."""
    engine = open_engine(folder, options, prompt_cache=cache)
    request = engine.request(random_prompt(_SAVED_TOKENS, engine.folder.vocabulary), SamplingParams(8, True))
    start = time.perf_counter()
    pieces = engine.follow([request])
    next(pieces)
    seconds = time.perf_counter() - start
    run_to_end(pieces)
    return seconds, request.tokens


def in_new_process(folder: Path, options: dict[str, str], cache: Path) -> tuple[float, list[int]]:
    pool = multiprocessing.get_context("spawn").Pool(1)
    result = pool.apply(first_token, [folder, options, cache])
    # The process must exit by itself, to finish saving.
    pool.close()
    pool.join()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a hub id or an export's folder; may be repeated")
    parser.add_argument("--turns", type=int, default=3, help="for each prompt; 0 leaves adapters out")
    parser.add_argument("--restarts", type=int, default=_RESTARTS, help="0 leaves saved prompts out")
    add_race_arguments(parser)
    arguments = parser.parse_args()
    options = {"threads": str(arguments.threads), "isa": arguments.isa}
    targets = Targets()
    rows = []
    for model in arguments.model or (prepare.SMOLLM, prepare.SMOLLM_LARGE):
        name = model_name(model)
        folder = Path(model) if Path(model).is_dir() else prepare.default_export(model, arguments.work)
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.turns:
                costs = adapter_costs(open_engine(folder, options), arguments.turns, Path(scratch))
                rows += [[name, case, f"{cost - 1:+.1%} with an adapter"] for case, cost in costs.items()]
                for case in ("Plain decode", "Decode with guessing"):
                    targets.at_most(f"{name}, {case}: time with an adapter over without", costs[case], 1.1)
            if arguments.restarts:
                runs = [in_new_process(folder, options, Path(scratch)) for _ in range(1 + arguments.restarts)]
                computed, expected = runs[0]
                loaded = statistics.median(seconds for seconds, _ in runs[1:])
                case = f"First token behind {_SAVED_TOKENS:,}"
                rows.append([name, case, f"{computed:.2f} s, and {loaded:.3f} s after a restart"])
                targets.at_least(f"{name}: gain from a saved prompt", computed / loaded, 20)
                is_same = all(tokens == expected for _, tokens in runs)
                targets.add(
                    f"{name}: tokens behind a saved prompt", "same" if is_same else "other", "same", is_same
                )
    print_markdown(["Model", "Case", "Found"], rows)
    targets.print_and_exit()


if __name__ == "__main__":
    main()
