"""Arguments and output that several commands have."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._engine.saved_prompts.folder import PROMPT_CACHE_MB
from catlass_ep._tools.feeds import DEFAULT_SIZE
from catlass_ep._tools.workload import Workload

# Exit statuses.
FAILED_COMPARISON = 1
BAD_INPUT = 2


def add_count(parser: argparse.ArgumentParser, flag: str, default: int, meaning: str) -> None:
    parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning}; default: {default}")


def add_draft_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        metavar="MODEL",
        help="a smaller model with the same tokenizer; its guesses bring the same answer sooner",
    )


def add_prompt_cache_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt-cache",
        metavar="DIR",
        help="keep long prompts' caches in this folder, where later runs find them",
    )
    add_count(parser, "--prompt-cache-mb", PROMPT_CACHE_MB, "the most MB that --prompt-cache holds")


def add_option_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set an option of the provider; may be repeated; `catlass-ep info` lists them",
    )
    add_threads_argument(parser)


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="the number of threads; default: one for each CPU, or each fast core",
    )


def add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add_count(parser, "--prefill", DEFAULT_SIZE, "the tokens in the prompt that a decoder is run on")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an ONNX file, a decoder's folder, or a GGUF file")
    parser.add_argument(
        "--inputs",
        metavar="FILE.npz",
        help="NumPy arrays to run the model on; by default random ones are generated",
    )
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="NAME=N",
        help="set a dynamic size of the generated inputs",
    )
    add_option_arguments(parser)


def sizes_of(arguments: argparse.Namespace) -> dict[str, int]:
    sizes = {}
    for text in arguments.dim:
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            raise InputError(f"--dim '{text}' must be written as name=number")
        sizes[name] = int(size)
    return sizes


def workload_of(arguments: argparse.Namespace) -> Workload:
    prefill = check_count("--prefill", arguments.prefill)
    return Workload(Path(arguments.model), prefill, arguments.inputs, sizes_of(arguments))


def parse_options(texts: Iterable[str]) -> dict[str, str]:
    options = {}
    for text in texts:
        key, equals, value = text.rpartition("=")
        if not equals:
            raise InputError(f"option '{text}' must be written as key=value")
        options[key] = value
    return options


def options_of(arguments: argparse.Namespace) -> dict[str, str]:
    options = parse_options(arguments.option)
    if arguments.threads is not None:
        options["threads"] = str(arguments.threads)
    return options


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        # As Text, a name with brackets is not read as markup.
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=160)).print(table)
