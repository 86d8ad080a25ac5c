"""Opens whatever a user names as a model."""

import os
from pathlib import Path
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields
from catlass_ep._model.folder import is_hub_id
from catlass_ep._model.gguf_files import find_gguf
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.gguf.checkpoint import GgufFile
from catlass_ep.export._checkpoint.in_memory import InMemory
from catlass_ep.export._checkpoint.locations import ADAPTER_CONFIG, Folder, HubModel, Location
from catlass_ep.export._checkpoint.lora.checkpoint import Adapted
from catlass_ep.export._checkpoint.matrices import Repacker
from catlass_ep.export._checkpoint.repack import TensorRepacker
from catlass_ep.export._checkpoint.stored import Stored, has_weights


def open_checkpoint(source: Any) -> Checkpoint:
    if isinstance(source, str | os.PathLike):
        if file := find_gguf(source):
            return GgufFile(file)
        return _open_files(HubModel(os.fspath(source)) if is_hub_id(source) else Folder(os.fspath(source)))
    if hasattr(source, "config") and hasattr(source, "state_dict"):
        return InMemory(source)
    raise InputError(f"the model is a {type(source).__name__}; give a path, a hub id or a transformers model")


def repacker_of(checkpoint: Checkpoint) -> Repacker | None:
    """None unless the checkpoint is quantized."""
    if isinstance(checkpoint, GgufFile):
        return checkpoint if checkpoint.method else None
    settings = checkpoint.quantization()
    return TensorRepacker(checkpoint, settings) if settings else None


def _open_files(location: Location) -> Checkpoint:
    if (adapter := location.find(ADAPTER_CONFIG)) is None:
        return Stored(location)
    # As in transformers: weights beside an adapter on the hub may have it merged already.
    if not isinstance(location, HubModel) and has_weights(location):
        return Adapted(Stored(location), location)
    return Adapted(Stored(_base_of(location, Fields.read(adapter))), location)


def _base_of(adapter: Location, settings: Fields) -> Location:
    name = settings.get("base_model_name_or_path", str)
    revision = settings.get("revision", str, "")
    # A stranger's adapter may not point at the user's own files.
    if not isinstance(adapter, HubModel):
        for folder in (Path(name), Path(adapter.name) / name):
            if name and os.path.isdir(folder):
                return Folder(str(folder))
    try:
        return HubModel(name, revision or None)
    except InputError as error:
        raise InputError(
            f"{adapter.name} is an adapter, but its base model was not found: {error}; "
            f"base_model_name_or_path in {settings.where} must be a folder or a hub id"
        ) from None
