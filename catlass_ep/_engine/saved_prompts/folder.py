"""The files of saved prompts, which several processes and models may share.

A file holds one piece of a cache (see ``SavedStates``), and is named after the piece's key. Its header has
``_MAGIC``, the format's version, the key and a hash of the rest. The arrays' bytes follow, end to end.
"""

import heapq
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import xxhash

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import make_private_folder

PROMPT_CACHE_MB = 10_000
# Also a part of every key, so that each version sees only its own files. Those of others age and are deleted.
FORMAT_VERSION = 1
_MAGIC = b"catlass_ep saved prompt\n"
_SUBFOLDER = "catlass-ep-prompts"
_PIECE_NAME = re.compile(r"[0-9a-f]{64}\.piece")
_LOCK_WAIT_SECONDS = 10
_PRIVATE_FILE = 0o600


class NewPiece(NamedTuple):
    key: bytes
    data: Array  # of bytes
    last_use: int  # in nanoseconds; it becomes the file's time


class _File(NamedTuple):
    last_use: int
    size: int
    path: str


class PromptFolder:
    """Holds up to ``max_bytes`` in a private folder within ``parent``. The longest unused files go first."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.path = parent.absolute() / _SUBFOLDER
        self._max_bytes = max_bytes
        try:
            make_private_folder(self.path)
        except OSError as error:
            raise InputError(f"cannot keep saved prompts in {self.path}: {error.strerror}") from None

    def _path_of(self, key: bytes) -> str:
        return os.path.join(self.path, f"{key.hex()}.piece")

    def has(self, key: bytes) -> bool:
        return os.path.isfile(self._path_of(key))

    def touch(self, key: bytes, last_use: int) -> bool:
        """Marks a piece as used. Returns whether it is there."""
        try:
            os.utime(self._path_of(key), ns=(last_use, last_use))
        except OSError:
            return False
        return True

    def read(self, key: bytes, data: Array) -> bool:
        """Fills ``data`` with a piece's bytes. Returns False for a damaged file, and deletes that."""
        path = self._path_of(key)
        with suppress(OSError), open(path, "rb") as file:
            header = file.read(len(_header(key, data[:0])))
            if file.readinto(data.data) == data.size and not file.read(1) and header == _header(key, data):
                return True
        with suppress(OSError):
            os.unlink(path)
        return False

    def write(self, pieces: Iterable[NewPiece]) -> None:
        """Old files go only once a new one is whole, so a failed write loses nothing else."""
        make_private_folder(self.path)
        with filelock.FileLock(self.path / "lock", _LOCK_WAIT_SECONDS, _PRIVATE_FILE):
            files = self._list_files()
            heapq.heapify(files)
            total = sum(file.size for file in files)
            for piece in pieces:
                if not self.has(piece.key):
                    added = self._add(piece)
                    heapq.heappush(files, added)
                    total += added.size
                while total > self._max_bytes:
                    oldest = heapq.heappop(files)
                    total -= oldest.size
                    Path(oldest.path).unlink(missing_ok=True)

    def _list_files(self) -> list[_File]:
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                if _PIECE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    # A reader may delete a damaged file at any time.
                    with suppress(FileNotFoundError):
                        status = entry.stat()
                        files.append(_File(status.st_mtime_ns, status.st_size, entry.path))
        return files

    def _add(self, piece: NewPiece) -> _File:
        """Does not wait for the disk: the hash reveals a file that a power cut has torn."""
        # Writers hold the lock, so one name serves all. What a killed writer has left is overwritten.
        partial = self.path / "partial"
        header = _header(piece.key, piece.data)
        path = self._path_of(piece.key)
        try:
            partial.touch(_PRIVATE_FILE)
            with partial.open("wb") as file:
                file.write(header)
                file.write(piece.data.data)
            os.utime(partial, ns=(piece.last_use, piece.last_use))
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        return _File(piece.last_use, len(header) + piece.data.size, path)


def _header(key: bytes, data: Array) -> bytes:
    return _MAGIC + FORMAT_VERSION.to_bytes(8, "little") + key + xxhash.xxh3_128_digest(data.data)
