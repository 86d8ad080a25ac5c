"""What tells one job's results from another's."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from catlass_ep._model.digest import model_digest
from catlass_ep._model.folder import ModelFolder

_KEYED_BYTES = 4 << 20


@dataclass(frozen=True)
class Identity:
    settings: str  # goes into each result's key
    model: str  # covers every byte that the model reads, and the provider's options


def identify(
    folder: ModelFolder, options: Mapping[str, Any], settings: Mapping[str, Any], use_template: bool
) -> Identity:
    return Identity(
        json.dumps([_start_digest(folder), dict(settings), use_template], sort_keys=True),
        model_digest(folder, options),
    )


def _start_digest(folder: ModelFolder) -> str:
    """Part of the format of a key, and the only check of the model for a result that has no ``model``."""
    digest = hashlib.sha256()
    for path in (folder.model, folder.model.with_name(f"{folder.model.name}.data")):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(file.read(_KEYED_BYTES))
    return digest.hexdigest()
