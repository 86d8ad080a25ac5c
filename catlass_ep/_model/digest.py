"""A hash that tells one model, with its options, from any other."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash

from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.tokenizer_files import TOKENIZER_FILES

# The options that never change an answer.
_NEUTRAL_OPTIONS = ("threads", "pool", "strict")


def model_digest(folder: ModelFolder, options: Mapping[str, Any]) -> str:
    """Covers every byte that the model reads. Batch results store it, so it must stay as it is."""
    # Imported late, because that module loads onnx, which running a model does not otherwise need.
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
