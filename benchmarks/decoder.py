"""Times prefill and decode here and on OpenVINO, llama.cpp and onnxruntime-genai, in turns.

Exits with 1 if a target is missed. docs/performance.md gives the method.
"""

import argparse
import time
from importlib.metadata import version
from pathlib import Path

import contenders as c
import prepare
import prompts
import shapes
from chart import Duel, duel_chart
from race import (
    ANSWERING,
    ANSWERS,
    DECODE,
    LONG,
    LONG_DECODE,
    LONG_PREFILL,
    PREFILL,
    PROMPT,
    SHORT,
    Race,
    Row,
    add_race_arguments,
)
from report import Targets, model_name, print_markdown, rate_text

from catlass_ep._base.files import write_text
from catlass_ep._base.progress import note
from catlass_ep._provider.machine import cpu_name

CHART = Path("docs/speed.svg")
PEER_COLUMNS = ("OpenVINO", "llama.cpp", "genai")
LARGEST_SIZE_RATIO = 1.05
# Where a CPU cannot give a ratio, these shares of its int8 peak and of its read bandwidth count instead.
PEAK = 0.9
BANDWIDTH = 0.92

PEERS = (c.OPENVINO, c.LLAMA_Q4_0, c.LLAMA_IQ4_XS, c.GENAI)
GUESSING_PEERS = (*PEERS, c.OPENVINO_LOOK_UP, c.LLAMA_LOOK_UP)
AS_A_USER = "Decode as a user gets it"
AFTER_LEARNING = f"The same after {prepare.LEARNING_MINUTES} minutes of `learn`"

# Each model's rows, by the names that --row takes.
SMOLLM_ROWS = {
    "prefill": Row("Prefill 512", PREFILL, c.OURS_PLAIN, PEERS, 2, PEAK),
    "long-prefill": Row("Prefill 4096", LONG_PREFILL, c.OURS_PLAIN, PEERS, 2, PEAK),
    "decode": Row("Plain decode", DECODE, c.OURS_PLAIN, PEERS, 2.1, BANDWIDTH),
    "long-decode": Row("Plain decode after 4096", LONG_DECODE, c.OURS_PLAIN, PEERS, 3.3, BANDWIDTH),
    "user": Row(AS_A_USER, ANSWERING, c.OURS, GUESSING_PEERS, 2.8),
    "learned": Row(AFTER_LEARNING, ANSWERING, c.OURS_LEARNED, GUESSING_PEERS, 3.2),
    "genai-prefill": Row("genai's own graph: prefill 512", PREFILL, c.GENAI_ON_OURS, (c.GENAI,), 3, PEAK),
    "genai-decode": Row("genai's own graph: decode", DECODE, c.GENAI_ON_OURS, (c.GENAI,), 1.7, BANDWIDTH),
    "w8a8-prefill": Row("`w8a8`: prefill 512", PREFILL, c.OURS_W8A8, (c.LLAMA_Q8_0,), 1.5),
    "w8a8-decode": Row("`w8a8`: plain decode", DECODE, c.OURS_W8A8, (c.LLAMA_Q8_0,), 1.4, 0.88),
}
LARGE_ROWS = {
    "prefill": Row("Prefill 512", PREFILL, c.OURS_PLAIN, PEERS, 1.85, PEAK),
    "decode": Row("Plain decode", DECODE, c.OURS_PLAIN, PEERS, 1.3, BANDWIDTH),
    "user": Row(AS_A_USER, ANSWERING, c.OURS, GUESSING_PEERS, 1.8),
    "learned": Row(AFTER_LEARNING, ANSWERING, c.OURS_LEARNED, GUESSING_PEERS, 2),
    "draft": Row("The same with the 135M as a draft", ANSWERING, c.OURS_DRAFTED, GUESSING_PEERS, 3),
}
GPT_OSS_ROWS = {
    "prefill": Row("Prefill 512", PREFILL, c.OURS_PLAIN, (c.LLAMA_MXFP4,), 2, PEAK),
    "decode": Row("Plain decode", DECODE, c.OURS_PLAIN, (c.LLAMA_MXFP4,), 1.2, BANDWIDTH),
}
RECURRENT_ROWS = {
    "prefill": Row("Prefill 512", PREFILL, c.OURS_PLAIN, (c.LLAMA_Q4_0, c.GENAI), 2),
    "decode": Row("Plain decode", DECODE, c.OURS_PLAIN, (c.LLAMA_Q4_0, c.GENAI), 1.3),
    "genai-prefill": Row("genai's own graph: prefill 512", PREFILL, c.GENAI_ON_OURS, (c.GENAI,)),
    "genai-decode": Row("genai's own graph: decode", DECODE, c.GENAI_ON_OURS, (c.GENAI,)),
}
MODELS = {
    "360m": (prepare.SMOLLM, SMOLLM_ROWS),
    "1.7b": (prepare.SMOLLM_LARGE, LARGE_ROWS),
    "gpt-oss": (shapes.GPT_OSS, GPT_OSS_ROWS),
    "qwen3.5": (shapes.QWEN, RECURRENT_ROWS),
    "lfm2": (shapes.LFM2, RECURRENT_ROWS),
}
DEFAULT_MODELS = ("360m", "1.7b", "gpt-oss")


