"""Opens whatever a user names as a model."""

import os
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, read_json
from catlass_ep.export._checkpoint.adapter import ADAPTER_CONFIG, Adapted
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.in_memory import InMemory
from catlass_ep.export._checkpoint.locations import HubModel, Location, locate
from catlass_ep.export._checkpoint.resolving import check_complete
from catlass_ep.export._checkpoint.stored import Stored


def open_checkpoint(source: Any) -> Checkpoint:
    if isinstance(source, str | os.PathLike):
        return _open_files(locate(source))
    if hasattr(source, "config") and hasattr(source, "state_dict"):
        return InMemory(source)
    raise InputError(
        f"the model is a {type(source).__name__}; give a folder, a hub id or a transformers model"
    )


def _open_files(location: Location) -> Checkpoint:
    base = _stored(location)
    if (adapter := location.find(ADAPTER_CONFIG)) is None:
        return base
    if isinstance(location, HubModel):
        # As in transformers: weights beside an adapter on the hub may have it merged already.
        name = Fields(str(adapter), read_json(adapter)).get("base_model_name_or_path", str)
        base = _stored(HubModel(name))
    return Adapted(base, location)


def _stored(location: Location) -> Stored:
    checkpoint = Stored(location)
    check_complete(location)
    return checkpoint
