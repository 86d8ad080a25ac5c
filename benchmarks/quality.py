"""Size, export time and divergence from torch in fp32, of our exports and of the peers'."""

import argparse
import inspect
import json
import statistics
import time
from functools import partial
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import prepare
import quality_peers
from chart import scatter_chart
from turns import time_in_turns

import catlass_ep
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.compare import predictions, texts
from catlass_ep._tools.compare.source import Source
from catlass_ep.export import export_llm

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, TOKENS_OF_A_KIND = 8192, 1024
BASELINE = "w4a8-rtn"
EXPORTS: dict[str, dict[str, Any]] = {
    "quick": {},
    **{f"gptq-{size}": {"method": "gptq", "size": size} for size in (75, 92, 105)},
    "portable-95": {"portable": True, "size": 95},
    "rtn": {"method": "rtn"},
    BASELINE: {"quant": "w4a8", "method": "rtn"},
    **{quant: {"quant": quant} for quant in ("w4a8", "w8a8", "w8a8-token")},
}
# The most megabytes, divergence and seconds.
TARGETS = {
    (SMALL, "quick"): (87, 0.013, 30),
    (SMALL, "portable-95"): (95, 0.04, 60),
    (SMALL, "gptq-75"): (75, 0.055, 600),
    (SMALL, "gptq-92"): (92, 0.016, 600),
    (SMALL, "gptq-105"): (105, 0.007, 600),
    (prepare.SMOLLM, "quick"): (218, 0.016, 50),
    (prepare.SMOLLM_LARGE, "quick"): (960, 0.026, 425),
}
QUESTIONS = [
    "I have rice, two eggs and half an onion. What can I cook tonight?",
    "My landlord hasn't answered for a week. Write him a polite reminder about the broken heating.",
    "Why is the sky blue, but a sunset red?",
    "A train leaves at 9:40 and takes 2 hours and 35 minutes. When does it arrive?",
    "Tell me a short story about a lighthouse keeper.",
    "I feel nervous about my first day at work. Any advice?",
]


def windows_by_kind(baseline: Path) -> dict[str, list[Any]]:
    """The first is the main text. Nothing is calibrated on any of them."""
    folder, llm = open_folder(baseline), catlass_ep.LLM(baseline)
    chats = [f"User: {question}\nAssistant: {llm.generate(question, 160)}\n" for question in QUESTIONS]
    others = {
        "prose": resources.files("catlass_ep._tools.compare").joinpath("sample.txt").read_text("utf-8"),
        "code": inspect.getsource(argparse.HelpFormatter),
        "chat": "".join(chats),
    }
    others |= json.loads(Path(__file__).with_name("foreign_texts.json").read_text("utf-8"))
    manual = texts.text_windows(folder, "\n".join(topics[name] for name in sorted(topics)), TOKENS)
    return {"manual": manual} | {
        kind: texts.text_windows(folder, text, TOKENS_OF_A_KIND) for kind, text in others.items()
    }


def decode_some(llm: catlass_ep.LLM) -> None:
    list(llm.stream([0], 8, ignore_eos=True, speculate=False))


def speed_ratios(folder: Path, baseline: Path, isa: str) -> list[float]:
    """Of prefill and of decode. Which model is loaded first matters a little, so both orders count."""
    ratios: list[list[float]] = [[], []]
    for order in (1, -1):
        llms = [catlass_ep.LLM(path, {"isa": isa}) for path in [folder, baseline][::order]][::order]
        decodes = [partial(decode_some, llm) for llm in llms]
        prefills = [
            partial(lambda llm: next(llm.stream(list(range(128)), 1, ignore_eos=True)), llm) for llm in llms
        ]
        for runs, found in zip([prefills, decodes], ratios, strict=True):
            ours, theirs = time_in_turns(runs, 20)
            found += [a / b for a, b in zip(theirs, ours, strict=True)]
    return [statistics.median(found) for found in ratios]


def draw(rows: dict[str, dict[str, Any]]) -> str:
    def points(*prefixes: str) -> dict[str, tuple[float, float]]:
        return {name: (row["MB"], row["manual"]) for name, row in rows.items() if name.startswith(prefixes)}

    series = {
        "catlass_ep": points("quick", "gptq"),
        "llama.cpp, calibrated": points(*quality_peers.LLAMA_CPP),
        "onnxruntime-genai": points(*quality_peers.GENAI),
    }
    return scatter_chart("Mean KL divergence from the float model; lower is better", "MB", series)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*EXPORTS, *quality_peers.LLAMA_CPP, *quality_peers.GENAI]
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--exports", nargs="*", choices=names, default=list(EXPORTS))
    parser.add_argument(
        "--isas", nargs="*", default=[], help=f"time the default export against {BASELINE} on these"
    )
    parser.add_argument("--folders", nargs="*", type=Path, default=[], help="also score these exports")
    parser.add_argument("--chart", type=Path, help="draw all that has been measured so far")
    arguments = parser.parse_args()
    model, work = arguments.model, prepare.WORK / Path(arguments.model).name
    checkpoint, baseline = prepare.checkpoint(model, work), prepare.our_export(model, prepare.WORK, "w4a8")
    record = work / "quality.json"
    rows = json.loads(record.read_text()) if record.exists() else {}
    print(f"{model} on {cpu_name()}", flush=True)
    sides: list[predictions.Predictor] = []
    for name in arguments.exports:
        start = time.perf_counter()
        path = (
            export_llm(checkpoint, work / name, **EXPORTS[name])
            if name in EXPORTS
            else quality_peers.export(name, model, work)
        )
        rows[name] = {"MB": prepare.weight_bytes(path) / 1e6, "seconds": time.perf_counter() - start}
        sides.append(catlass_ep.LLM(path).logits if name in EXPORTS else quality_peers.predictor(path))
    for folder in arguments.folders:
        rows[str(folder)] = {"MB": prepare.weight_bytes(folder) / 1e6}
        sides.append(catlass_ep.LLM(folder).logits)
    scored = [*arguments.exports, *map(str, arguments.folders)]
    if sides:
        pairs = [(index, len(sides)) for index in range(len(sides))]
        sides.append(Source(checkpoint, open_folder(baseline).vocabulary).logits)
        for kind, windows in windows_by_kind(baseline).items():
            for name, found in zip(scored, predictions.measure(sides, pairs, windows)[0], strict=True):
                rows[name] = {"top-1": found.top1} | rows[name] | {kind: found.kl}
        record.write_text(json.dumps(rows))
    for name in scored:
        row, verdict = rows[name], ""
        if target := TARGETS.get((model, name)):
            missed = [
                key for key, most in zip(("MB", "manual", "seconds"), target, strict=True) if row[key] > most
            ]
            verdict = f"MISSED: {', '.join(missed)}" if missed else "met"
        print(f"{name:12}", *(f"{key} {value:.4g} " for key, value in row.items()), verdict, flush=True)
    for isa in arguments.isas:
        prefill, decode = speed_ratios(work / "quick", baseline, isa)
        print(
            f"{isa}: {prefill:.2f} times as fast as {BASELINE} in prefill, {decode:.2f} in decode", flush=True
        )
    if arguments.chart:
        arguments.chart.write_text(draw(rows))


if __name__ == "__main__":
    main()
