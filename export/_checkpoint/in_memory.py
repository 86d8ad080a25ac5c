"""A transformers model in memory."""

import copy
import os
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np

from catlass_ep._base.arrays import as_array
from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.base import FLOATS, Checkpoint, StoredTensor
from catlass_ep.export._checkpoint.locations import Folder, HubModel, Location
from catlass_ep.export._checkpoint.resolving import TOKENIZER_SOURCES, check_complete, resolve_tokenizer
from catlass_ep.export._checkpoint.safetensors_files import read_header
from catlass_ep.export._families.encoders import is_encoder


class InMemory(Checkpoint):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model = without_adapters(model)
        self.name = model.name_or_path or type(model).__name__
        self.config = model.config.to_dict()
        # One checkpoint may be loaded with or without a head, and its config does not say which.
        as_loaded = self.config | {"architectures": [type(model).__name__]}
        if is_encoder(as_loaded):
            self.config = as_loaded
        generation = getattr(model, "generation_config", None)
        self.generation_config = generation.to_dict() if generation else {}
        self._origin: Location | None = None

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {
            name: StoredTensor(str(x.dtype).removeprefix("torch."), list(x.shape), partial(as_array, x))
            for name, x in self._model.state_dict().items()
        }

    def location(self) -> Location | None:
        """The folder or the commit that the model was loaded from."""
        if self._origin is None and (name := self._model.name_or_path):
            self._origin = Folder(name) if os.path.isdir(name) else HubModel(name, self._commit(name))
        return self._origin

    def tokenizer(self) -> Any:
        try:
            if (origin := self.location()) is None:
                return None
            check_complete(origin)
            return resolve_tokenizer(origin, self._model.config)
        except InputError as error:
            raise InputError(f"{error}; export_llm also takes the model's tokenizer as tokenizer=") from None

    def has_copy(self, file: str, content: bytes) -> bool:
        return self._origin is not None and super().has_copy(file, content)

    def _commit(self, name: str) -> str | None:
        """A model does not record its revision, but that is in the hub's cache, with the same weights."""
        snapshots = Path(hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        loaded = sorted({path.parent for path in snapshots.glob("*/*.safetensors")})
        if len(loaded) > 1:
            loaded = [folder for folder in loaded if self._has_weights_of(folder)] or loaded
        tokenizers = {
            tuple((folder / file).exists() and (folder / file).read_bytes() for file in TOKENIZER_SOURCES)
            for folder in loaded
        }
        if len(tokenizers) > 1:
            commits = ", ".join(folder.name[:8] for folder in loaded)
            raise InputError(f"{name} may be from any of the commits {commits}, whose tokenizers differ")
        return loaded[0].name if loaded else None

    def _has_weights_of(self, folder: Path) -> bool:
        for path in folder.glob("*.safetensors"):
            for name, stored in read_header(path).items():
                if name in self.tensors and stored.dtype in FLOATS:
                    ours = self.tensors[name].read()
                    if not np.array_equal(stored.read().astype(ours.dtype), ours):
                        return False
        return True


def without_adapters(model: Any) -> Any:
    """A copy in which PEFT has merged its active adapters, or the model itself if it has none."""
    if not getattr(model, "peft_config", None):
        return model
    if any(settings.is_prompt_learning for settings in model.peft_config.values()):
        raise InputError("the model's adapter adds tokens to the prompt, so it cannot be merged into weights")
    if any(getattr(settings, "layer_replication", None) for settings in model.peft_config.values()):
        raise InputError("the model's adapter has a layer_replication, whose layers share their weights")
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    # PEFT's layers keep the arguments that they were made with, and torch cannot copy all of those.
    arguments = (vars(module)["kwargs"] for module in base.modules() if "kwargs" in vars(module))
    merged = copy.deepcopy(base, {id(kept): kept for kept in arguments})
    # Merging into one of two tied matrices must leave the other as it is.
    head = merged.get_output_embeddings()
    for module in () if head is None else head.modules():
        if "weight" in module._parameters:
            module.weight = copy.deepcopy(module.weight)
    try:
        _merge_children(merged)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"PEFT cannot merge the model's adapter: {error}") from None
    return merged


def _merge_children(module: Any) -> None:
    for name, child in module.named_children():
        if hasattr(child, "unload_and_optionally_merge_module"):
            setattr(module, name, child.unload_and_optionally_merge_module(True, False, None))
        elif hasattr(child, "get_base_layer"):
            if not child.disable_adapters:
                child.merge()
            setattr(module, name, child.get_base_layer())
        else:
            _merge_children(child)
