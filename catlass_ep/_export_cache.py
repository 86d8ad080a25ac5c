"""The cache of exports that running a hub id fills."""

import json
import re
import shutil
from pathlib import Path
from typing import Literal, NamedTuple

import filelock

from catlass_ep._base.data_hash import file_hash
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import inside, read_json, write_text
from catlass_ep._base.progress import note
from catlass_ep._model.folder import GUESSER_FILE, cache_dir

# Raised whenever the exporter gets better, so that a model in the cache is exported again.
_CACHE_VERSION = 7
# The hash of each file of an entry. It is written last.
_MANIFEST = ".manifest.json"
_ENTRY_NAME = re.compile(r"(?P<model>.+)--default(-paged)?-v(?P<version>\d+)")

EntryState = Literal["ready", "unfinished", "outdated", "newer"]


class CacheEntry(NamedTuple):
    model: str
    state: EntryState
    bytes: int
    path: Path


def cached_export(hub_id: str) -> Path:
    """Exports the model unless its entry is whole. Of several processes one does, and the others wait."""
    entry = _entry_of(hub_id)
    if _is_whole(entry):
        return entry
    lock = _lock_of(entry)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        note(f"Waiting for another export of {hub_id}.")
        held = lock.acquire()
    with held:
        if not _is_whole(entry):
            _export(hub_id, entry)
    return entry


def cache_entries() -> list[CacheEntry]:
    """The exports in the cache, by name. Whatever else lies there is left out."""
    entries = []
    for path in sorted(cache_dir().glob("*")):
        name = _ENTRY_NAME.fullmatch(path.name)
        if name and path.is_dir() and not path.is_symlink():
            size = sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir())
            state = _state_of(path, int(name["version"]))
            entries.append(CacheEntry(name["model"].replace("--", "/"), state, size, path))
    return entries


def remove_entry(entry: CacheEntry) -> None:
    try:
        with _lock_of(entry.path).acquire(blocking=False):
            # Without its manifest, what an interruption leaves of the entry counts as unfinished.
            (entry.path / _MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(entry.path)
    except filelock.Timeout:
        raise InputError(f"{entry.model} is being exported; remove it once that has ended") from None


def _state_of(entry: Path, version: int) -> EntryState:
    if version != _CACHE_VERSION:
        return "outdated" if version < _CACHE_VERSION else "newer"
    return "ready" if (entry / _MANIFEST).is_file() else "unfinished"


def _lock_of(entry: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(entry.parent / "locks" / f"{entry.name}.lock")


def is_cached(hub_id: str) -> bool:
    """Whether the model was exported before. Its entry may have been damaged since."""
    return (_entry_of(hub_id) / _MANIFEST).is_file()


def _entry_of(hub_id: str) -> Path:
    return cache_dir() / f"{hub_id.replace('/', '--')}--default-v{_CACHE_VERSION}"


def _is_whole(entry: Path) -> bool:
    try:
        hashes = read_json(entry / _MANIFEST)
        return bool(hashes) and all(file_hash(inside(entry, name)) == hashes[name] for name in hashes)
    except (InputError, FileNotFoundError):
        return False


def _export(hub_id: str, entry: Path) -> None:
    # The only place where running a model needs the exporter.
    from catlass_ep.export import export_llm

    if (entry / _MANIFEST).exists():
        note(f"The export in {entry} is damaged, and is made again.")
    if entry.exists():
        shutil.rmtree(entry)
    export_llm(hub_id, entry)
    # `learn` may replace the guesser, which has a hash of its own.
    files = [path for path in sorted(entry.iterdir()) if path.is_file() and path.name != GUESSER_FILE]
    hashes = {path.name: file_hash(path) for path in files}
    write_text(entry / _MANIFEST, json.dumps(hashes, indent=2) + "\n")
    note(f"Exported {hub_id} to {entry}; later runs start from there.")
