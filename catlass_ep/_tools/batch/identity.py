"""What tells one job's results from another's."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.tokenizer_files import TOKENIZER_FILES

_KEYED_BYTES = 4 << 20
# The options that never change an answer.
_NEUTRAL_OPTIONS = ("threads", "pool", "strict")


@dataclass(frozen=True)
class Identity:
    settings: str  # goes into each result's key
    model: str  # covers every byte that the model reads, and the provider's options


def identify(
    folder: ModelFolder, options: Mapping[str, Any], settings: Mapping[str, Any], use_template: bool
) -> Identity:
    return Identity(
        json.dumps([_start_digest(folder), dict(settings), use_template], sort_keys=True),
        _whole_digest(folder, options),
    )


def _start_digest(folder: ModelFolder) -> str:
    """Part of the format of a key, and the only check of the model for a result that has no ``model``."""
    digest = hashlib.sha256()
    for path in (folder.model, folder.model.with_name(f"{folder.model.name}.data")):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(file.read(_KEYED_BYTES))
    return digest.hexdigest()


def _whole_digest(folder: ModelFolder, options: Mapping[str, Any]) -> str:
    # This loads onnx, which the command needs only for a job.
    from catlass_ep._base.graph_files import data_files

    configs = [folder.path / name for name in (folder.config_name, *TOKENIZER_FILES)]
    configs += [folder.embedding, *data_files(folder.embedding)] if folder.embedding else []
    files = [_file_digest(path) for path in [folder.model, *data_files(folder.model), *configs]]
    chosen = {key: str(value) for key, value in options.items() if key not in _NEUTRAL_OPTIONS}
    for key in chosen.keys() & {"tuning_file", "kernel_library"}:
        chosen[key] = _file_digest(Path(chosen[key]))
    return xxhash.xxh3_64_hexdigest(json.dumps([files, chosen], sort_keys=True).encode())


def _file_digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
