"""Where a model's config, tensors and tokenizer come from: a folder, the hub or a transformers model."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy.typing as npt
import onnx_ir as ir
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
_FLOAT_TYPES = {
    "float32": ir.DataType.FLOAT,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
}
_SAFETENSORS_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64", "I8": "int8"}


class Checkpoint(ABC):
    """Opening one reads only its config, so that an unsupported model is refused before any download."""

    name: str
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @abstractmethod
    def tensor_names(self) -> Collection[str]: ...

    @abstractmethod
    def copy_tokenizer(self, folder: Path) -> None: ...

    @abstractmethod
    def _load(self, name: str) -> npt.NDArray[Any]: ...

    @abstractmethod
    def _type_and_shape(self, name: str) -> tuple[str, list[int]]: ...

    def tensor(self, name: str, *shape: int) -> ir.TensorProtocol:
        """Checked now, but read only when its numbers are asked for, and then not kept."""
        if name not in self.tensor_names():
            raise InputError(f"{self.name} has no tensor '{name}'")
        dtype, found = self._type_and_shape(name)
        if found != list(shape):
            raise InputError(f"{self.name}: '{name}' has shape {found}, but the config needs {list(shape)}")
        if dtype not in _FLOAT_TYPES:
            raise InputError(f"{self.name}: '{name}' is {dtype}, but must be float32, float16 or bfloat16")
        return ir.LazyTensor(
            lambda: ir.Tensor(self._load(name)), _FLOAT_TYPES[dtype], ir.Shape(shape), name=name
        )


class _Files(Checkpoint):
    def __init__(self, name: str, hub: HubModel | None) -> None:
        self.name = name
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
            paths = [self._need(file) for file in files]
            self._shards = {name: path for path in paths for name in _open(path).offset_keys()}
        return self._shards

    def _type_and_shape(self, name: str) -> tuple[str, list[int]]:
        header = _open(self.tensor_names()[name]).get_slice(name)
        return _SAFETENSORS_TYPES.get(header.get_dtype(), header.get_dtype()), header.get_shape()

    def _load(self, name: str) -> npt.NDArray[Any]:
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


class _InMemory(Checkpoint):
    def __init__(self, model: Any) -> None:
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
