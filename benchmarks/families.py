"""Times each family at a published model's widths, against the machine's limits and against llama.cpp.

Exits with 1 if a family is slower than llama.cpp. docs/performance.md gives the method.
"""

import argparse

import contenders
import family_shapes
import prepare
import shapes
from race import DECODE, PREFILL, PROMPT, SHORT, Measure, Race, Row, Workload, add_race_arguments
from report import Targets, print_markdown, print_row

from catlass_ep._base.progress import note

TITLES = family_shapes.TITLES | {shapes.GPT_OSS: "gpt-oss-20b"}
LONG = Workload(2048, 33)
MEASURES = {
    "Prefill 512": PREFILL,
    "Prefill 2048": Measure(LONG, is_decode=False),
    "Decode": DECODE,
    "Decode after 2048": Measure(LONG, is_decode=True),
}


def prepared(model: str, arguments: argparse.Namespace) -> Race:
    peer = contenders.LLAMA_MXFP4 if model == shapes.GPT_OSS else contenders.LLAMA_Q4_0
    peers: tuple[contenders.Contender, ...] = () if arguments.alone else (peer,)
    rows = [Row(title, measure, contenders.OURS_PLAIN, peers) for title, measure in MEASURES.items()]
    race = Race(model, rows, arguments)
    prepare.delete_sources(model, arguments.work)
    return race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a part of a name; may be repeated; default: all")
    add_race_arguments(parser)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--long-turns", type=int, default=1)
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    arguments = parser.parse_args()
    if min(arguments.turns, arguments.long_turns) < 1:
        parser.error("--turns and --long-turns must be at least 1")
    models = [model for model in TITLES if any(part in model for part in arguments.model or [""])]
    if not models:
        parser.error(f"--model must be a part of one of these: {', '.join(TITLES)}")
    races = [prepared(model, arguments) for model in models]
    note("Each cell has our share of the limit, and our speed over llama.cpp's.")
    print_markdown(["Shapes of", *MEASURES])
    targets = Targets()
    for race in races:
        race.run({PROMPT: arguments.turns, SHORT: arguments.turns, LONG: arguments.long_turns})
        cells = [f"{race.share(row):.0%}" for row in race.rows]
        if not arguments.alone:
            ratios = [race.ratio(row) for row in race.rows]
            cells = [f"{share}, {ratio:.2f}" for share, ratio in zip(cells, ratios, strict=True)]
            targets.at_least(f"{TITLES[race.model]}: the least ratio", min(ratios), 1)
        print_row([TITLES[race.model], *cells])
    targets.print_and_exit()


if __name__ == "__main__":
    main()
