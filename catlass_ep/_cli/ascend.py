"""Run a script for an NPU on the CPU, or check the Ascend back end or the PyPTO kernels."""

import argparse
import runpy
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

import catlass_ep
from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.progress import note, track
from catlass_ep._cli.compare import show
from catlass_ep._cli.shared import FAILED_COMPARISON, parse_options, print_json, print_table
from catlass_ep._engine.divergence import divergences, log_softmax
from catlass_ep._model.folder import open_folder
from catlass_ep._opening import exported, open_engine
from catlass_ep.ascend._backend import BACKEND

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 48
_STEPS = 6
_TEXT = "Paris is the capital of France, and Rome is the capital of Italy. One, two, three, four, five."
# Scales by token cost about 0.03, since the CPU side leaves activations in fp32.
_MOST_DIVERGENCE = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs = parser.add_subparsers(required=True, metavar="JOB")
    script = jobs.add_parser("run", help="run a Python script unchanged, on an emulated NPU")
    script.add_argument("script", type=Path)
    script.add_argument("rest", nargs=argparse.REMAINDER, metavar="ARGUMENT", help="for the script")
    script.set_defaults(job=_run_script)
    check = jobs.add_parser("check", help="compare a decoder on the NPU with the CPU provider, node by node")
    check.add_argument("model", nargs="?", default=_MODEL, help=f"a folder or a hub id; default: {_MODEL}")
    check.add_argument(
        "--emulate", action="store_true", help="without a device: run the same calls on the CPU"
    )
    check.set_defaults(job=_check)
    kernels = jobs.add_parser("kernels", help="run the PyPTO kernels through its passes and its interpreter")
    kernels.add_argument(
        "ops", nargs="*", metavar="OP", help="QuantMatmul, Attention or AttentionPost; default: all"
    )
    kernels.add_argument(
        "--tile", action="append", default=[], metavar="SIDE=N", help="default: m=32, n=64 and k=64"
    )
    kernels.set_defaults(job=_kernels)
    for job in (check, kernels):
        job.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON"
        )


def run(arguments: argparse.Namespace) -> int:
    return 0 if arguments.job(arguments) else FAILED_COMPARISON


def _run_script(arguments: argparse.Namespace) -> bool:
    script = str(arguments.script)
    if not arguments.script.is_file():
        raise InputError(f"there is no script at {script}")
    catlass_ep.ascend.emulate()
    sys.argv = [script, *arguments.rest]
    sys.path.insert(0, str(arguments.script.resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        # The script's errors read as they would under Python alone.
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)
    return True


def _check(arguments: argparse.Namespace) -> bool:
    if arguments.emulate:
        catlass_ep.ascend.emulate()
    BACKEND.connect()  # fails before any download
    folder = open_folder(exported(arguments.model)).path
    result = catlass_ep.compare(folder, None, {"backend": "ascend"}, tokens=_TOKENS)
    show(result, arguments.json)
    divergence = _resident_divergence(folder)
    agrees = divergence < _MOST_DIVERGENCE
    note(
        f"Whole decode steps: KL divergence {divergence:.2g} from the CPU back end, "
        f"{'within' if agrees else 'which FAILS the limit of'} {_MOST_DIVERGENCE}"
    )
    return result.passed and agrees


def _resident_divergence(folder: Path) -> float:
    """`compare` runs nodes alone. This runs them as `generate` does, with captured graphs."""
    sides = []
    for options in ({"compute": "fp32"}, {"backend": "ascend"}):
        engine = open_engine(folder, options)
        tokens = engine.tokenizer.encode(_TEXT, False, None)[:_TOKENS]
        sides.append(log_softmax(engine.forward(tokens, len(tokens) - _STEPS - 1, as_decode_steps=True)))
    return float(divergences(*sides).mean())


def _kernels(arguments: argparse.Namespace) -> bool:
    from catlass_ep.ascend._pypto.cases import CASES
    from catlass_ep.ascend._pypto.tiles import Tiles
    from catlass_ep.ascend._pypto.verify import verify

    tiles = Tiles.parse(parse_options(arguments.tile))
    ops = [check_choice("op", op, CASES) for op in arguments.ops or CASES]
    verdicts = [verify(op, tiles) for op in track(ops, "Verifying")]
    if arguments.json:
        print_json([{**asdict(verdict), "passed": verdict.passed} for verdict in verdicts])
    else:
        print_table(
            ["op", "checks", "result", "a wrong golden"],
            (
                [
                    verdict.op,
                    verdict.checks,
                    verdict.message or (f"FAILS from {verdict.failed[0]} on" if verdict.failed else "passes"),
                    "fails, as it must" if verdict.catches_wrong_golden else "IS NOT CAUGHT",
                ]
                for verdict in verdicts
            ),
        )
    return all(verdict.passed for verdict in verdicts)
