"""Finds a GGUF file and its parts, on disk or on the Hugging Face hub."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub as hub

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import inside, naming_full_disk
from catlass_ep._base.hub_errors import explained
from catlass_ep._model.folder import HUB_GGUF, is_gguf_file

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>(?!0{5})\d{5})\.gguf")
_TYPE = re.compile(r"(?<![a-z\d])([it]?q\d|b?f16|f32|mxfp4)\w*", re.IGNORECASE)
# Repositories keep these beside their models: the encoders of images, and importance matrices.
_NO_MODEL = re.compile(r"mmproj|(^|/)imatrix[^/]*$|[-._]imatrix\.gguf$", re.IGNORECASE)
_LISTING_SECONDS = 30


def part_names(name: str) -> list[str]:
    """The names of all parts, from that of any. A file that is not split is its only part."""
    part = _PART.fullmatch(name)
    if not part:
        return [name]
    return [f"{part['stem']}-{index + 1:05}-of-{part['count']}.gguf" for index in range(int(part["count"]))]


def parts_of(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]


def first_part(path: str | os.PathLike[str]) -> Path:
    """The absolute path by which the cache knows a model."""
    return parts_of(Path(os.path.abspath(path)))[0]


def find_gguf(source: str | os.PathLike[str]) -> Path | None:
    """The GGUF file that a path or an ``owner/name:TYPE`` names, downloaded if need be. None for all else."""
    if is_gguf_file(source):
        return Path(source)
    on_hub = HUB_GGUF.fullmatch(os.fspath(source))
    if not on_hub or os.path.exists(source):
        return None
    return _in_cache(on_hub["id"], on_hub["type"]) or _downloaded(on_hub["id"], on_hub["type"])


def known_as(source: str) -> Path | None:
    """The first part of the file that a path or an ``owner/name:TYPE`` names. Nothing is downloaded."""
    on_hub = HUB_GGUF.fullmatch(source)
    file = _in_cache(on_hub["id"], on_hub["type"]) if on_hub else Path(source)
    return first_part(file) if file and file.name else None


def check_names_its_type(hub_id: str) -> None:
    """For a repository that has no checkpoint: if it has GGUF files, says how to choose one."""
    models = []
    with contextlib.suppress(InputError):
        models = _listed(hub_id)
    if models:
        labels = _labels(models)
        raise InputError(
            f"{hub_id} holds GGUF files; choose one as in {hub_id}:{labels[0]}. It has {', '.join(labels)}"
        )


def _in_cache(hub_id: str, wanted: str) -> Path | None:
    """A file that was downloaded before is used without asking the hub."""
    snapshots = Path(hub.constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}", "snapshots")
    for snapshot in sorted(snapshots.glob("*"), key=os.path.getmtime, reverse=True):
        names = (path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))
        found = _matching(_models(names), wanted)
        if len(found) == 1 and all(map(Path.is_file, parts_of(snapshot / found[0]))):
            return snapshot / found[0]
    return None


def _downloaded(hub_id: str, wanted: str) -> Path:
    models = _listed(hub_id)
    found = _matching(models, wanted)
    if not models:
        raise InputError(f"{hub_id} has no GGUF files; to export its checkpoint, leave out ':{wanted}'")
    if not found:
        raise InputError(f"{hub_id} has no GGUF file for '{wanted}'; it has {', '.join(_labels(models))}")
    if len(found) > 1:
        raise InputError(
            f"{hub_id} has several GGUF files for '{wanted}'; name one as in {hub_id}:{found[0]}. "
            f"They are {', '.join(found)}"
        )
    commit = None
    for name in part_names(found[0]):
        path = _download(hub_id, name, commit)
        # All parts come from one commit, which names the folder that they lie in.
        commit = path.parents[name.count("/")].name
    return parts_of(path)[0]


def _download(hub_id: str, name: str, commit: str | None) -> Path:
    inside(Path(hub_id), name)
    try:
        with naming_full_disk(Path(hub.constants.HF_HUB_CACHE)):
            return Path(hub.hf_hub_download(hub_id, name, revision=commit))
    except Exception as error:  # the errors of the network share no base class with the hub's
        raise InputError(
            f"the Hugging Face hub did not give {name} of {hub_id}: {explained(error)}"
        ) from None


def _listed(hub_id: str) -> list[str]:
    try:
        # Unlike list_repo_files, this does not try again for half a minute when the hub is down.
        files = hub.HfApi().model_info(hub_id, timeout=_LISTING_SECONDS).siblings or []
    except Exception as error:  # as above
        raise InputError(
            f"the Hugging Face hub did not list the files of {hub_id}: {explained(error)}"
        ) from None
    return _models(file.rfilename for file in files)


def _models(names: Iterable[str]) -> list[str]:
    """The first part of each model among these files."""
    return sorted(
        {part_names(name)[0] for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name)}
    )


def _matching(models: list[str], wanted: str) -> list[str]:
    """``wanted`` is a file's name, or whole words of it. So Q6_K is not Q6_K_L, and F16 is not BF16."""
    if wanted in models:
        return [wanted]
    words = re.compile(rf"(^|[-._/]){re.escape(wanted)}($|[-./])", re.IGNORECASE)
    return [name for name in models if words.search(name)]


def _labels(models: list[str]) -> list[str]:
    """The type of each model, or its name where the type does not tell it from the others."""
    types = {name: _type_in(name) for name in models}
    counts = Counter(kind.upper() for kind in types.values())
    return [kind if counts[kind.upper()] == 1 else name for name, kind in types.items()]


def _type_in(name: str) -> str:
    """The last word that looks like a type, or else the whole name."""
    words = [found[0] for found in _TYPE.finditer(name)]
    return words[-1] if words else name
