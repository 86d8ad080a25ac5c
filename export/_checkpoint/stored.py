"""A checkpoint of safetensors files."""

from functools import cached_property
from pathlib import Path
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, read_json
from catlass_ep.export._checkpoint import resolving
from catlass_ep.export._checkpoint.base import Checkpoint, StoredTensor
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._checkpoint.safetensors_files import read_header

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NAMED_FILE = "transformers_weights"  # a key of the config
# Early GPTQ and AWQ checkpoints keep their settings in one of these, and not in config.json.
_QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_QUANTIZER_KEYS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}


def has_weights(location: Location) -> bool:
    """Some trainers save a config.json beside an adapter, but no weights."""
    if (config := location.find("config.json")) is None:
        return False
    return bool(location.find(_SINGLE) or location.find(_INDEX) or read_json(config).get(_NAMED_FILE))


class Stored(Checkpoint):
    def __init__(self, location: Location) -> None:
        super().__init__()
        self.name = location.name
        self._location = location
        self.resolved = resolving.resolve_config(self.name, read_json(location.need("config.json")))
        self.config = self.resolved.to_dict()
        self.generation_config = resolving.resolve_generation(location, self.resolved)
        resolving.check_complete(location)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {name: tensor for path in self._weight_files() for name, tensor in read_header(path).items()}

    def _weight_files(self) -> list[Path]:
        """In transformers' order: the file that the config names, a single file, and last the shards."""
        location = self._location
        named = Fields(str(location.need("config.json")), vars(self.resolved)).get(_NAMED_FILE, str, "")
        file = named or (_INDEX if not location.find(_SINGLE) and location.find(_INDEX) else _SINGLE)
        if not file.endswith(".json"):
            return [location.need(file)]
        weight_map = Fields.read(location.need(file)).get("weight_map", dict)
        return [location.need(shard) for shard in sorted(set(map(str, weight_map.values())))]

    def tokenizer(self) -> Any:
        return resolving.resolve_tokenizer(self._location, self.resolved)

    def quantization(self) -> Any:
        if settings := super().quantization():
            return settings
        if not any(name.endswith(".qweight") for name in self.tensors):
            return None
        for file, method in _QUANTIZER_FILES.items():
            if path := self._location.find(file):
                renamed = {_QUANTIZER_KEYS.get(key, key): value for key, value in read_json(path).items()}
                return {"quant_method": method} | renamed
        raise InputError(
            f"{self.name} has quantized tensors, but neither a quantization_config in its config.json nor a "
            f"{' or '.join(_QUANTIZER_FILES)}"
        )

    def location(self) -> Location:
        return self._location
