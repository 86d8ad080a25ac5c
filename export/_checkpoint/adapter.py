"""A checkpoint with a PEFT adapter of the LoRA kind, which is merged into each matrix as it is read."""

import math
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_json
from catlass_ep.export._checkpoint.base import FLOATS, Checkpoint
from catlass_ep.export._checkpoint.locations import ADAPTER_CONFIG, Location
from catlass_ep.export._checkpoint.resolving import resolve_tokenizer
from catlass_ep.export._checkpoint.safetensors_files import StoredTensor, read_header
from catlass_ep.export._checkpoint.stored import Stored
from catlass_ep.export._families.fields import ConfigFields

_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight")
# The others change the base weights as the adapter is loaded.
_PLAIN_STARTS = ("True", "False", "gaussian", "eva", "orthogonal")
_NOT_IMPLEMENTED = (
    *("layer_replication", "alora_invocation_tokens", "target_parameters", "trainable_token_indices"),
    *("lora_bias", "use_qalora", "arrow_config", "use_bdlora"),
)


class Adapted(Checkpoint):
    def __init__(self, base: Stored, location: Location) -> None:
        super().__init__()
        self._base, self._location = base, location
        self.name, self.config, self.generation_config = location.name, base.config, base.generation_config
        path = location.need(ADAPTER_CONFIG)
        self._settings = ConfigFields(str(path), content := read_json(path))
        self._settings.require({"peft_type": "LORA", **dict.fromkeys(_NOT_IMPLEMENTED)})
        start = {"init_lora_weights": str(content.get("init_lora_weights", True))}
        ConfigFields(str(path), start).choice("init_lora_weights", _PLAIN_STARTS, "")
        if base.quantization():
            raise InputError(f"{self.name} has an adapter, which cannot be merged into quantized weights")
        self._bases = dict(base.tensor_names())
        self._updates: dict[str, dict[str, StoredTensor]] = {}
        self._add_tied_names()
        for name, tensor in read_header(location.need("adapter_model.safetensors")).items():
            self._add(name.removeprefix("base_model.model.").replace(".base_layer.", "."), tensor)

    def _add_tied_names(self) -> None:
        """An adapter may change one of two tied matrices and not the other."""
        embedding = next((name for name in self._bases if name.endswith(_EMBEDDINGS)), None)
        if embedding and self.config.get("tie_word_embeddings"):
            self._bases.setdefault(_HEAD, self._bases[embedding])

    def _add(self, name: str, tensor: StoredTensor) -> None:
        part = _PART.fullmatch(name)
        target = f"{part[1]}.weight" if part else name
        # GPT-2's first checkpoints name their tensors without this.
        target = target if target in self._bases else target.removeprefix("transformer.")
        if target not in self._bases or tensor.dtype not in FLOATS:
            raise InputError(f"{tensor.path} has the {tensor.dtype} tensor '{name}', which fits no weight")
        if part:
            self._updates.setdefault(target, {})[part[2]] = tensor
        else:
            self._bases[target] = tensor

    def tensor_names(self) -> Collection[str]:
        return self._bases

    def _type_and_shape(self, name: str) -> tuple[str, list[int]]:
        return "float32" if name in self._updates else self._bases[name].dtype, self._bases[name].shape

    def load(self, name: str) -> Array:
        weight = self._bases[name].read()
        if name not in self._updates:
            return weight
        parts = {kind: tensor.read().astype(np.float32) for kind, tensor in self._updates[name].items()}
        is_embedding = "embedding_A" in parts
        # An embedding and GPT-2's layers store their matrices as [inputs, outputs].
        transposed = is_embedding or (self.config["model_type"] == "gpt2" and name != _HEAD)
        try:
            down, up = (parts["embedding_" * is_embedding + kind] for kind in "AB")
            matrix = (weight.T if transposed else weight).astype(np.float32)
            update = (up @ down).reshape(len(matrix), -1)
            if update.shape != matrix.shape:
                raise ValueError(f"it changes a matrix of {list(update.shape)}")
            matrix += self._strength(name.removesuffix(".weight"), len(down)) * update
            if self._settings.flag("use_dora"):
                matrix *= (parts["magnitude_vector"].ravel() / np.linalg.norm(matrix, axis=1))[:, None]
        except InputError:
            raise
        except (KeyError, ValueError, re.error) as error:
            raise InputError(f"the adapter of {self.name} does not fit '{name}': {error!r}") from None
        return matrix.T if transposed else matrix

    def _strength(self, module: str, rank: int) -> float:
        patterns = self._settings.get("alpha_pattern", dict, {})
        names = (module, f"transformer.{module}")
        key = next((key for key in patterns if any(re.fullmatch(rf"(.*\.)?({key})", n) for n in names)), None)
        settings = self._settings if key is None else ConfigFields(self._settings.where, patterns)
        alpha = settings.positive(key or "lora_alpha", 8)
        return alpha / (math.sqrt(rank) if self._settings.flag("use_rslora") else rank)

    def tokenizer(self) -> Any:
        own = resolve_tokenizer(self._location, self._base.resolved)
        return self._base.tokenizer() if own is None else own

    def location(self) -> Location:
        # sentence-transformers saves its modules beside the adapter, and never reads those of the base.
        return self._location if self._location.find("modules.json") else self._base.location()
