"""List the exports that the cache holds, with their sizes, or remove some."""

import argparse

from catlass_ep._base.errors import InputError
from catlass_ep._cli.shared import print_json, print_table
from catlass_ep._export_cache import CacheEntry, cache_entries, remove_entry
from catlass_ep._model.folder import cache_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--remove",
        nargs="+",
        default=[],
        metavar="MODEL",
        help="delete these models' exports; each is made again on its next use",
    )
    parser.add_argument(
        "--remove-outdated", action="store_true", help="delete the exports that earlier releases made"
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
        rows = [(entry.model, f"{entry.bytes / 1e6:,.1f}", entry.state) for entry in entries]
        print_table(["model", "MB", "state"], rows)
    total = f"{sum(entry.bytes for entry in entries) / 1e6:,.1f} MB"
    print(f"Removed {total} from {cache_dir()}" if removes else f"{total} in {cache_dir()}")
    return 0


def _chosen(entries: list[CacheEntry], models: list[str], outdated_too: bool) -> list[CacheEntry]:
    """A mistyped name removes nothing at all."""
    known = dict.fromkeys(entry.model for entry in entries)
    for model in models:
        if model not in known:
            raise InputError(f"the cache has no {model}; it has {', '.join(known) or 'no models'}")
    return [
        entry for entry in entries if entry.model in models or (outdated_too and entry.state == "outdated")
    ]
