"""Which files in an output folder an earlier export wrote. Only those may be replaced or removed."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_json
from catlass_ep._model.folder import FURTHER_TOKENS_GRAPH, GUESSER_FILE, VISION_GRAPH, is_our_export
from catlass_ep._model.tokenizer_files import TOKENIZER_FILES

_RECORD = ".catlass_ep.json"
_MODEL_FILES = ("model.onnx", "model.onnx.data", "genai_config.json", GUESSER_FILE)
_VISION_FILES = (VISION_GRAPH, f"{VISION_GRAPH}.data")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_recorded(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes tokenizer files, and a record by which a later export knows them."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    digests = {name: _digest(content) for name, content in files.items()}
    (folder / _RECORD).write_text(json.dumps(digests, indent=2) + "\n")


def earlier_files(
    folder: Path, new: Mapping[str, bytes], is_copy: Callable[[str, bytes], bool], writes_vision: bool = False
) -> list[str]:
    """The tokenizer files, the guesser and the further graphs of an earlier export.

    It fails if a file of the user's own is in the way.
    An export without a record has copied its checkpoint's files, which ``is_copy`` recognises.
    """
    has_record = (folder / _RECORD).is_file()
    record = read_json(folder / _RECORD) if has_record else {}
    is_export = is_our_export(folder / "model.onnx") or (has_record and not (folder / "model.onnx").exists())
    # Beside a config.json, the "copies" may be the checkpoint's originals.
    has_copies = is_export and not has_record and not (folder / "config.json").exists()
    present = {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).is_file()}
    ours = [
        name
        for name, content in present.items()
        if record.get(name) == _digest(content) or (has_copies and is_copy(name, content))
    ]
    in_the_way = [name for name in _MODEL_FILES if not is_export and os.path.lexists(folder / name)]
    if not is_our_export(folder / VISION_GRAPH):
        in_the_way += [name for name in _VISION_FILES if writes_vision and os.path.lexists(folder / name)]
    # A template file is not replaced, but it would be used in place of the new tokenizer's own.
    used = [*new, "chat_template.jinja"] if new else []
    in_the_way += [
        name for name in used if name in present and name not in ours and present[name] != new.get(name)
    ]
    if in_the_way:
        raise InputError(
            f"{folder} holds {' and '.join(in_the_way)}, which no export wrote or which was changed since; "
            "move that away, or export to another folder"
        )
    graphs = [*folder.glob(f"paged-{'[0-9a-f]' * 16}.onnx"), folder / FURTHER_TOKENS_GRAPH]
    vision = _VISION_FILES if is_our_export(folder / VISION_GRAPH) else ()
    return [*ours, *vision, GUESSER_FILE, *(path.name for path in graphs if is_our_export(path))]