def table_row(race: Race, row: Row) -> list[str]:
    rates = race.rates(row.measure, row.contender)
    ours = rate_text(race.rate(row.measure, row.contender))
    cells = [row.title, f"{ours} ({rate_text(min(rates))} to {rate_text(max(rates))})"]
    for runtime in PEER_COLUMNS:
        if not any(peer.runtime == runtime for peer in row.peers):
            cells.append("")
            continue
        peer = race.fastest_peer(row, runtime)
        rate = rate_text(race.rate(row.measure, peer))
        cells.append(f"{rate} ({peer.variant})" if peer.variant else rate)
    share = race.share(row)
    return [*cells, f"{race.ratio(row):.2f}", "" if share is None else f"{share:.0%}"]


def print_race(race: Race) -> None:
    header = [model_name(race.model), "Ours", *PEER_COLUMNS, "Ratio", "Share"]
    print_markdown(header, (table_row(race, row) for row in race.rows))
    limits = f"{race.int8_peak / 1e9:,.0f} int8 GOP/s and {race.bandwidth / 1e9:.1f} GB/s"
    print(f"\nThe limits were {limits}.", flush=True)


def judge(race: Race, targets: Targets) -> None:
    name = model_name(race.model)
    for row in race.rows:
        if row.ratio is None:
            continue
        ratio = race.ratio(row)
        share = race.share(row)
        if row.share is None or share is None:
            targets.at_least(f"{name}: {row.title}", ratio, row.ratio)
        else:
            is_met = ratio >= row.ratio or share >= row.share
            goal = f"{row.ratio} or {row.share:.0%}"
            targets.add(f"{name}: {row.title}", f"{ratio:.2f} and {share:.0%}", goal, is_met)
    for row in race.rows:
        if row.contender == c.OURS_PLAIN:
            ours = prepare.weight_bytes(race.path(row.contender))
            largest = max(prepare.weight_bytes(race.path(peer)) for peer in row.peers)
            case = f"{name}: our {ours / 1e6:.0f} MB of weights over the largest peer's"
            targets.at_most(case, ours / largest, LARGEST_SIZE_RATIO)
            break


def duels(race: Race) -> list[Duel]:
    """The rows of the default export."""
    found = []
    for row in race.rows:
        if row.contender in (c.OURS, c.OURS_PLAIN):
            peer = race.fastest_peer(row)
            ours = race.rate(row.measure, row.contender)
            found.append(Duel(row.title, ours, peer.runtime, race.rate(row.measure, peer)))
    return found


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        action="append",
        help=f"{', '.join(MODELS)}, or a hub id or folder, which gets the rows of 360m; may be repeated",
    )
    row_names = dict.fromkeys(name for _, rows in MODELS.values() for name in rows)
    parser.add_argument("--row", action="append", choices=row_names, help="may be repeated; default: all")
    parser.add_argument("--skip", action="append", choices=row_names, default=[], help="a row to leave out")
    add_race_arguments(parser)
    most_prompts = min(map(len, prompts.KINDS.values()))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--long-turns", type=int, default=3, help="with 4096 tokens")
    parser.add_argument(
        "--prompts", type=int, default=2, choices=range(1, most_prompts + 1), help="of each kind of text"
    )
    parser.add_argument("--chart", type=Path, help=f"default: {CHART}, unless models or rows are chosen")
    arguments = parser.parse_args()
    if min(arguments.turns, arguments.long_turns) < 1:
        parser.error("--turns and --long-turns must be at least 1; --skip leaves a row out")
    if not (arguments.chart or arguments.model or arguments.row or arguments.skip):
        arguments.chart = CHART
    return arguments


def main() -> None:
    arguments = parse_arguments()
    races = []
    for key in arguments.model or DEFAULT_MODELS:
        model, rows = MODELS.get(key, (key, SMOLLM_ROWS))
        chosen = [
            rows[name] for name in rows if name in (arguments.row or rows) and name not in arguments.skip
        ]
        if chosen:
            races.append(Race(model, chosen, arguments))
    if not races:
        raise SystemExit("none of these models has any of these rows")
    print(
        f"{cpu_name()}; {arguments.threads} threads; isa {arguments.isa};",
        ", ".join(f"{name} {version(name)}" for name in ("onnxruntime", "onnxruntime-genai")),
    )
    turns = {
        PROMPT: arguments.turns,
        SHORT: arguments.turns,
        LONG: arguments.long_turns,
        ANSWERS: arguments.prompts,
    }
    targets = Targets()
    for race in races:
        start = time.perf_counter()
        race.run(turns)
        note(f"That took {time.perf_counter() - start:.0f} s")
        print_race(race)
        judge(race, targets)
    if arguments.chart:
        groups = {model_name(race.model): duels(race) for race in races if race.model not in shapes.CONFIGS}
        title = f"Tokens per second beside the fastest peer, on {arguments.threads} threads of {cpu_name()}"
        write_text(arguments.chart, duel_chart(title, groups))
        note(f"Drew {arguments.chart}")
    targets.print_and_exit()


if __name__ == "__main__":
    main()
