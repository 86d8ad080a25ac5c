"""The cache of exports that running a hub id or a GGUF file fills."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import filelock
import xxhash

from catlass_ep._base.cache import SOURCE_FILE, cache_dir, lock_file
from catlass_ep._base.data_hash import file_hash
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, inside, naming_full_disk, read_json, write_text
from catlass_ep._base.progress import note
from catlass_ep._model.folder import GUESSER_FILE
from catlass_ep._model.gguf_files import first_part, parts_of

# Raised whenever the exporter gets better, so that a model in the cache is exported again.
_CACHE_VERSION = 9
# The hash of each file of an entry. It is written last.
_MANIFEST = ".manifest.json"
# How many characters of a GGUF file's name go into its entry's name, which may have 255 bytes.
_LONGEST_NAME = 52
_ENTRY_NAME = re.compile(
    r"(?P<model>.+)--(default(-paged)?|(?P<recipe>[\w-]+\+\w+)|(?P<linked>gguf-[0-9a-f]+))-v(?P<version>\d+)"
)

EntryState = Literal["ready", "unfinished", "outdated", "newer"]


class Recipe(NamedTuple):
    """How a hub id is exported. The fields are arguments of ``export_llm``."""

    quant: str = "rotated"
    method: str = "quick"


DEFAULT_RECIPE = Recipe()


class CacheEntry(NamedTuple):
    model: str  # a hub id, or the path of a GGUF file
    kind: str  # "default", "GGUF", or a recipe such as "w4a8+rtn"
    state: EntryState
    bytes: int
    path: Path


def cached_export(hub_id: str, recipe: Recipe = DEFAULT_RECIPE) -> Path:
    """Exports the model unless its entry is whole."""
    entry = _entry_of(hub_id, recipe)
    _make_once(entry, hub_id, lambda: _is_whole(entry), lambda: _export(hub_id, recipe, entry))
    return entry


def _entry_of(hub_id: str, recipe: Recipe) -> Path:
    kind = "default" if recipe == DEFAULT_RECIPE else "+".join(recipe)
    return cache_dir() / f"{hub_id.replace('/', '--')}--{kind}-v{_CACHE_VERSION}"


def linked_entry(file: Path) -> Path:
    """The entry whose graph reads this GGUF file in place. It is made again whenever the file has changed."""
    first = first_part(file)
    place = xxhash.xxh3_64_hexdigest(os.fsencode(first))
    entry = cache_dir() / f"{first.name[-_LONGEST_NAME:]}--gguf-{place}-v{_CACHE_VERSION}"
    source = _source_of(first, entry)

    def is_current() -> bool:
        return _is_whole(entry) and read_json(entry / SOURCE_FILE) == source

    _make_once(entry, str(file), is_current, lambda: _link(file, source, entry))
    return entry


def linked_file(entry: Path) -> Path:
    """The GGUF file that a linked entry reads."""
    return Path(Fields.read(entry / SOURCE_FILE).get("file", str))


def _make_once(entry: Path, model: str, is_ready: Callable[[], bool], make: Callable[[], None]) -> None:
    """Of several processes one makes the entry, and the others wait."""
    if is_ready():
        return
    lock = _lock_of(entry)
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        note(f"Waiting for another export of {model}.")
        held = lock.acquire()
    with held:
        if not is_ready():
            make()


def cache_entries() -> list[CacheEntry]:
    """The exports in the cache, by name. Whatever else lies there is left out."""
    entries = []
    for path in sorted(cache_dir().glob("*")):
        name = _ENTRY_NAME.fullmatch(path.name)
        if name and path.is_dir() and not path.is_symlink():
            size = sum(file.lstat().st_size for file in path.rglob("*") if not file.is_dir())
            state = _state_of(path, int(name["version"]))
            entry = CacheEntry(
                name["model"].replace("--", "/"), name["recipe"] or "default", state, size, path
            )
            entries.append(_as_linked(entry) if name["linked"] else entry)
    return entries


def _as_linked(entry: CacheEntry) -> CacheEntry:
    """A linked entry goes by the path of its file, and is outdated once that file has changed or gone."""
    model = entry.model
    is_current = False
    with contextlib.suppress(InputError, FileNotFoundError):
        file = linked_file(entry.path)
        model = str(file)
        is_current = read_json(entry.path / SOURCE_FILE) == _source_of(file, entry.path)
    state = "outdated" if entry.state == "ready" and not is_current else entry.state
    return entry._replace(model=model, kind="GGUF", state=state)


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
    return filelock.FileLock(lock_file(entry.name))


def is_cached(hub_id: str, recipe: Recipe) -> bool:
    """Whether the model was exported before. Its entry may have been damaged since."""
    return (_entry_of(hub_id, recipe) / _MANIFEST).is_file()


def _is_whole(entry: Path) -> bool:
    try:
        hashes = read_json(entry / _MANIFEST)
        return bool(hashes) and all(file_hash(inside(entry, name)) == hashes[name] for name in hashes)
    except (InputError, FileNotFoundError):
        return False


def _export(hub_id: str, recipe: Recipe, entry: Path) -> None:
    # Running a model needs the exporter only to fill the cache.
    from catlass_ep.export import export_llm

    if (entry / _MANIFEST).exists():
        note(f"The export in {entry} is damaged, and is made again.")
    if entry.exists():
        shutil.rmtree(entry)
    export_llm(hub_id, entry, **recipe._asdict())
    _write_manifest(entry)
    note(f"Exported {hub_id} to {entry}; later runs start from there.")


def _link(file: Path, source: dict[str, object], entry: Path) -> None:
    from catlass_ep.export._gguf import link_gguf

    if (entry / GUESSER_FILE).exists():
        note(f"{file} has changed, so its guesser is dropped; `catlass-ep learn` makes a new one.")
    if entry.exists():
        shutil.rmtree(entry)
    entry.mkdir()
    try:
        with naming_full_disk(entry):
            write_text(entry / SOURCE_FILE, json.dumps(source, indent=2) + "\n")
            link_gguf(file, entry)
            _write_manifest(entry)
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _source_of(first: Path, entry: Path) -> dict[str, object]:
    """All that a linked entry depends on. Its graph has the real paths of the parts and of the entry."""
    parts = [_version_of(part) for part in parts_of(first)]
    return {"file": str(first), "entry": os.path.realpath(entry), "parts": parts}


def _version_of(part: Path) -> list[object]:
    """A program can set a file's time of modification back, but not its time of change."""
    try:
        status = part.stat()
    except OSError as error:
        raise InputError(f"cannot read {part}: {error.strerror}") from None
    return [os.path.realpath(part), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _write_manifest(entry: Path) -> None:
    # `learn` may replace the guesser, which has a hash of its own.
    files = [path for path in sorted(entry.iterdir()) if path.is_file() and path.name != GUESSER_FILE]
    hashes = {path.name: file_hash(path) for path in files}
    write_text(entry / _MANIFEST, json.dumps(hashes, indent=2) + "\n")
