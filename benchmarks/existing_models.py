"""Times unchanged ONNX models with this provider and on the CPU provider alone, in turns.

Exits with 1 if one is more than 5% slower with this provider, or gives another result.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download

import catlass_ep
from catlass_ep._cli.shared import add_option_arguments, options_of, print_table
from catlass_ep._machine import cpu_name
from catlass_ep._session import node_records, quiet_session_options

LOWEST_RATIO = 0.95
# An idle onnxruntime pool spins for about 50 ms, which would take a core from the other session.
PAUSE_SECONDS = 0.1
TURN_SECONDS = 0.15
# Dynamic quantization turns a last-bit difference into a flipped code, so its results agree less closely.
LOWEST_COSINE = {"MiniLM float": 0.999999, "MiniLM quantized": 0.99, "GPT-2 float": 0.999999}


def export_gpt2(path: Path) -> Path:
    if path.exists():
        return path
    import torch
    import transformers

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

        def forward(self, input_ids: torch.Tensor) -> Any:
            return self.model(input_ids, use_cache=False).logits

    path.parent.mkdir(parents=True, exist_ok=True)
    dynamic = {"input_ids": {1: torch.export.Dim("tokens", max=1024)}}
    torch.onnx.export(Logits().eval(), (torch.arange(8)[None],), path, dynamic_shapes=dynamic, verbose=False)
    return path


def seconds_in_turns(
    sessions: list[ort.InferenceSession], feeds: dict[str, Any], turns: int
) -> list[list[float]]:
    medians: list[list[float]] = [[] for _ in sessions]
    for turn in range(turns):
        for session, own in list(zip(sessions, medians, strict=True))[:: -1 if turn % 2 else 1]:
            time.sleep(PAUSE_SECONDS)
            marks = [time.perf_counter()]
            while len(marks) < 3 or marks[-1] - marks[0] < TURN_SECONDS:
                session.run(None, feeds)
                marks.append(time.perf_counter())
            own.append(float(np.median(np.diff(marks)[1:])))
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("build/benchmarks"), help="where the export is kept"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 512])
    parser.add_argument("--turns", type=int, default=9)
    add_option_arguments(parser)
    arguments = parser.parse_args()
    options = {"threads": "2"} | options_of(arguments)
    models = {
        "MiniLM float": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        "MiniLM quantized": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
        "GPT-2 float": str(export_gpt2(arguments.work / "gpt2" / "model.onnx")),
    }
    rows, passed = [], True
    for name, path in models.items():
        stock_options = quiet_session_options()
        stock_options.intra_op_num_threads = int(options["threads"])
        stock = ort.InferenceSession(path, stock_options, providers=["CPUExecutionProvider"])
        ours = catlass_ep.create_session(path, options, quiet_session_options())
        claimed = sum(bool(node.kernel) for node in node_records(ours))
        for tokens in arguments.tokens:
            ids = np.random.default_rng(0).integers(1000, 20000, (1, tokens))
            given = {
                "input_ids": ids,
                "attention_mask": np.ones_like(ids),
                "token_type_ids": np.zeros_like(ids),
            }
            feeds = {value.name: given[value.name] for value in stock.get_inputs()}
            expected, found = (
                session.run(None, feeds)[0].astype(np.float64).ravel() for session in (stock, ours)
            )
            cosine = expected @ found / np.linalg.norm(expected) / np.linalg.norm(found)
            theirs, own = seconds_in_turns([stock, ours], feeds, arguments.turns)
            ratio = statistics.median(a / b for a, b in zip(theirs, own, strict=True))
            passed &= bool(ratio >= LOWEST_RATIO and cosine >= LOWEST_COSINE[name])
            times = [f"{1e3 * statistics.median(seconds):.2f}" for seconds in (theirs, own)]
            rows.append([name, claimed, tokens, *times, f"{ratio:.2f}", f"{cosine:.6f}"])
    print(f"{cpu_name()}; {options['threads']} threads; onnxruntime {ort.__version__}\n")
    print_table(["model", "our nodes", "tokens", "CPU EP ms", "our ms", "speed ratio", "cosine"], rows)
    print(
        f"\ntarget of {LOWEST_RATIO} times the CPU provider, with its results: {'met' if passed else 'MISSED'}"
    )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
