"""A checkpoint with an adapter, which is merged into each weight as it is read."""

import copy
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.base import Checkpoint, StoredTensor
from catlass_ep.export._checkpoint.locations import ADAPTER_CONFIG, Location
from catlass_ep.export._checkpoint.lora.adapter import ADAPTER_WEIGHTS, Adapter, TokenRows
from catlass_ep.export._checkpoint.lora.names import EMBEDDINGS, HEAD, common_name, expert_place
from catlass_ep.export._checkpoint.lora.settings import LoraSettings
from catlass_ep.export._checkpoint.lora.updates import Update
from catlass_ep.export._checkpoint.resolving import resolve_tokenizer
from catlass_ep.export._checkpoint.stored import Stored
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.encoders import is_encoder


class Adapted(Checkpoint):
    """The tensors keep the base model's names. Inside this class they go by *keys*, their common names."""

    def __init__(self, base: Stored, location: Location) -> None:
        super().__init__()
        self._base = base
        self._location = location
        self.name = location.name
        self.config = copy.deepcopy(base.config)
        self.generation_config = base.generation_config
        self._settings = LoraSettings(location.need(ADAPTER_CONFIG))
        if base.quantization():
            raise InputError(f"{self.name} has an adapter, which cannot be merged into quantized weights")
        can_see = bool(self.config.get("vision_config"))
        self._adapter = Adapter(self._settings, location.need(ADAPTER_WEIGHTS), keeps_vision=can_see)
        self._keys = {name: common_name(name) for name in base.tensors}
        self._stored = {self._keys[name]: tensor for name, tensor in base.tensors.items()}
        places = filter(None, map(expert_place, self._stored))
        self._expert_counts = Counter(place.parameter for place in places if not place.half)
        if not is_encoder(self.config):
            self._untie(base.decoder()[0])
        self._check_targets()
        self._stored |= self._adapter.loaded | self._adapter.copies
        # The matrices with a row for each token.
        self._tables = [key for key in (*EMBEDDINGS, HEAD) if key in self._stored and self._stored[key].shape]
        self._vocabulary = self._count_tokens()
        if any(map(self._is_changed, self._tables)):
            text_config = self.config.get("text_config") or self.config
            text_config["vocab_size"] = self._vocabulary

    def _untie(self, decoder: DecoderConfig) -> None:
        """Gives a tied embedding and output layer a tensor each, since an adapter may change only one."""
        embedding = f"{decoder.names.embedding}.weight"
        stored = [self._stored[key] for key in (embedding, HEAD) if key in self._stored]
        if not decoder.tied or not stored:
            return
        # transformers does not tie two that differ.
        if len(stored) == 2 and not np.array_equal(stored[0].read(), stored[1].read()):
            return
        final_norm = f"{decoder.names.final_norm}.weight"
        root = next((name.removesuffix(key) for name, key in self._keys.items() if key == final_norm), "")
        adapter = self._adapter
        loaded = adapter.loaded.get(embedding) or adapter.loaded.get(HEAD)
        for key, name in [(embedding, root + embedding), (HEAD, HEAD)]:
            if key not in self._stored:
                self._keys[name] = key
                self._stored[key] = stored[0]
            if loaded:
                adapter.loaded.setdefault(key, loaded)
        if embedding in adapter.token_rows:
            adapter.token_rows.setdefault(HEAD, adapter.token_rows[embedding])

    def _check_targets(self) -> None:
        adapter = self._adapter
        needed = {*adapter.loaded, *adapter.copies, *adapter.token_rows}
        for key, update in adapter.updates.items():
            if key not in self._expert_counts:
                needed.add(key)
            if "B.bias" in update.parts and f"{key.removesuffix('.weight')}.bias" not in self._stored:
                raise InputError(
                    f"the adapter of {self.name} has a lora_bias for '{update.target}', "
                    "which cannot be merged, since that module has no bias"
                )
        if missing := needed - self._stored.keys():
            raise InputError(
                f"the adapter of {self.name} changes '{min(missing)}', which its base model lacks"
            )

    def _count_tokens(self) -> int:
        """An adapter with added tokens holds larger matrices, or else each new token's row."""
        rows = {key: self._stored[key].shape[0] for key in self._tables}
        trained = {key: set(found.indices) for key, found in self._adapter.token_rows.items()}
        sizes = [*rows.values(), *(index + 1 for key in rows for index in trained.get(key, ()))]
        tokens = max(sizes, default=0)
        for key, count in rows.items():
            if count + sum(index >= count for index in trained.get(key, ())) < tokens:
                raise self._lacks_rows(key, tokens)
        return tokens

    def _lacks_rows(self, key: str, tokens: int) -> InputError:
        return InputError(
            f"the adapter of {self.name} has {tokens} tokens, but lacks their rows of '{key}'; "
            "save it with save_embedding_layers=True"
        )

    def _is_changed(self, key: str) -> bool:
        return key in self._adapter.loaded or key in self._adapter.copies or key in self._adapter.token_rows

    def decoder(self) -> tuple[DecoderConfig, list[str]]:
        config, unknown = super().decoder()
        return config, unknown + self._settings.unknown

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {name: self._merged(name, key) for name, key in self._keys.items()}

    def _merged(self, name: str, key: str) -> StoredTensor:
        stored = self._stored[key]
        shape = [self._vocabulary, *stored.shape[1:]] if key in self._tables else stored.shape
        merge = self._merge_for(key)
        if merge is None:
            return stored._replace(shape=shape)

        def read() -> Array:
            try:
                return merge(stored.read())
            except InputError:
                raise
            except (IndexError, KeyError, ValueError) as error:
                raise InputError(f"the adapter of {self.name} does not fit '{name}': {error!r}") from None

        return StoredTensor("float32", shape, read)

    def _merge_for(self, key: str) -> Callable[[Array], Array] | None:
        """What the adapter does to a stored tensor, if anything."""
        updates = self._adapter.updates
        if rows := self._adapter.token_rows.get(key):
            if key in updates:
                raise InputError(
                    f"the adapter of {self.name} has both an update and trained tokens for '{key}'"
                )
            return partial(self._with_rows, rows=rows)
        if update := updates.get(key):
            merge = update.merged if key.endswith(".weight") else update.merged_experts
            return (lambda weight: merge(weight.mT).mT) if self._is_transposed(key, update) else merge
        if (place := expert_place(key)) and (update := updates.get(place.parameter)):
            return partial(update.merged_expert, place=place, count=self._expert_counts[place.parameter])
        update = updates.get(key.removesuffix(".bias") + ".weight")
        return update.merged_bias if update and "B.bias" in update.parts else None

    def _is_transposed(self, key: str, update: Update) -> bool:
        """Whether the matrix is stored as [inputs, outputs]."""
        kind = self.config["model_type"]
        return (
            update.is_for_embedding
            or (kind == "gpt2" and key != HEAD)
            or (kind == "gpt_oss" and ".experts." in key)
        )

    def _with_rows(self, table: Array, rows: TokenRows) -> Array:
        grown = np.zeros((self._vocabulary, table.shape[1]), np.float32)
        grown[: len(table)] = table
        grown[rows.indices] = rows.values.read().reshape(len(rows.indices), table.shape[1])
        return grown

    def tokenizer(self) -> Any:
        tokenizer = resolve_tokenizer(self._location, self._base.resolved)
        if tokenizer is None:
            return self._base.tokenizer()
        # Some published tokenizers have a token beyond their model's rows.
        if self._tables and self._vocabulary < len(tokenizer) > len(self._base.tokenizer() or ()):
            raise self._lacks_rows(self._tables[0], len(tokenizer))
        return tokenizer

    def location(self) -> Location:
        # sentence-transformers saves its modules beside the adapter, and never reads those of the base.
        return self._location if self._location.find("modules.json") else self._base.location()
