"""What the exporter needs of a model, wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._checkpoint.resolving import declared_fields
from catlass_ep.export._families.catalog import read_config
from catlass_ep.export._families.description import DecoderConfig

FLOATS = ("float32", "float16", "bfloat16")


class Checkpoint(ABC):
    """Opening one reads only its configs, so that an unsupported model is refused before a large download.

    The configs are as transformers resolves them, with every default filled in.
    """

    name: str
    config: dict[str, Any]
    generation_config: dict[str, Any]

    def __init__(self) -> None:
        self._read: set[str] = set()

    @abstractmethod
    def tensor_names(self) -> Collection[str]: ...

    @abstractmethod
    def tokenizer(self) -> Any:
        """A tokenizer of transformers, or None if the model has none."""

    @abstractmethod
    def load(self, name: str) -> Array: ...

    @abstractmethod
    def _type_and_shape(self, name: str) -> tuple[str, list[int]]: ...

    def decoder(self) -> tuple[DecoderConfig, list[str]]:
        """The model's description, and those of its settings that nothing knows."""
        config, unread = read_config(self.name, self.config)
        declared = declared_fields(self.config.get("text_config") or self.config)
        return config, [key for key in unread if key not in declared]

    def quantization(self) -> Any:
        """The settings of a model that is already quantized, or None."""
        return self.config.get("quantization_config")

    def location(self) -> Location | None:
        """Where its other files are."""
        return None

    def has_copy(self, file: str, content: bytes) -> bool:
        """Whether the model has a file of this name and content."""
        location = self.location()
        return location is not None and location.has_copy(file, content)

    def describe(self, name: str) -> tuple[str, list[int]]:
        """A tensor's type and shape."""
        if name not in self.tensor_names():
            raise InputError(f"{self.name} has no tensor '{name}'")
        return self._type_and_shape(name)

    def reader(self, name: str, types: Sequence[str], shape: Sequence[int]) -> Callable[[], Array]:
        """Checks a tensor now, and returns what reads it."""
        dtype, found = self.describe(name)
        if found != list(shape):
            raise InputError(f"{self.name}: '{name}' has shape {found}, but the config needs {list(shape)}")
        if dtype not in types:
            raise InputError(f"{self.name}: '{name}' is {dtype}, but must be {' or '.join(types)}")
        self._read.add(name)
        return partial(self.load, name)

    def unread(self) -> set[str]:
        return set(self.tensor_names()) - self._read

    def refuse_unused(self, unused: Collection[str]) -> None:
        """A tensor that the config does not account for means that the graph would be another model."""
        if unused:
            raise InputError(
                f"{self.name} has {len(unused)} tensor(s) that its config does not account for, "
                f"such as '{min(unused)}'"
            )
