"""What the exporter needs of a model, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._checkpoint.resolving import declared_fields
from catlass_ep.export._families.catalog import read_config
from catlass_ep.export._families.description import DecoderConfig

FLOATS = ("float32", "float16", "bfloat16")


class StoredTensor(NamedTuple):
    dtype: str
    shape: list[int]
    read: Callable[[], Array]


class Checkpoint(ABC):
    """Opening a checkpoint reads only its configs, so an unsupported model is refused before its download.

    The configs are as transformers resolves them, with every default filled in.
    """

    name: str
    config: dict[str, Any]
    generation_config: dict[str, Any]

    def __init__(self) -> None:
        self._read: set[str] = set()

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, StoredTensor]: ...

    @abstractmethod
    def tokenizer(self) -> Any:
        """A tokenizer of transformers, or None if the model has none."""

    def decoder(self) -> tuple[DecoderConfig, list[str]]:
        """The model's description, and those of its settings that nothing knows."""
        config, unread = read_config(self.name, self.config)
        declared = declared_fields(self.config.get("text_config") or self.config)
        return config, [key for key in unread if key not in declared]

    def quantization(self) -> Any:
        """The settings of a model that is already quantized, or None."""
        return self.config.get("quantization_config")

    def location(self) -> Location | None:
        """Where the model's other files are."""
        return None

    def has_copy(self, file: str, content: bytes) -> bool:
        """Whether the model has a file of this name and content."""
        location = self.location()
        path = location.find(file) if location else None
        return path is not None and path.read_bytes() == content

    def describe(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise InputError(f"{self.name} has no tensor '{name}'")
        return self.tensors[name]

    def reader(self, name: str, types: Sequence[str], shape: Sequence[int]) -> Callable[[], Array]:
        """Checks a tensor now, and returns what reads it."""
        dtype, found, read = self.describe(name)
        if found != list(shape):
            raise InputError(f"{self.name}: '{name}' has shape {found}, but the config needs {list(shape)}")
        if dtype not in types:
            raise InputError(f"{self.name}: '{name}' is {dtype}, but must be {' or '.join(types)}")
        self._read.add(name)
        return read

    def floats(self, name: str, *shape: int) -> Array:
        return self.reader(name, FLOATS, shape)().astype("float32")

    def row_order(self, module: str, rows: int) -> Array:
        """For each row of a module's matrix, its number in transformers' matrix and in an adapter."""
        return np.arange(rows)

    def unread(self) -> set[str]:
        return set(self.tensors) - self._read

    def refuse_unused(self, unused: Collection[str]) -> None:
        """A tensor that the config does not account for means that the graph would be another model."""
        if unused:
            raise InputError(
                f"{self.name} has {len(unused)} tensor(s) that its config does not account for, "
                f"such as '{min(unused)}'"
            )
