"""The file of results, to which a job appends, and from which a later one resumes."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import check_writable, naming_full_disk
from catlass_ep._provider.system import locked

KeyOfLine = Callable[[int], str | None]

_START = b'{"line": '
# Some readers end a line at these.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def encoded(result: Mapping[str, Any]) -> bytes:
    # These and lone surrogates can be only within a JSON string, where their escapes are right.
    text = json.dumps(result, ensure_ascii=False).translate(_LINE_BREAKS)
    return text.encode("utf-8", "backslashreplace") + b"\n"


class ResultFile:
    def __init__(self, path: Path, key_of: KeyOfLine, model: str) -> None:
        """The results that it holds must have their lines' keys, and be this ``model``'s."""
        check_writable(path)
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is no regular file; leave --output out to write to standard output")
        self._path = path
        self.done: set[int] = set()
        with contextlib.ExitStack() as held:
            self._file = held.enter_context(path.open("a+b"))
            held.enter_context(locked(path, waits=False))
            self._resume(key_of, model)
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        # Closing tries a failed write again.
        with naming_full_disk(self._path):
            self._held.close()

    def add(self, result: Mapping[str, Any]) -> None:
        with naming_full_disk(self._path):
            self._file.write(encoded(result))
            self._file.flush()
            os.fsync(self._file.fileno())

    def _resume(self, key_of: KeyOfLine, model: str) -> None:
        self._file.seek(0)
        whole_bytes, row = 0, b"\n"
        for number, row in enumerate(self._file, 1):
            try:
                result = json.loads(row) if row.strip() else {}
                line, key = (int(result["line"]), result["key"]) if row.strip() else (None, None)
            except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
                # A kill can cut only the last line short.
                if not row.endswith(b"\n") and (
                    row.startswith(_START) or _START.startswith(row.rstrip(b"\0"))
                ):
                    self._file.truncate(whole_bytes)
                    return
                raise InputError(
                    f"line {number} of {self._path} is no result; choose another --output"
                ) from None
            if line is not None:
                if key_of(line) != key:
                    raise InputError(
                        f"{self._path} answers line {line} for another prompt, model or settings; remove "
                        "that result, or choose another --output"
                    )
                if result.get("model", model) != model:
                    raise InputError(
                        f"{self._path} answers line {line} with another model, or under other provider "
                        "options; use those again, or choose another --output"
                    )
                self.done.add(line)
            whole_bytes += len(row)
        if not row.endswith(b"\n"):
            self._file.write(b"\n")
