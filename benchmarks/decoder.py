"""Times prefill and decode here, on onnxruntime-genai and on llama.cpp, in turns, and against the limits.

Exits with 1 if a target is missed. docs/performance.md gives the method.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import contenders
import onnx
import prepare
import shapes
import tasks
from chart import bar_chart

from catlass_ep._base.files import write_text
from catlass_ep._base.progress import note, track
from catlass_ep._cli.shared import print_table
from catlass_ep._model.folder import open_folder
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._provider.machine import cpu_name, measure_limits
from catlass_ep._tools.timing import TimedTokens, random_prompt, summarize

OURS, GENAI, LLAMA = "catlass_ep", "genai, CPU EP", "llama.cpp Q4_0"
UNCHANGED, OURS_8, LLAMA_8 = "genai on catlass_ep", "catlass_ep w8a8", "llama.cpp Q8_0"
DRAFTED = "catlass_ep with a draft"
PREFILL, DECODE, LONG_PREFILL, LONG_DECODE = (
    "prefill 512",
    "decode after 16",
    "prefill 4096",
    "decode after 4096",
)
SHORT, LONG, DECODED, LONG_DECODED, DRAFTED_TOKENS = 16, 4096, 64, 32, 128
CHART = Path("docs/speed.svg")
LARGEST_SIZE_RATIO = 1.05
# An idle pool spins for up to 50 ms, which would take a core from the next contender.
PAUSE_SECONDS = 0.2


@dataclass(frozen=True)
class Target:
    phase: str
    contender: str
    peers: tuple[str, ...]
    ratio: float | None  # to the fastest of the peers
    share: float | None = None  # of the int8 peak or the read bandwidth, which will do as well


PEAK, BANDWIDTH = 0.8, 0.92
DENSE_TARGETS = [
    Target(PREFILL, OURS, (GENAI, LLAMA), 4, PEAK),
    Target(DECODE, OURS, (GENAI, LLAMA), 2, BANDWIDTH),
    Target(LONG_PREFILL, OURS, (GENAI, LLAMA), 3.5, PEAK),
    Target(LONG_DECODE, OURS, (GENAI, LLAMA), 3.5, BANDWIDTH),
    Target(PREFILL, UNCHANGED, (GENAI,), 3, PEAK),
    Target(DECODE, UNCHANGED, (GENAI,), 1.6, BANDWIDTH),
    Target(PREFILL, OURS_8, (LLAMA_8,), 1.5),
    Target(DECODE, OURS_8, (LLAMA_8,), 1.4, 0.88),
]
LARGE_TARGETS = [
    Target(PREFILL, OURS, (GENAI, LLAMA), 3.2, PEAK),
    Target(DECODE, OURS, (GENAI, LLAMA), 1.5, BANDWIDTH),
    Target(DECODE, DRAFTED, (GENAI, LLAMA), 2.5),
]
# onnxruntime-genai cannot export it.
GRANITE_TARGETS = [Target(PREFILL, OURS, (LLAMA,), None), Target(DECODE, OURS, (LLAMA,), 1)]
RECURRENT_TARGETS = [
    Target(PREFILL, OURS, (GENAI, LLAMA), 2),
    Target(DECODE, OURS, (GENAI, LLAMA), 1.3),
    Target(PREFILL, UNCHANGED, (GENAI,), None),
    Target(DECODE, UNCHANGED, (GENAI,), None),
]
TARGETS = {
    prepare.SMOLLM_LARGE: LARGE_TARGETS,
    prepare.GRANITE: GRANITE_TARGETS,
    shapes.QWEN: RECURRENT_TARGETS,
    shapes.LFM2: RECURRENT_TARGETS,
}


def demands(folder: Path, phase: str) -> tuple[float, float]:
    """For one token of an export: the operations of its matmuls in prefill, and the bytes read in decode."""
    graph = onnx.load(open_folder(folder).model, load_external_data=False).graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    operations, traffic, top_k, is_prefilled = 0.0, 0.0, 0, True
    for node in graph.node:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        top_k = numbers.get("top_k", top_k)
        is_prefilled &= not node.name.endswith(".wanted") and "lm_head" not in node.name
        if node.op_type not in ("QuantLinear", "ExpertLinear", "MatMulNBits"):
            continue
        used = top_k / numbers["num_experts"] if "num_experts" in numbers else 1
        for tensor in (tensors[name] for name in node.input if name in tensors):
            size = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            traffic += used * size
            if tensor.name == node.input[1] or tensor.name.endswith(".weight"):
                operations += used * 2 * (numbers.get("k") or numbers["K"]) * tensor.dims[0] * is_prefilled
    context = LONG + LONG_DECODED / 2 if phase == LONG_DECODE else SHORT + DECODED / 2
    for state in (value for value in graph.input if value.name.startswith("past")):
        kind = state.type.tensor_type
        size = math.prod(dim.dim_value or 1 for dim in kind.shape.dim)
        size *= onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize
        # A recurrent state is read and written.
        traffic += size * (context if state.name.endswith(("key", "value")) else 2)
    return operations, traffic


class Race:
    def __init__(self, model: str, arguments: argparse.Namespace) -> None:
        self.model, self._arguments = model, arguments
        self.targets = TARGETS.get(model, DENSE_TARGETS)
        self.targets = [t for t in self.targets if arguments.long_turns or t.phase in (PREFILL, DECODE)]
        self.rates: dict[tuple[str, str], list[float | None]] = defaultdict(list)
        self._limits: list[dict[str, float]] = []
        work = arguments.work
        self._files = {LLAMA: prepare.gguf(model, work, "Q4_0")}
        if model != prepare.GRANITE:
            self._files |= dict.fromkeys([GENAI, UNCHANGED], prepare.genai_export(model, work))
        self._largest_peer = max(map(prepare.weight_bytes, self._files.values()))
        if model in (shapes.QWEN, shapes.LFM2):
            # Random weights have nothing to calibrate.
            self._files[OURS] = prepare.our_export(model, work, "rotated")
        else:
            self._files[OURS] = self._files[DRAFTED] = prepare.default_export(model, work)
        if model not in TARGETS:
            self._files |= {
                LLAMA_8: prepare.gguf(model, work, "Q8_0"),
                OURS_8: prepare.our_export(model, work, "w8a8"),
            }

    def _open(self, name: str) -> contenders.Stream:
        path, threads, isa = self._files[name], self._arguments.threads, self._arguments.isa
        if name in (LLAMA, LLAMA_8):
            return contenders.llama_cpp_stream(prepare.llama_cpp(self._arguments.work), path, threads)
        if name in (OURS, OURS_8, DRAFTED):
            draft = (
                prepare.default_export(prepare.SMOLLM_SMALL, self._arguments.work)
                if name == DRAFTED
                else None
            )
            return contenders.catlass_stream(path, threads, isa, draft)
        return contenders.genai_stream(path, threads, isa if name == UNCHANGED else None)

    def run(self) -> None:
        needed = {name for target in self.targets for name in (target.contender, *target.peers)}
        streams = {name: self._open(name) for name in self._files if name in needed}
        vocabulary = json.loads((self._files[OURS] / "genai_config.json").read_text())["model"]["vocab_size"]
        for stream in streams.values():
            list(stream(random_prompt(64, vocabulary), 4))
        short = [(512, 1, PREFILL, None), (SHORT, DECODED + 1, None, DECODE)]
        runs = (
            short * self._arguments.turns
            + [(LONG, LONG_DECODED + 1, LONG_PREFILL, LONG_DECODE)] * self._arguments.long_turns
        )
        for turn, (length, count, prefill, decode) in enumerate(track(runs, f"Timing {self.model}")):
            wanted = {
                name for t in self.targets if t.phase in (prefill, decode) for name in (t.contender, *t.peers)
            }
            for name in [name for name in streams if name in wanted][:: -1 if turn // 2 % 2 else 1]:
                time.sleep(PAUSE_SECONDS)
                if name == DRAFTED:
                    self.rates[DECODE, name].append(self._rate_on_mix(streams[name]))
                    continue
                timed = TimedTokens(streams[name](random_prompt(length, vocabulary), count))
                self.rates[str(prefill), name].append(timed.prefill_rate(length))
                self.rates[str(decode), name].append(timed.decode_rate())
            if wanted and decode:
                time.sleep(PAUSE_SECONDS)
                self._limits.append(measure_limits(self._arguments.threads, self._arguments.isa))

    def _rate_on_mix(self, stream: contenders.Stream) -> float:
        """Guessing needs real text. The peers' speed does not depend on the text."""
        prompts = map(Tokenizer(self._files[OURS]).encode, tasks.MIX.values())
        answers = [TimedTokens(stream(prompt, DRAFTED_TOKENS + 1)) for prompt in prompts]
        return statistics.harmonic_mean([answer.decode_rate() or 0 for answer in answers])

    def median(self, phase: str, name: str) -> float:
        return summarize(self.rates[phase, name])["median"]

    def _spread(self, phase: str, name: str) -> str:
        return "{median:.1f} ({min:.1f} to {max:.1f})".format(**summarize(self.rates[phase, name]))

    def report(self) -> bool:
        """Returns whether every target is met."""
        peak, bandwidth = (
            summarize([limits[key] for limits in self._limits]) for key in ("int8_gop_per_s", "read_gb_per_s")
        )
        size = prepare.weight_bytes(self._files[OURS])
        print(
            f"\n{self.model}: ours {size / 1e6:.1f} MB,",
            f"{size / self._largest_peer:.3f} of the larger peer's",
        )
        print(
            "limits: {median:.1f} ({min:.1f} to {max:.1f}) GB/s".format(**bandwidth),
            f"and {peak['median']:.0f} int8 GOP/s",
        )
        rows, met = [], [size <= LARGEST_SIZE_RATIO * self._largest_peer]
        for target in self.targets:
            phase, rate, share = target.phase, self.median(target.phase, target.contender), 0.0
            ratio = rate / max(self.median(phase, peer) for peer in target.peers)
            if target.contender != DRAFTED:
                operations, traffic = demands(self._files[target.contender], phase)
                share = (
                    rate
                    / 1e9
                    * (traffic / bandwidth["median"] if "decode" in phase else operations / peak["median"])
                )
            met.append(ratio >= (target.ratio or 0) or share >= (target.share or 2))
            peers = "; ".join(f"{peer} {self._spread(phase, peer)}" for peer in target.peers)
            goal = (
                f"{target.ratio or ''}"
                + f" or {target.share or 0:.0%}" * bool(target.share)
                + ", MISSED" * (not met[-1])
            )
            rows.append(
                [
                    phase,
                    target.contender,
                    self._spread(phase, target.contender),
                    peers,
                    f"{ratio:.2f}",
                    f"{share:.0%}" * bool(share),
                    goal,
                ]
            )
        print_table(["phase", "contender", "tokens/s", "peers", "ratio", "of limit", "target"], rows)
        return all([*met, GENAI not in self._files or self._report_start_up()])

    def _report_start_up(self) -> bool:
        runtimes = {OURS: "catlass_ep", GENAI: "onnxruntime_genai"}
        found: dict[str, list[list[float]]] = defaultdict(list)
        for name in [*runtimes] * 3:
            command = [
                sys.executable,
                contenders.__file__,
                runtimes[name],
                str(self._files[name]),
                str(self._arguments.threads),
            ]
            found[name].append(json.loads(subprocess.check_output(command)))
        ours, theirs = (
            [statistics.median(column) for column in zip(*found[name], strict=True)] for name in runtimes
        )
        met: bool = ours[0] <= theirs[0] and ours[1] <= theirs[1]
        print(
            f"load to first token: {ours[0]:.2f} s and {ours[1]:.0f} MB; "
            f"genai {theirs[0]:.2f} s and {theirs[1]:.0f} MB" + "; MISSED" * (not met)
        )
        return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a hub id or a folder; may be repeated")
    parser.add_argument(
        "--work", type=Path, default=prepare.WORK, help="where the models and llama.cpp are kept"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--isa", default="auto", help="for this provider; the peers always take their best")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--long-turns", type=int, default=3, help="with 4096 tokens; 0 leaves them out")
    parser.add_argument("--chart", type=Path, help=f"default: {CHART}, unless --model is given")
    arguments = parser.parse_args()

    races = [Race(model, arguments) for model in arguments.model or [prepare.SMOLLM, *TARGETS]]
    versions = ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "onnxruntime-genai"))
    print(
        f"{cpu_name()}; {arguments.threads} threads; isa {arguments.isa}; {versions},",
        f"llama-cpp-python {prepare.LLAMA_CPP_VERSION}",
    )
    met = []
    for race in races:
        race.run()
        met.append(race.report())
        sys.stdout.flush()
    if chart := arguments.chart or (None if arguments.model else CHART):
        panels = {
            f"{Path(race.model).name.removesuffix('-Instruct')}: {target.phase}": {
                name: race.median(target.phase, name) for name in (OURS, *target.peers)
            }
            for race in races
            if race.model == prepare.SMOLLM_LARGE or race.model not in TARGETS
            for target in race.targets
            if target.contender == OURS
        }
        write_text(
            chart,
            bar_chart(
                f"Tokens per second at 4 bits, {arguments.threads} threads of {cpu_name()}", panels, OURS
            ),
        )
        note(f"Drew {chart}")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
