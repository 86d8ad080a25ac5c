"""List the exports that the cache holds, with their sizes, or remove some."""

import argparse

from catlass_ep._base.cache import cache_dir
from catlass_ep._base.errors import InputError
from catlass_ep._cli.shared import print_json, print_table
from catlass_ep._export_cache import CacheEntry, cache_entries, remove_entry
from catlass_ep._model.gguf_files import known_as


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--remove",
        nargs="+",
        default=[],
        metavar="MODEL",
        help="delete these models' exports, which their next use makes again; a GGUF file itself is kept",
    )
    parser.add_argument(
        "--remove-outdated",
        action="store_true",
        help="delete what earlier releases made, and the entries of GGUF files that have changed or gone",
    )


def run(arguments: argparse.Namespace) -> int:
    entries = cache_entries()
    removes = bool(arguments.remove or arguments.remove_outdated)
    if removes:
        entries = _chosen(entries, arguments.remove, arguments.remove_outdated)
        for entry in entries:
            remove_entry(entry)
    if arguments.json:
        print_json([entry._asdict() | {"path": str(entry.path)} for entry in entries])
        return 0
    if entries:
        rows = [(entry.model, entry.kind, f"{entry.bytes / 1e6:,.1f}", entry.state) for entry in entries]
        print_table(["model", "kind", "MB", "state"], rows)
    total = f"{sum(entry.bytes for entry in entries) / 1e6:,.1f} MB"
    print(f"Removed {total} from {cache_dir()}" if removes else f"{total} in {cache_dir()}")
    return 0


def _chosen(entries: list[CacheEntry], models: list[str], outdated_too: bool) -> list[CacheEntry]:
    """A mistyped name removes nothing at all."""
    known = dict.fromkeys(entry.model for entry in entries)
    names = [model if model in known else str(known_as(model)) for model in models]
    for model, name in zip(models, names, strict=True):
        if name not in known:
            raise InputError(f"the cache has no {model}; it has {', '.join(known) or 'no models'}")
    return [
        entry for entry in entries if entry.model in names or (outdated_too and entry.state == "outdated")
    ]
