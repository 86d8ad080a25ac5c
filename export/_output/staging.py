"""Output that appears whole or not at all."""

import contextlib
import gc
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import inside, naming_full_disk
from catlass_ep._provider.system import locked

_PREFIX = ".catlass-partial-"
_PREVIOUS = "previous"
_PLAN = "plan.json"


@contextlib.contextmanager
def staged(folder: Path, main_file: str, outdated: Callable[[], Sequence[str]] = list) -> Iterator[Path]:
    """Yields an empty folder, and on success moves its files, if it got any, into ``folder``.

    Files that ``outdated`` names are removed along with the replaced ones; others are left alone. It is
    asked before the work and after it, and may refuse the folder. The old main file leaves first and the
    new one arrives last, so a mixture of two models can never be opened.
    """
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot use {folder} as the output folder: {error.strerror}") from None
    try:
        # Exports to one folder take turns, so any work folder found here belongs to one that was killed.
        with locked(folder, waits=True), naming_full_disk(folder):
            for abandoned in folder.glob(f"{_PREFIX}*"):
                _discard(abandoned, folder)
            outdated()
            work = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
            try:
                (work / "new").mkdir()
                yield work / "new"
                if any((work / "new").iterdir()):
                    _publish(work, folder, main_file, outdated())
            finally:
                _discard(work, folder)
    finally:
        if not existed:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _publish(work: Path, folder: Path, main_file: str, outdated: Sequence[str]) -> None:
    # Windows would not move a file that a session of the export still maps.
    gc.collect()
    others = [path.name for path in (work / "new").iterdir() if path.name != main_file]
    replaced = list(dict.fromkeys([main_file, *others, *outdated]))
    for name in replaced:
        if (folder / name).is_dir():
            raise InputError(f"cannot write {folder / name}, because a folder has that name")
    for name in [*others, main_file]:
        # Windows flushes only a file that is open for writing.
        with (work / "new" / name).open("r+b") as file:
            os.fsync(file.fileno())
    (work / _PREVIOUS).mkdir()
    (work / "plan.tmp").write_text(json.dumps([main_file, *others]))
    (work / "plan.tmp").rename(work / _PLAN)
    for name in replaced:
        if os.path.lexists(folder / name):
            os.replace(folder / name, work / _PREVIOUS / name)
    for name in [*others, main_file]:
        os.replace(work / "new" / name, folder / name)


def _discard(work: Path, folder: Path) -> None:
    """Removes a work folder. If it stopped halfway through publishing, the earlier files go back first."""
    main_file, *others = json.loads((work / _PLAN).read_text()) if (work / _PLAN).exists() else [""]
    if main_file and (work / "new" / main_file).exists():
        for name in others:
            if not (work / "new" / name).exists():
                os.replace(inside(folder, name), work / "new" / name)
        for path in sorted((work / _PREVIOUS).iterdir(), key=lambda path: path.name == main_file):
            os.replace(path, folder / path.name)
    (work / _PLAN).unlink(missing_ok=True)
    # What Windows still has mapped goes with the next export.
    shutil.rmtree(work, ignore_errors=True)
