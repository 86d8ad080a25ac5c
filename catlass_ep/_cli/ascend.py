"""Check the Ascend back end on a device, or the PyPTO kernels without one."""

import argparse
from dataclasses import asdict

import catlass_ep
from catlass_ep._base.errors import check_choice
from catlass_ep._base.progress import track
from catlass_ep._cli.compare import show
from catlass_ep._cli.shared import FAILED_COMPARISON, parse_options, print_json, print_table
from catlass_ep._model.folder import open_folder
from catlass_ep._opening import exported
from catlass_ep.ascend._connection import connect_ascend

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENS = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs = parser.add_subparsers(required=True, metavar="JOB")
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


def _check(arguments: argparse.Namespace) -> bool:
    if arguments.emulate:
        catlass_ep.ascend.emulate()
    connect_ascend()  # fails before any download
    result = catlass_ep.compare(
        open_folder(exported(arguments.model)).path, None, {"backend": "ascend"}, tokens=_TOKENS
    )
    show(result, arguments.json)
    return result.passed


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
