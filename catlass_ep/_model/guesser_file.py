"""The file that holds a guesser: tensors in safetensors' format, with a version and a hash."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.numpy
import xxhash

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, check_stays_inside

_VERSION = 1
_KEY = "catlass_ep.guesser"
MAX_GUESSER_BYTES = 1 << 30


def write_guesser(path: Path, tensors: Mapping[str, Array], vocabulary: int) -> None:
    about = {"version": _VERSION, "vocabulary": vocabulary, "xxh3_64": _hash_of(tensors)}
    path.write_bytes(safetensors.numpy.save(dict(tensors), {_KEY: json.dumps(about)}))


def read_guesser(path: Path, vocabulary: int) -> dict[str, Array]:
    """``vocabulary`` is the number of the model's tokens."""
    check_stays_inside(path.parent, path)
    if path.stat().st_size > MAX_GUESSER_BYTES:
        raise unusable(path, f"it is larger than {MAX_GUESSER_BYTES >> 20} MiB, which is the limit")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = Fields("its metadata", dict(json.loads((file.metadata() or {}).get(_KEY, "{}"))))
            if about.count("version") > _VERSION:
                raise InputError("a later release of catlass-ep wrote it")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if about.get("xxh3_64", str) != _hash_of(tensors):
            raise InputError("it is damaged")
        if about.count("vocabulary") != vocabulary:
            raise InputError(f"it is for a model of {about.count('vocabulary')} tokens, not {vocabulary}")
    except (safetensors.SafetensorError, InputError, OSError, ValueError, TypeError) as error:
        raise unusable(path, error) from None
    return tensors


def unusable(path: Path, reason: object) -> InputError:
    return InputError(
        f"{path} cannot be used: {reason}. It only makes answers come sooner, so delete it, "
        f"or replace it: catlass-ep learn {path.parent}"
    )


def _hash_of(tensors: Mapping[str, Array]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(tensors[name].tobytes())
    return digest.hexdigest()
