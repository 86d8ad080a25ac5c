"""Arrays that wait on disk."""

from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.weight import Weight


class Shelf:
    def __init__(self, folder: Path) -> None:
        self._names = (folder / f"{number}.npy" for number in count())
        self._files: dict[str, Path] = {}

    def put(self, key: str, array: Array) -> None:
        self._files[key] = next(self._names)
        with self._files[key].open("wb") as file:
            # Given a real file, NumPy would write by itself, and drop the reason of a failure.
            np.save(SimpleNamespace(write=file.write), array)

    def take(self, key: str) -> Array:
        path = self._files.pop(key)
        array: Array = np.load(path)
        path.unlink()
        return array

    def put_weight(self, key: str, weight: Weight) -> None:
        assert weight.scales is not None
        self.put(f"codes of {key}", weight.values)
        self.put(f"scales of {key}", weight.scales)

    def take_weight(self, key: str) -> Weight:
        return Weight(self.take(f"codes of {key}"), self.take(f"scales of {key}"))
