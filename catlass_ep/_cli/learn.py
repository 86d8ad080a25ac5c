"""Give an exported model a guesser, or a better one, so that its answers come sooner."""

import argparse

from catlass_ep._base.progress import note
from catlass_ep._cli.shared import add_threads_argument, print_json
from catlass_ep._opening import exported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an exported folder, a GGUF file, or a hub id")
    parser.add_argument("--minutes", type=float, default=5, metavar="N", help="how long to learn; default: 5")
    add_threads_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, since the other commands do not need onnx.
    from catlass_ep.export import learn_guesser

    report = learn_guesser(exported(arguments.model), arguments.minutes, threads=arguments.threads)
    if not report.has_head:
        note("An earlier release made this export. A new one would get a better guesser.")
    if arguments.json:
        print_json({**report._asdict(), "path": str(report.path)})
    elif report.written:
        print(f"Wrote {report.path}: {report.after:.2f} tokens a step, from {report.before:.2f}")
    else:
        print(
            f"Nothing was changed: the new guesser gave {report.after:.2f} tokens a step, and the model has "
            f"{report.before:.2f}. More minutes may do better."
        )
    return 0
