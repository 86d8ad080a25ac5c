"""Detects a damaged weights file, by a hash that the exported graph keeps in its metadata."""

import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path

import xxhash

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, inside

DATA_HASH_KEY = "catlass_ep.data_hash"
# Our weights files start with this header, which belongs to no tensor. A tool that saves the model again
# keeps the hash but drops the header. A tensor at offset 0 thus means that the file was edited, not damaged.
DATA_HEADER = b"catlass_ep weights\n".ljust(64, b"\0")
_CHUNK_BYTES = 1 << 18


def describe_data(file: str, size: int, digest: str) -> str:
    """The metadata entry for the hash. It covers ``size`` bytes, as a second graph may append constants."""
    return json.dumps({"file": file, "bytes": size, "xxh3_64": digest})


def check_data_hash(model: Path, metadata: Mapping[str, str]) -> None:
    if DATA_HASH_KEY not in metadata:
        return
    try:
        described = Fields(f"{DATA_HASH_KEY} of {model}", dict(json.loads(metadata[DATA_HASH_KEY])))
    except (ValueError, TypeError):
        raise InputError(f"{model} is damaged: its {DATA_HASH_KEY} is no JSON object") from None
    path = inside(model.parent, described.get("file", str))
    size = described.count("bytes", most=2**62)
    if not path.is_file() or file_hash(path, size) == described.get("xxh3_64", str):
        return
    # Imported late, because that module loads onnx, which running a model does not otherwise need.
    from catlass_ep._base.graph_files import first_offset

    if (offset := first_offset(model, path)) is not None and offset >= len(DATA_HEADER):
        raise InputError(
            f"{path} is damaged: its bytes are not those that {model.name} was exported with; "
            "copy the file again, or export the model again"
        )


def file_hash(path: Path, size: int | None = None) -> str:
    """Hashes the file's first ``size`` bytes, or all of them. The result is cached until the file changes."""
    status = path.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _hash_of_version(os.path.realpath(path), status.st_size if size is None else size, version)


@functools.lru_cache(maxsize=64)
def _hash_of_version(path: str, size: int, version: tuple[int, ...]) -> str:
    digest = xxhash.xxh3_64()
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(chunk[:size]):
            digest.update(chunk[:count])
            size -= count
    return digest.hexdigest()
