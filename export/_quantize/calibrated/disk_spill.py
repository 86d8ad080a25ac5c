"""Keeps arrays on disk until they are needed, so that memory does not grow with a model's layers."""

import pickle
from collections.abc import Hashable
from itertools import count
from pathlib import Path
from typing import Any


class DiskSpill:
    def __init__(self, folder: Path) -> None:
        self._unused_paths = (folder / f"{number}.spill" for number in count())
        self._paths: dict[Hashable, Path] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._paths

    def put(self, key: Hashable, item: Any) -> None:
        self._paths[key] = next(self._unused_paths)
        with self._paths[key].open("wb") as file:
            pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)

    def pop(self, key: Hashable) -> Any:
        path = self._paths.pop(key)
        with path.open("rb") as file:
            item = pickle.load(file)
        path.unlink()
        return item
