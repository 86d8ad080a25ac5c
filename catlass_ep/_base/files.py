"""Reads and writes users' files, which may have been edited by hand or come from anyone."""

import contextlib
import errno
import itertools
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any, BinaryIO, Self, TypeVar

import webencodings

from catlass_ep._base.errors import InputError, check_count

T = TypeVar("T")

MAX_TEXT_BYTES = 16 << 20
_MAX_JSON_BYTES = 64 << 20
_LARGEST_FLOAT = 3.4e38  # the largest finite fp32 number, rounded down
_LARGEST_COUNT = 2**31 - 1
_PRIVATE_FOLDER = 0o700
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object from a config file in a model's folder."""
    if not isinstance(content := _parsed(path), dict):
        raise InputError(f"{path} holds a {type(content).__name__}, but must hold a JSON object")
    return content


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def read_json_list(path: Path) -> list[dict[str, Any]]:
    if not isinstance(content := _parsed(path), list) or not all(isinstance(x, dict) for x in content):
        raise InputError(f"{path} must hold a list of JSON objects")
    return content


def _parsed(path: Path) -> Any:
    text = read_model_text(path, _MAX_JSON_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def read_model_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Reads a config, template or tokenizer file. Models are untrusted, so a link must stay in its folder."""
    check_stays_inside(path.parent, path)
    return read_text(path, limit)


def check_stays_inside(folder: Path, path: Path) -> None:
    """Refuses a link that would bring a private file's text into a prompt, a message or an export."""
    target = Path(os.path.realpath(path))
    if not any(map(target.is_relative_to, _link_roots(Path(os.path.realpath(folder))))):
        raise InputError(
            f"{path} is a link to {target}, which is outside the model's folder; "
            "if you trust that file, put a copy in place of the link"
        )


def _link_roots(folder: Path) -> list[Path]:
    """The folders that a model's links may point into. In the hub's cache, those include the blob stores."""
    for parent in folder.parents:
        repository = parent.parent
        if parent.name == "snapshots" and repository.name.startswith("models--"):
            return [repository, repository.with_name("blobs")]
    return [folder]


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """Reads a text file that the user has named. ``text_from`` lists the encodings."""
    return _decoded(read_bytes(path, limit), path)


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            _check_size(path, os.fstat(file.fileno()).st_size, limit)
            return _bytes_from(file, path, limit)
    except OSError as error:
        raise InputError(f"cannot read {path!s:.300}: {error.strerror}") from None
    except InputError:
        raise
    except ValueError:  # such as for a zero byte
        raise InputError(f"cannot read {str(path)!a:.300}, which is no file's name") from None


def _check_size(path: object, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} is longer than {limit >> 20} MiB, which is its limit")


def text_from(file: BinaryIO, path: object, limit: int = MAX_TEXT_BYTES) -> str:
    """Decodes UTF-8, or UTF-16 with a byte order mark, and turns every line ending into a line feed."""
    return _decoded(_bytes_from(file, path, limit), path)


def _bytes_from(file: BinaryIO, path: object, limit: int) -> bytes:
    # Read in pieces, because read(limit) would allocate the whole limit even for a small file.
    data = b"".join(itertools.islice(iter(lambda: file.read(1 << 20), b""), (limit >> 20) + 1))
    _check_size(path, len(data), limit)
    return data


def _decoded(data: bytes, path: object) -> str:
    try:
        text: str = webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not valid {error.encoding} in line {line}; save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, so it is no text in UTF-8; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: Path) -> None:
    """Refuses an output path early, so that a long job does not fail only at its end."""
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: it must be a file in a folder that exists")


@contextlib.contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Adds the path to an error about a full disk, which the operating system reports without one."""
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM and error.filename is None:
            error.filename = str(path)
        raise


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically, so that a failed write leaves the old one."""
    with naming_full_disk(path), tempfile.TemporaryDirectory(prefix=".catlass-", dir=path.parent) as folder:
        (Path(folder) / "new").write_text(text, "utf-8", "backslashreplace")
        os.replace(Path(folder) / "new", path)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A temporary folder for models. Cleanup may fail silently, as Windows cannot delete a mapped file."""
    with (
        tempfile.TemporaryDirectory(prefix="catlass-", dir=parent, ignore_cleanup_errors=True) as folder,
        naming_full_disk(Path(folder)),
    ):
        yield Path(folder)


def make_private_folder(folder: Path) -> None:
    """For files that we trust, and that others must therefore neither read nor write."""
    folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
    status = folder.lstat()
    is_ours = not hasattr(os, "getuid") or status.st_uid == os.getuid()
    if not is_ours or not stat.S_ISDIR(status.st_mode):
        raise InputError(f"{folder} is a link or belongs to another user; choose another folder")
    folder.chmod(_PRIVATE_FOLDER)


def inside(folder: Path, name: str) -> Path:
    """The path of a file that a config names. A name that leads out of the folder is refused."""
    if PurePath(name).anchor or ".." in PurePath(name).parts:
        raise InputError(f"a config in {folder} names '{name}', which is outside that folder")
    if not name.isprintable() or len(name.encode()) > 255:
        raise InputError(f"a config in {folder} names {name[:80]!r}, which is no file's name")
    return folder / name


class Fields:
    """Typed access to a JSON object. A null counts as missing, and a field without a default is required."""

    def __init__(self, where: str, content: dict[str, Any]) -> None:
        self.where = where
        self._content = content

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(str(path), read_json(path))

    def _value(self, key: str, default: Any) -> Any:
        value = self._content.get(key)
        if value is None and default is None:
            raise InputError(f"{self.where} has no {key}")
        return default if value is None else value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._value(key, default)
        if not isinstance(value, kind):
            raise InputError(f"{key} in {self.where} is {value!r}, but must be a {kind.__name__}")
        return value

    def section(self, key: str) -> "Fields":
        return Fields(self.where, self.get(key, dict, {}))

    def count(self, key: str, default: int | None = None, most: int = _LARGEST_COUNT, lowest: int = 1) -> int:
        if (value := check_count(f"{key} in {self.where}", self._value(key, default), lowest)) > most:
            raise InputError(f"{key} in {self.where} is {value}, but the limit is {most}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if not isinstance(value, int | float) or not 0 < value <= _LARGEST_FLOAT:
            raise InputError(
                f"{key} in {self.where} is {value!r}, but must be a positive number that fp32 holds"
            )
        return float(value)

    def token_ids(self, key: str) -> list[int]:
        """Reads one token id or a list of them. -1, which some configs write for no token, is dropped."""
        value = self._value(key, [])
        ids = [
            check_count(f"{key} in {self.where}", id_, -1)
            for id_ in (value if isinstance(value, list) else [value])
        ]
        return [id_ for id_ in ids if id_ >= 0]
