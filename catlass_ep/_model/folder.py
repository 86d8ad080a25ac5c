"""Finds a decoder's folder and reads its genai_config.json."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, inside, read_json

MOST_LAYERS = 4096
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    model: Path
    context: int
    vocabulary: int
    kv_heads: int
    head_size: int
    smallest_cache: int  # in tokens; genai's sliding layers need room for their whole window
    stop_ids: frozenset[int]
    ids_name: str
    mask_name: str
    positions_name: str
    logits_name: str
    cache_names: list[tuple[str, str]]  # each past input with its present output
    updates_in_place: bool = True  # whether those two may share their memory


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "catlass_ep"
    return Path(os.environ.get("CATLASS_EP_CACHE") or default)


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """False for a folder that exists. Fails for anything that is neither."""
    if os.path.isdir(source):
        return False
    if os.path.exists(source):
        raise InputError(f"{source} is a file, but a model's folder is needed")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise InputError(f"there is no folder '{source}', and that is no hub id such as owner/name")
    return True


def is_our_export(model: Path) -> bool:
    """In an ONNX file, the producer's name comes right after the version."""
    with contextlib.suppress(OSError), model.open("rb") as file:
        return b"catlass_ep" in file.read(16)
    return False


def open_folder(path: Path) -> ModelFolder:
    config_path = path / "genai_config.json"
    if not config_path.is_file():
        hint = f"; export it first: catlass-ep export {path} OUT" if (path / "config.json").exists() else ""
        raise InputError(f"{path} is no exported model, since it has no genai_config.json{hint}")
    model = Fields(str(config_path), read_json(config_path)).section("model")
    decoder = model.section("decoder")
    inputs, outputs = decoder.section("inputs"), decoder.section("outputs")
    patterns = [
        (
            inputs.get(f"past_{kind}_names", str, f"past_key_values.%d.{kind}"),
            outputs.get(f"present_{kind}_names", str, f"present.%d.{kind}"),
        )
        for kind in ("key", "value")
    ]
    return ModelFolder(
        path=path,
        model=inside(path, decoder.get("filename", str, "model.onnx")),
        context=model.count("context_length"),
        vocabulary=model.count("vocab_size"),
        kv_heads=decoder.count("num_key_value_heads"),
        head_size=decoder.count("head_size"),
        smallest_cache=decoder.section("sliding_window").count("window_size", 0, lowest=0),
        stop_ids=frozenset(model.token_ids("eos_token_id")),
        ids_name=inputs.get("input_ids", str, "input_ids"),
        mask_name=inputs.get("attention_mask", str, "attention_mask"),
        positions_name=inputs.get("position_ids", str, "position_ids"),
        logits_name=outputs.get("logits", str, "logits"),
        cache_names=[
            (past.replace("%d", str(layer)), present.replace("%d", str(layer)))
            for layer in range(decoder.count("num_hidden_layers", most=MOST_LAYERS))
            for past, present in patterns
        ],
    )
