"""The calibrated quantizer against rounding to nearest: size, time, and divergence from torch in fp32."""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from turns import time_in_turns

import catlass_ep
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.compare import predictions, texts
from catlass_ep._tools.compare.source import Source
from catlass_ep.export import export_llm

TOKENS = 8192
# Each export's arguments, and for SmolLM2-135M its target: a ratio to rtn's divergence, or a divergence.
EXPORTS: dict[str, tuple[dict[str, Any], float | None, float | None]] = {
    "rtn": ({"method": "rtn"}, None, None),
    "default": ({}, 0.27, None),
    "size": ({"size": 105}, 0.135, None),
    "w8a8-rtn": ({"quant": "w8a8", "method": "rtn"}, None, None),
    "w8a8": ({"quant": "w8a8"}, None, 0.005),
    "w8a8-token-rtn": ({"quant": "w8a8-token", "method": "rtn"}, None, None),
    "w8a8-token": ({"quant": "w8a8-token"}, None, None),
}


def speed_ratios(folder: Path, baseline: Path) -> list[float]:
    """Of prefill and of decode. Which model is loaded first matters a little, so both orders count."""
    ratios: list[list[float]] = [[], []]
    for order in (1, -1):
        llms = [catlass_ep.LLM(path) for path in [folder, baseline][::order]][::order]
        streams = [llm.stream([0], 4096, ignore_eos=True) for llm in llms]
        prefills = [
            partial(lambda llm: next(llm.stream(list(range(128)), 1, ignore_eos=True)), llm) for llm in llms
        ]
        for runs, found in zip(
            [prefills, [partial(next, stream) for stream in streams]], ratios, strict=True
        ):
            ours, theirs = time_in_turns(runs, 20)
            found += [a / b for a, b in zip(theirs, ours, strict=True)]
    return [statistics.median(found) for found in ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--exports", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    arguments = parser.parse_args()
    has_targets = arguments.model == parser.get_default("model")
    text = "\n".join(topics[name] for name in sorted(topics))
    print(f"{arguments.model} on {cpu_name()}, {TOKENS} tokens of pydoc_data.topics")
    with tempfile.TemporaryDirectory() as work:
        for name in dict.fromkeys(["rtn", *arguments.exports]):
            settings, ratio_target, kl_target = EXPORTS[name]
            start = time.perf_counter()
            path = export_llm(arguments.model, Path(work) / name, **settings)
            seconds, folder = time.perf_counter() - start, open_folder(path)
            sides = [catlass_ep.LLM(path).logits, Source(arguments.model, folder.vocabulary).logits]
            (found,), _ = predictions.measure(sides, [(0, 1)], texts.text_windows(folder, text, TOKENS))
            if name == "rtn":
                plain_kl = found.kl
            limit = kl_target or plain_kl * (ratio_target or 0)
            verdict = "" if not (has_targets and limit) else "met" if found.kl <= limit else "MISSED"
            prefill, decode = speed_ratios(path, Path(work) / "rtn")
            print(
                f"{name:15} {(path / 'model.onnx.data').stat().st_size / 1e6:6.1f} MB {seconds:4.0f} s  "
                f"KL {found.kl:.4f} ({found.kl / plain_kl:.3f} of rtn)  top-1 {found.top1:.1%}  "
                f"perplexity {found.perplexity:.2f} for {found.expected_perplexity:.2f}  "
                f"speed of rtn: prefill {prefill:.2f}, decode {decode:.2f}  {verdict}",
                flush=True,
            )


if __name__ == "__main__":
    main()
