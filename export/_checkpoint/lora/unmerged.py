"""Reads an adapter that is to run beside an export, and refuses those that can only be merged."""

import os
from typing import NamedTuple

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import is_hub_id
from catlass_ep.export._checkpoint.locations import ADAPTER_CONFIG, Folder, HubModel
from catlass_ep.export._checkpoint.lora.adapter import ADAPTER_WEIGHTS, Adapter
from catlass_ep.export._checkpoint.lora.names import EMBEDDINGS, HEAD
from catlass_ep.export._checkpoint.lora.settings import LoraSettings


class Factors(NamedTuple):
    down: Array  # [rank, inputs]
    up: Array  # [outputs, rank], times the update's strength


class UnmergedAdapter:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        location = HubModel(self.name) if is_hub_id(source) else Folder(self.name)
        config = location.find(ADAPTER_CONFIG)
        if config is None:
            raise InputError(f"{self.name} has no {ADAPTER_CONFIG}, so it is no adapter that PEFT saved")
        self.folder = config.parent.absolute()  # for a hub id, this lies in the hub's cache
        settings = LoraSettings(config)
        self.base = settings.base
        self._adapter = Adapter(settings, location.need(ADAPTER_WEIGHTS), keeps_vision=False)
        self.changes_vision = self._adapter.drops_vision
        if settings.uses_dora:
            raise self.needs_merging("uses DoRA")
        self._check_only_updates()
        if not self._adapter.updates:
            raise InputError(f"the adapter {self.name} changes nothing in a language model")
        self.unknown_settings = settings.unknown
        # PEFT's trainers often save the tokenizer too. Fetch the files that may hold a chat template.
        for name in ("chat_template.jinja", "tokenizer_config.json"):
            location.find(name)

    def _check_only_updates(self) -> None:
        adapter = self._adapter
        for key, update in adapter.updates.items():
            if update.is_for_embedding:
                raise self.needs_merging(f"changes the embedding '{key}'")
            if "B.bias" in update.parts:
                raise self.needs_merging(f"has a lora_bias for '{key}'")
        replaced = {*adapter.loaded, *adapter.copies, *adapter.token_rows}
        # PEFT saves the tables beside an update of the output layer, whether they were trained or not.
        if replaced and replaced <= {HEAD, *EMBEDDINGS} & adapter.loaded.keys():
            raise self.needs_merging(
                f"holds all of '{min(replaced)}'",
                "if that is unchanged, save with save_embedding_layers=False, or else ",
            )
        if replaced:
            raise self.needs_merging(f"replaces '{min(replaced)}'")

    def needs_merging(self, reason: str, other_remedy: str = "") -> InputError:
        return InputError(
            f"the adapter {self.name} {reason}, so it cannot run beside an export; "
            f"{other_remedy}merge it: catlass-ep export {self.name} OUT"
        )

    @property
    def targets(self) -> set[str]:
        """The common names of the weights that it changes."""
        return set(self._adapter.updates)

    def factors(self, target: str) -> Factors:
        try:
            down, up = self._adapter.updates[target].factors()
        except InputError:
            raise
        except (KeyError, ValueError) as error:
            raise InputError(f"the adapter {self.name} is damaged at '{target}': {error!r}") from None
        if up.shape[1] != len(down) or not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise InputError(
                f"the adapter {self.name} is damaged at '{target}': A and B must be finite, and of one rank"
            )
        return Factors(down, up)
