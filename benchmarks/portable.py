"""Times a portable export in onnxruntime-genai, without and with our plugin, beside its builder's export.

Exits with 1 if a target is missed.
"""

import argparse
from functools import partial

import prepare
from contenders import GENAI, Contender
from race import DECODE, PREFILL, PROMPT, SHORT, Race, Row, add_race_arguments
from report import Targets, model_name, print_markdown, rate_text

EXPORT = partial(prepare.portable_export, size=95)
PLAIN = Contender("genai", "portable", EXPORT)
ON_PLUGIN = Contender("genai on catlass_ep", "portable", EXPORT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    add_race_arguments(parser)
    arguments = parser.parse_args()
    measures = {"Prefill 512": PREFILL, "Decode": DECODE}
    rows = [
        Row(title, measure, ours, (GENAI,))
        for title, measure in measures.items()
        for ours in (PLAIN, ON_PLUGIN)
    ]
    race = Race(prepare.SMOLLM_SMALL, rows, arguments)
    race.run({PROMPT: arguments.turns, SHORT: arguments.turns})
    targets = Targets()
    for row in rows:
        target = 0.9 if row.contender == PLAIN else 1
        targets.at_least(f"{row.title}, {row.contender.name}: over the builder's", race.ratio(row), target)
    table = [
        [title, *(rate_text(race.rate(measure, each)) for each in (GENAI, PLAIN, ON_PLUGIN))]
        for title, measure in measures.items()
    ]
    print_markdown([model_name(race.model), "The builder's", "Portable", "With the plugin"], table)
    targets.print_and_exit()


if __name__ == "__main__":
    main()
