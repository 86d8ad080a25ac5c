"""Show the versions, the CPU, the kernels and the options."""

import argparse
import textwrap

import onnxruntime as ort

from catlass_ep import __version__, get_ep_name, get_include, get_library_path
from catlass_ep._base.cache import cache_dir
from catlass_ep._cli.shared import print_json, print_table
from catlass_ep._provider.machine import cpu_name, default_threads
from catlass_ep._provider.plugin import describe, ep_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--include", action="store_true", help="print only the folder of catlass_kernel.h")


def run(arguments: argparse.Namespace) -> int:
    if arguments.include:
        print(get_include())
        return 0
    ep_device()  # fails here if onnxruntime cannot load the plugin
    library = describe()
    facts = {
        "version": __version__,
        "onnxruntime": ort.__version__,
        "provider": get_ep_name(),
        "library": get_library_path(),
        "include": get_include(),
        "cache": str(cache_dir()),
        "cpu": cpu_name(),
        "threads": default_threads(),
        "isa": library["isas"][-1],
    }
    if arguments.json:
        kernels = {op["type"]: op["kernels"] for op in library["ops"]}
        print_json({**facts, "isas": library["isas"], "kernels": kernels, "options": library["options"]})
        return 0
    for key, value in facts.items():
        print(f"{key:12} {value}")
    print()
    families: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for op in library["ops"]:
        families.setdefault(tuple((k["name"], k["summary"]) for k in op["kernels"]), []).append(op["type"])
    for family, op_types in families.items():
        print(textwrap.fill(", ".join(op_types), 100))
        for name, summary in family:
            print(f"  {name:18} {summary}")
    print()
    print_table(["option", "values", "meaning"], (option.values() for option in library["options"]))
    return 0
