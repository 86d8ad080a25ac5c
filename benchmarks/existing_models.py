"""Times unchanged ONNX models with this provider and on the CPU provider alone, in turns.

Exits with 1 if one is more than 5% slower with this provider, or gives another result.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from turns import Rivals, stock_session

from catlass_ep._cli.shared import add_option_arguments, options_of, print_table
from catlass_ep._provider.machine import cpu_name

LOWEST_RATIO = 0.95
LOWEST_COSINE = 0.999999
# Dynamic quantization turns a last-bit difference into a flipped code, even between two settings of the CPU
# provider. So there each provider is judged by its distance from the float model.
FLOAT_MODELS, MOST_DISTANCE_RATIO = {"MiniLM quantized": "MiniLM float"}, 1.2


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("build/benchmarks"), help="where the export is kept"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128, 512])
    parser.add_argument("--turns", type=int, default=21)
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
        rivals = Rivals(path, options)
        stock, ours = rivals.stock, rivals.ours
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
            agrees = cosine >= LOWEST_COSINE
            if name in FLOAT_MODELS:
                exact = stock_session(models[FLOAT_MODELS[name]], 1).run(None, feeds)[0].ravel()
                agrees = np.linalg.norm(found - exact) <= MOST_DISTANCE_RATIO * np.linalg.norm(
                    expected - exact
                )
            timing = rivals.time(feeds, arguments.turns)
            passed &= bool(timing.ratio >= LOWEST_RATIO and agrees)
            times = [f"{1e3 * seconds:.2f}" for seconds in (timing.stock_seconds, timing.our_seconds)]
            rows.append([name, rivals.claimed, tokens, *times, f"{timing.ratio:.2f}", f"{cosine:.6f}"])
    print(f"{cpu_name()}; {options['threads']} threads; onnxruntime {ort.__version__}\n")
    print_table(["model", "our nodes", "tokens", "CPU EP ms", "our ms", "speed ratio", "cosine"], rows)
    print(f"\ntarget of {LOWEST_RATIO} times the CPU provider, same results: {'met' if passed else 'MISSED'}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
