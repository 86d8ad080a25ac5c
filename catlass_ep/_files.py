"""Reads the files of a model folder, which may have been edited by hand or come from anyone."""

import json
import math
from pathlib import Path, PurePath
from typing import Any, TypeVar

from catlass_ep._errors import InputError, check_count

T = TypeVar("T")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, but must hold a JSON object")
    return content


def inside(folder: Path, name: str) -> Path:
    """The path of a file that a config names."""
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise InputError(f"a config in {folder} names '{name}', which is outside that folder")
    return folder / name


class Fields:
    """Typed access to a JSON object. A null counts as missing, and a field without a default is required."""

    def __init__(self, where: str, content: dict[str, Any]) -> None:
        self.where = where
        self._content = content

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

    def count(self, key: str, default: int | None = None) -> int:
        return check_count(f"{key} in {self.where}", self._value(key, default))

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._value(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InputError(f"{key} in {self.where} is {value!r}, but must be a positive number")
        return float(value)

    def token_ids(self, key: str) -> list[int]:
        """One id or a list of them. Some configs write -1 for none."""
        value = self._value(key, [])
        ids = [
            check_count(f"{key} in {self.where}", id_, -1)
            for id_ in (value if isinstance(value, list) else [value])
        ]
        return [id_ for id_ in ids if id_ >= 0]
