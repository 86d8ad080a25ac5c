"""The catlass-ep command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import onnxruntime as ort

from catlass_ep import __version__, _native
from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._cli import (
    ascend,
    bench,
    compare,
    explain,
    export,
    generate,
    info,
    learn,
    models,
    serve,
    tune,
)
from catlass_ep._cli.shared import BAD_INPUT, options_of
from catlass_ep._provider.backends import python_backend
from catlass_ep._provider.library import FATAL_ONLY

_SECONDS_TO_UNWIND = 3
_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="catlass-ep", description="Run quantized LLMs fast in onnxruntime.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (generate, serve, export, learn, models, explain, compare, tune, bench, info, ascend):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run=module.run)
    return parser


def _hide_torch(arguments: argparse.Namespace) -> None:
    """transformers imports torch if it finds it, which costs an export seconds and much memory."""
    if arguments.run in (export.run, learn.run) or (
        arguments.run in (generate.run, serve.run) and not python_backend(options_of(arguments))
    ):
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def main(argv: Sequence[str] | None = None) -> int:
    # Unwinding lets an export clean up after itself.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    _native.enforce_sigterm(_SECONDS_TO_UNWIND)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write to a file or a pipe in a code page that lacks most letters.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    ort.set_default_logger_severity(FATAL_ONLY)
    # Older builds for Windows do not read ORT_DISABLE_TELEMETRY.
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        ort.disable_telemetry_events()
    try:
        arguments = _parser().parse_args(argv)
        if argv is None:
            _hide_torch(arguments)
        status = int(arguments.run(arguments))
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (InputError, OSError, MemoryError) as error:
        note(f"catlass-ep: {str(error) or 'out of memory'}")
        return BAD_INPUT
    except KeyboardInterrupt:
        note("catlass-ep: interrupted")
        return 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, previous)
