"""Keeps each finished step of a calibration on disk, so that an interrupted export can be resumed."""

import pickle
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
import onnx_ir as ir
import xxhash

from catlass_ep._base.cache import cache_dir, lock_file
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import make_private_folder, naming_full_disk
from catlass_ep._base.progress import Meter, note
from catlass_ep.export._graph.weights import array_of
from catlass_ep.export._quantize.calibrated.cores import in_parallel, slices

T = TypeVar("T")

# Raised whenever a step's result changes its form.
_VERSION = 1
_KEPT_SECONDS = 7 * 24 * 3600
_CONSTANTS_AT_ONCE = 16


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def remember(self, step: str, work: Callable[[], T]) -> T:
        """The step's result from an earlier run, or else that of ``work``."""
        path = self._path_of(step)
        # After a power cut, a file may be there but be incomplete.
        with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):
            found: T = self.read(step)
            return found
        result = work()
        unfinished = path.with_suffix(".partial")
        with naming_full_disk(self._folder), unfinished.open("wb") as file:
            pickle.dump(result, file, pickle.HIGHEST_PROTOCOL)
        unfinished.replace(path)
        return result

    def read(self, step: str) -> Any:
        with self._path_of(step).open("rb") as file:
            return pickle.load(file)

    def _path_of(self, step: str) -> Path:
        return self._folder / f"{xxhash.xxh3_128_hexdigest(step.encode())}.step"


def fingerprint(graph: ir.Graph, settings: object, meter: Meter) -> str:
    """Changes with any constant or node of the graph, and with the ``repr`` of the settings."""

    def of_constant(value: ir.Value) -> str:
        return xxhash.xxh3_128_hexdigest(np.ascontiguousarray(array_of(value)).view(np.uint8).data)

    values = list(graph.initializers.values())
    constants = []
    for group in meter.through(slices(0, len(values), _CONSTANTS_AT_ONCE)):
        constants += in_parallel(of_constant, values[group])
    return xxhash.xxh3_128_hexdigest(repr([_VERSION, settings, constants, list(map(str, graph))]).encode())


@contextmanager
def open_journal(key: str, scratch: Path) -> Iterator[Journal]:
    """It lies in the cache until the export ends or is refused. An export does not depend on that cache."""
    folder = cache_dir() / "unfinished" / key
    with ExitStack() as stack:
        try:
            make_private_folder(folder.parent)
            _remove_abandoned(folder.parent)
            stack.enter_context(filelock.FileLock(lock_file(key)).acquire(blocking=False))
            folder.mkdir(exist_ok=True)
        except (InputError, OSError) as error:
            reason = "the same one is running" if isinstance(error, filelock.Timeout) else error
            note(f"This export cannot be resumed if it is interrupted: {reason}.")
            folder = scratch / "journal"
            folder.mkdir()
        if any(folder.glob("*.step")):
            note("Going on with an export that was interrupted.")
        try:
            yield Journal(folder)
        except (InputError, OSError):
            # The same input would be refused again, and a full disk needs the room.
            shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
