"""The tensors of an adapter, sorted by what they do to the model. All keys are common names."""

import re
from pathlib import Path
from typing import NamedTuple

from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.base import FLOATS, StoredTensor
from catlass_ep.export._checkpoint.lora.names import common_name
from catlass_ep.export._checkpoint.lora.settings import LoraSettings
from catlass_ep.export._checkpoint.lora.updates import Update
from catlass_ep.export._checkpoint.safetensors_files import read_header
from catlass_ep.export._families.catalog import HEARING, VISION

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PART = re.compile(r"(.+)\.lora_(A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")
_UNUSED = re.compile(rf"{HEARING}|\.lora_(velora_embed|monteclora_sampler)")


class TokenRows(NamedTuple):
    indices: list[int]
    values: StoredTensor


class Adapter:
    def __init__(self, settings: LoraSettings, path: Path, keeps_vision: bool) -> None:
        self._settings = settings
        self.drops_vision = False  # it changes the model's vision part, and that is left out here
        self.updates: dict[str, Update] = {}
        self.token_rows: dict[str, TokenRows] = {}
        # A whole tensor is loaded into the model's own weight, and so into any that is tied to it.
        self.loaded: dict[str, StoredTensor] = {}
        # Or it is that of a module of modules_to_save.
        self.copies: dict[str, StoredTensor] = {}
        for name, tensor in read_header(path).items():
            name = name.removeprefix("base_model.model.")
            if _UNUSED.search(name):
                continue
            if not keeps_vision and re.match(VISION, name):
                self.drops_vision = True
                continue
            if tensor.dtype not in FLOATS:
                raise InputError(f"'{name}' in {path} is {tensor.dtype}, but must be {' or '.join(FLOATS)}")
            if part := _PART.fullmatch(name):
                self._update_of(part[1]).parts[part[2]] = tensor
            elif name.endswith(_TOKEN_ROWS):
                module = name.removesuffix(_TOKEN_ROWS)
                rows = TokenRows(settings.trained_tokens(module), tensor)
                self.token_rows[common_name(f"{module}.weight")] = rows
            else:
                self._add_whole(name, tensor)

    def _update_of(self, wrapper: str) -> Update:
        module = _WRAPPERS.sub("", wrapper)
        # A module with several targeted parameters has one wrapper within another.
        parameters = self._settings.targeted_parameters(module)[wrapper.count(".base_layer") :]
        target = parameters[0] if parameters else module
        weight = target if parameters else f"{module}.weight"
        return self.updates.setdefault(common_name(weight), Update(self._settings, target))

    def _add_whole(self, name: str, tensor: StoredTensor) -> None:
        plain = _WRAPPERS.sub("", name)
        is_copy = self._settings.is_copied(plain.rpartition(".")[0]) and ".original_module." not in name
        (self.copies if is_copy else self.loaded)[common_name(plain)] = tensor
