"""Times prefill and decode on this provider and on onnxruntime-genai, in turns, beside the machine's limits.

Exits with 1 if a target is missed. docs/performance.md gives the method.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort
import onnxruntime_genai as genai
from huggingface_hub import snapshot_download

import catlass_ep
from catlass_ep._cli.shared import print_table
from catlass_ep._machine import cpu_name, measure_limits
from catlass_ep._progress import note, track
from catlass_ep._timing import TimedTokens, random_prompt, summarize

TARGET = 1.3
PEER = "genai int4, CPU EP"
OURS = "catlass_ep w4a8"
UNCHANGED = "genai int4, catlass_ep"
SHORT_CONTEXT = 16
# An idle onnxruntime pool spins for about 50 ms, which would take a core from the next contender.
PAUSE_SECONDS = 0.2

Stream = Callable[[list[int], int], Iterator[int]]


def export_both(model: str, work: Path) -> tuple[Path, Path]:
    source = (
        model
        if Path(model).is_dir()
        else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    ours, theirs = work / Path(model).name / "catlass", work / Path(model).name / "genai"
    catlass_ep.export.export_llm(source, ours, "w4a8", method="rtn")
    if not (theirs / "tokenizer.json").exists():
        note("Exporting with onnxruntime-genai's builder")
        extra = ["hf_token=false", "accuracy_level=4", "block_size=32", "prune_lm_head=true"]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
        paths = ["-i", source, "-o", str(theirs), "-c", str(work / "builder-cache")]
        built = subprocess.run([*command, *paths, "--extra_options", *extra], capture_output=True, text=True)
        if built.returncode:
            sys.exit(built.stderr[-2000:])
    return ours, theirs


def catlass_stream(folder: Path, threads: int, isa: str) -> Stream:
    llm = catlass_ep.LLM(folder, {"isa": isa}, threads)
    return lambda prompt, count: llm.stream(prompt, count, ignore_eos=True)


def genai_stream(folder: Path, threads: int, our_options: dict[str, str] | None = None) -> Stream:
    config = genai.Config(str(folder))
    if our_options is not None:
        genai.register_execution_provider_library(catlass_ep.get_ep_name(), catlass_ep.get_library_path())
        config.clear_providers()
        config.append_provider(catlass_ep.get_ep_name())
        for key, value in our_options.items():
            config.set_provider_option(catlass_ep.get_ep_name(), key, value)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def tokens(generator: Any, prompt: list[int], count: int) -> Iterator[int]:
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    def stream(prompt: list[int], count: int) -> Iterator[int]:
        # The cache is allocated here, outside the timing, and no larger than the run needs.
        parameters = genai.GeneratorParams(model)
        length = len(prompt) + count
        parameters.set_search_options(do_sample=False, max_length=length, min_length=length)
        return tokens(genai.Generator(model, parameters), prompt, count)

    return stream


def race(
    streams: dict[str, Stream], vocabulary: int, arguments: argparse.Namespace
) -> dict[str, dict[str, Any]]:
    """For each phase and contender, the summary of its rates. The first round only warms up."""
    phases = {
        f"prefill {arguments.prefill}": (arguments.prefill, 1),
        f"decode {arguments.decode} after {arguments.context}": (arguments.context, arguments.decode + 1),
    }
    rates: dict[str, dict[str, list[float | None]]] = {
        phase: {name: [] for name in streams} for phase in phases
    }
    for turn in track(range(arguments.repeats + 1), "Timing"):
        for phase, (prompt_tokens, count) in phases.items():
            for name in list(streams)[:: -1 if turn % 2 else 1]:
                time.sleep(PAUSE_SECONDS)
                timed = TimedTokens(streams[name](random_prompt(prompt_tokens, vocabulary), count)).drained()
                rates[phase][name].append(
                    timed.prefill_rate(prompt_tokens) if count == 1 else timed.decode_rate()
                )
    return {
        phase: {name: summarize(own[1:]) for name, own in by_name.items()} for phase, by_name in rates.items()
    }


def layer_operations(folder: Path) -> float:
    """Multiplications and additions in the matmuls that every prefilled token goes through."""
    import onnx

    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer}
    total = 0
    for node in graph.node:
        if node.op_type == "Slice":
            break
        if node.op_type == "QuantLinear":
            k = next(attribute.i for attribute in node.attribute if attribute.name == "k")
            total += sum(2 * k * rows[name] for name in node.input if name.endswith(".weight"))
    return total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a hub id or a folder")
    parser.add_argument(
        "--work", type=Path, default=Path("build/benchmarks"), help="where the exports are kept"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--isa", default="auto", help="for this provider; the peer always takes its best")
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--decode", type=int, default=128)
    parser.add_argument("--context", type=int, default=SHORT_CONTEXT)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()

    ours, theirs = export_both(arguments.model, arguments.work)
    vocabulary = json.loads((ours / "genai_config.json").read_text())["model"]["vocab_size"]
    streams = {
        PEER: genai_stream(theirs, arguments.threads),
        UNCHANGED: genai_stream(
            theirs, arguments.threads, {"isa": arguments.isa, "threads": str(arguments.threads)}
        ),
        OURS: catlass_stream(ours, arguments.threads, arguments.isa),
    }
    results = race(streams, vocabulary, arguments)
    time.sleep(PAUSE_SECONDS)
    limits = measure_limits(arguments.threads, arguments.isa)

    print(f"{arguments.model}; {cpu_name()}; {arguments.threads} threads; isa {arguments.isa}")
    print(f"onnxruntime {ort.__version__}; onnxruntime-genai {genai.__version__}\n")
    rows, ratios = [], []
    for phase, by_name in results.items():
        for name, rates in by_name.items():
            ratio = rates["median"] / by_name[PEER]["median"]
            ratios += [ratio] * (name != PEER)
            rows.append(
                [phase, name, "{median:.1f} ({min:.1f} to {max:.1f})".format(**rates), f"{ratio:.2f}"]
            )
    print_table(["phase", "contender", "tokens/s", "ratio"], rows)

    prefill, decode = (by_name[OURS]["median"] for by_name in results.values())
    sizes = [(folder / "model.onnx.data").stat().st_size for folder in (ours, theirs)]
    operations, traffic = prefill * layer_operations(ours) / 1e9, decode * sizes[0] / 1e9
    peak, bandwidth = limits["int8_gop_per_s"], limits["read_gb_per_s"]
    print(f"\nweights: ours {sizes[0] / 1e6:.1f} MB, genai's {sizes[1] / 1e6:.1f} MB")
    print(
        f"our prefill: {operations:.0f} GOP/s, {operations / peak:.0%} of the int8 peak of {peak:.0f} GOP/s"
    )
    print(
        f"our decode: {traffic:.1f} GB/s, {traffic / bandwidth:.0%} of the bandwidth of {bandwidth:.1f} GB/s"
    )
    print(f"target of {TARGET} times the peer: {'met' if min(ratios) >= TARGET else 'MISSED'}")
    return int(min(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
