"""Where a model's config, tensors and tokenizer come from: a folder, the hub or a transformers model."""

import json
import math
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open

from catlass_ep._arrays import as_array
from catlass_ep._errors import InputError
from catlass_ep._files import inside, read_json
from catlass_ep._hub import HubModel, is_hub_id

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_SAFETENSORS_TYPES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"},
    **{"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8"},
}


class Checkpoint(ABC):
    """Opening one reads only its config, so that an unsupported model is refused before any download."""

    name: str
    config: dict[str, Any]
    generation_config: dict[str, Any]

    def __init__(self) -> None:
        self._read: set[str] = set()

    @abstractmethod
    def tensor_names(self) -> Collection[str]: ...

    @abstractmethod
    def copy_tokenizer(self, folder: Path) -> None: ...

    @abstractmethod
    def _load(self, name: str) -> npt.NDArray[Any]: ...

    @abstractmethod
    def _type_and_shape(self, name: str) -> tuple[str, list[int]]: ...

    def describe(self, name: str) -> tuple[str, list[int]]:
        """A tensor's type and shape."""
        if name not in self.tensor_names():
            raise InputError(f"{self.name} has no tensor '{name}'")
        return self._type_and_shape(name)

    def reader(self, name: str, types: Sequence[str], shape: Sequence[int]) -> Callable[[], npt.NDArray[Any]]:
        """Checks a tensor now, and returns what reads it."""
        dtype, found = self.describe(name)
        if found != list(shape):
            raise InputError(f"{self.name}: '{name}' has shape {found}, but the config needs {list(shape)}")
        if dtype not in types:
            raise InputError(f"{self.name}: '{name}' is {dtype}, but must be {' or '.join(types)}")
        self._read.add(name)
        return partial(self._load, name)

    def unread(self) -> set[str]:
        return set(self.tensor_names()) - self._read


class _Stored(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: list[int]


class _Files(Checkpoint):
    def __init__(self, name: str, hub: HubModel | None) -> None:
        super().__init__()
        self.name = name
        self._hub = hub
        self._stored: dict[str, _Stored] | None = None
        self.config = read_json(self._need("config.json"))
        generation = self._find("generation_config.json")
        self.generation_config = read_json(generation) if generation else {}

    def _find(self, file: str) -> Path | None:
        path = inside(Path(self.name), file)
        if self._hub:
            return self._hub.fetch(file)
        return path if path.is_file() else None

    def _need(self, file: str) -> Path:
        path = self._find(file)
        if path is None:
            raise InputError(
                f"{self.name} has no {file}; a Hugging Face checkpoint in safetensors form is needed"
            )
        return path

    def tensor_names(self) -> dict[str, _Stored]:
        if self._stored is None:
            files = ["model.safetensors"]
            if index := self._find("model.safetensors.index.json"):
                weight_map = read_json(index).get("weight_map")
                if not isinstance(weight_map, dict):
                    raise InputError(f"{index} has no weight_map")
                files = sorted(set(map(str, weight_map.values())))
            paths = [self._need(file) for file in files]
            self._stored = {name: stored for path in paths for name, stored in _read_header(path).items()}
        return self._stored

    def _type_and_shape(self, name: str) -> tuple[str, list[int]]:
        stored = self.tensor_names()[name]
        return stored.dtype, stored.shape

    def _load(self, name: str) -> npt.NDArray[Any]:
        # Not through safetensors: a file kept open there grows to the whole model in memory, opening it for
        # each tensor takes quadratic time, and it cannot hand fp8 to NumPy.
        path, offset, dtype, shape = self.tensor_names()[name]
        element = np.dtype(getattr(ml_dtypes, dtype, dtype))
        values = np.fromfile(path, element, math.prod(shape), offset=offset)
        if values.size < math.prod(shape):
            raise InputError(f"{path} was cut short while it was being read, at '{name}'")
        return values.reshape(shape)

    def copy_tokenizer(self, folder: Path) -> None:
        for file in TOKENIZER_FILES:
            if path := self._find(file):
                shutil.copyfile(path, folder / file)


def _read_header(path: Path) -> dict[str, _Stored]:
    try:
        checked = safe_open(path, framework="numpy")
        with path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            offsets = {name: file.tell() + entries[name]["data_offsets"][0] for name in checked.offset_keys()}
    except (SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or is no safetensors file: {error}") from None
    stored = {}
    for name, offset in offsets.items():
        header = checked.get_slice(name)
        dtype = header.get_dtype()
        stored[name] = _Stored(path, offset, _SAFETENSORS_TYPES.get(dtype, dtype), header.get_shape())
    return stored


class _InMemory(Checkpoint):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.name = model.name_or_path or type(model).__name__
        self.config = model.config.to_dict()
        generation = getattr(model, "generation_config", None)
        self.generation_config = generation.to_dict() if generation else {}
        self._origin = model.name_or_path
        self._tensors: dict[str, Any] = model.state_dict()

    def tensor_names(self) -> Collection[str]:
        return self._tensors

    def _type_and_shape(self, name: str) -> tuple[str, list[int]]:
        return str(self._tensors[name].dtype).removeprefix("torch."), list(self._tensors[name].shape)

    def _load(self, name: str) -> npt.NDArray[Any]:
        return as_array(self._tensors[name])

    def copy_tokenizer(self, folder: Path) -> None:
        if self._origin:
            open_checkpoint(self._origin).copy_tokenizer(folder)


def open_checkpoint(source: Any) -> Checkpoint:
    if isinstance(source, str | os.PathLike):
        return _Files(os.fspath(source), HubModel(os.fspath(source)) if is_hub_id(source) else None)
    if hasattr(source, "config") and hasattr(source, "state_dict"):
        return _InMemory(source)
    raise InputError(
        f"the model is a {type(source).__name__}; give a folder, a hub id or a transformers model"
    )
