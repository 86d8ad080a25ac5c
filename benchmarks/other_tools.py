"""Times what other tools wrote, here and on the CPU provider, in turns: QMoE, optimum's decoder and MiniLM.

Exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import prepare
from huggingface_hub import hf_hub_download
from onnx_files import optimum_python
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from single_nodes import codes, normal, serialized
from turns import PAUSE_SECONDS, Rivals, median_ratio, stock_session, time_in_turns

import catlass_ep
from catlass_ep._cli.shared import print_table
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.timing import random_prompt, timed_answer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The experts of Qwen3-30B-A3B, but a quarter as many.
EXPERTS, CHOSEN, HIDDEN, WIDTH = 32, 8, 2048, 768
PROMPT, DECODED = 512, 64


class Row(NamedTuple):
    name: str
    theirs: list[float]  # seconds in each turn
    ours: list[float]
    target: float


def qmoe_rows(threads: int, turns: int) -> Iterator[Row]:
    """As onnxruntime-genai's builder writes the node: blocks of 32, or one scale for each row."""
    for name, block_size, level in [("blocks, level 4", 32, 4), ("blocks", 32, 0), ("rows", 0, 0)]:
        weights: dict[str, object] = {}
        for part, n, k in [("fc1", 2 * WIDTH, HIDDEN), ("fc2", HIDDEN, WIDTH)]:
            scales = normal(EXPERTS, n, *([k // block_size] if block_size else [])) / 100
            weights |= {part: codes(256, EXPERTS, n, k // 2), f"{part}_scales": scales}
        node = onnx.helper.make_node(
            "QMoE",
            ["x", "logits", "fc1", "fc1_scales", "", "fc2", "fc2_scales"],
            ["y"],
            domain="com.microsoft",
            k=CHOSEN,
            activation_type="swiglu",
            swiglu_fusion=1,
            normalize_routing_weights=1,
            block_size=block_size or None,
            accuracy_level=level or None,
        )
        for tokens in (1, 128):
            # Each call takes other experts, so that the weights come from memory, as in a model.
            feeds = [{"x": normal(tokens, HIDDEN), "logits": normal(tokens, EXPERTS)} for _ in range(16)]
            rivals = Rivals(serialized([node], feeds[0], weights), {"threads": str(threads)})
            assert rivals.claimed == 1
            runs = [
                partial(_each, partial(s.run, None), feeds[: 1 + 15 // tokens])
                for s in (rivals.stock, rivals.ours)
            ]
            seconds = np.divide(time_in_turns(runs, turns), 1 + 15 // tokens).tolist()
            yield Row(f"QMoE of 4 bits, {name}, {tokens} tokens", seconds[0], seconds[1], 2)


def _each(run: Callable[[dict[str, object]], object], feeds: list[dict[str, object]]) -> None:
    for own in feeds:
        run(own)


def optimum_export(work: Path) -> Path:
    folder = work / Path(SMOLLM).name / "optimum"
    if not (folder / "model_q4.onnx").exists():
        exporter = optimum_python(work).with_name("optimum-cli")
        task = ["--task", "text-generation-with-past"]
        prepare.run(exporter, "export", "onnx", *task, "-m", prepare.checkpoint(SMOLLM, work), folder)
        quantizer = MatMulNBitsQuantizer(
            str(folder / "model.onnx"), block_size=32, is_symmetric=True, accuracy_level=4
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(folder / "model_q4.onnx"))
    return folder


def optimum_rows(threads: int, turns: int, work: Path) -> Iterator[Row]:
    """Our own loop drives both providers."""
    folder = open_folder(optimum_export(work))
    engines = (
        Engine(runner_for(folder, stock_session(str(folder.model), threads))),
        catlass_ep.LLM(folder.path, threads=threads)._engine,
    )
    for name, length, count, target in [
        ("prefill 512", PROMPT, 1, 2.5),
        ("decode after 16", 16, DECODED + 1, 1.5),
    ]:
        seconds: dict[Engine, list[float]] = {engine: [] for engine in engines}
        for turn in range(turns + 1):
            for engine in engines[:: -1 if turn % 2 else 1]:
                time.sleep(PAUSE_SECONDS)
                prompt = random_prompt(length, folder.vocabulary)
                timed = timed_answer(engine, prompt, SamplingParams(count, True, speculate=False))
                seconds[engine].append(1 / (timed.decode_rate() or timed.prefill_rate(1) or 0))
        theirs, ours = (own[1:] for own in seconds.values())
        yield Row(f"SmolLM2-135M by optimum at 4 bits, {name}", theirs, ours, target)


def minilm_rows(threads: int, turns: int) -> Iterator[Row]:
    """Our export against the hub's quantized file, which leaves the pooling to its caller."""
    theirs = stock_session(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), threads)
    ours = catlass_ep.Encoder("sentence-transformers/all-MiniLM-L6-v2", threads=threads)._runner.session
    for texts, tokens in [(1, 16), (1, 128), (8, 128), (4, 256)]:
        ids = codes(20000, texts, tokens, dtype=np.int64)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        seconds = time_in_turns([partial(session.run, None, feeds) for session in (theirs, ours)], turns)
        yield Row(f"all-MiniLM-L6-v2 at 8 bits, {texts} x {tokens} tokens", seconds[0], seconds[1], 1.5)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=prepare.WORK, help="where the export is kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    counts = arguments.threads, arguments.turns
    table, met = [], True
    for row in [*qmoe_rows(*counts), *optimum_rows(*counts, arguments.work), *minilm_rows(*counts)]:
        ratio = median_ratio(row.theirs, row.ours)
        times = [f"{1e3 * statistics.median(own):.2f}" for own in (row.theirs, row.ours)]
        table.append([row.name, *times, f"{ratio:.2f}", f"{row.target}{', MISSED' * (ratio < row.target)}"])
        met &= ratio >= row.target
    print(f"{cpu_name()}; {arguments.threads} threads\n")
    print_table(["case", "CPU EP ms", "our ms", "speed ratio", "target"], table)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
