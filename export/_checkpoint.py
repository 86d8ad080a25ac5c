"""Where a model's config, tensors and tokenizer come from: a folder, the hub or a transformers model."""

import json
import math
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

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


class _Files(Checkpoint):
    def __init__(self, name: str, hub: HubModel | None) -> None:
        super().__init__()
        self.name = name
        self._headers: dict[str, tuple[str, list[int]]] = {}
        self._hub = hub
        self._shards: dict[str, Path] | None = None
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

    def tensor_names(self) -> dict[str, Path]:
        if self._shards is None:
            files = ["model.safetensors"]
            if index := self._find("model.safetensors.index.json"):
                weight_map = read_json(index).get("weight_map")
                if not isinstance(weight_map, dict):
                    raise InputError(f"{index} has no weight_map")
                files = sorted(set(map(str, weight_map.values())))
            shards = {}
            for path in [self._need(file) for file in files]:
                opened = _open(path)
                for name in opened.offset_keys():
                    header, shards[name] = opened.get_slice(name), path
                    dtype = header.get_dtype()
                    self._headers[name] = _SAFETENSORS_TYPES.get(dtype, dtype), header.get_shape()
            self._shards = shards
        return self._shards

    def _type_and_shape(self, name: str) -> tuple[str, list[int]]:
        return self._headers[name]

    def _load(self, name: str) -> npt.NDArray[Any]:
        if self._headers[name][0] == "float8_e4m3fn":
            return _read_fp8(self.tensor_names()[name], name)
        # Opening the file anew each time drops its mapping, which would otherwise grow to the whole model.
        try:
            array: npt.NDArray[Any] = _open(self.tensor_names()[name]).get_tensor(name)
        except (SafetensorError, TypeError, AttributeError) as error:
            raise InputError(f"{self.name}: cannot read '{name}': {error}") from None
        return array

    def copy_tokenizer(self, folder: Path) -> None:
        for file in TOKENIZER_FILES:
            if path := self._find(file):
                shutil.copyfile(path, folder / file)


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is damaged or is no safetensors file: {error}") from None


def _read_fp8(path: Path, name: str) -> npt.NDArray[Any]:
    """safetensors has checked the file, but cannot hand this type to NumPy."""
    with path.open("rb") as file:
        entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
        codes = np.fromfile(file, np.uint8, math.prod(entry["shape"]), offset=entry["data_offsets"][0])
    return np.asarray(codes.view(ml_dtypes.float8_e4m3fn).reshape(entry["shape"]))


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
