"""Asks transformers what a checkpoint's configs and tokenizer files mean. It needs no torch for that.

transformers gets clean copies of the files in a temporary folder. So it reads files in any encoding that we
read, never uses the network, and finds none of the model's own code.
"""

import contextlib
import errno
import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, read_json, read_text, scratch_folder
from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep._model.tokenizer_files import MAX_TOKENIZER_BYTES
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._families.catalog import family_of
from catlass_ep.export._families.encoders import is_encoder

_VOCABULARIES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "sentencepiece.bpe.model")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE = "chat_template.jinja"
# Of the templates with a name, transformers chooses only these by itself.
_TEMPLATES = (_TEMPLATE, *(f"additional_chat_templates/{name}.jinja" for name in ("default", "tool_use")))
# A model that also sees images may keep its template only here, for its processor.
_PROCESSOR_TEMPLATE = "chat_template.json"
TOKENIZER_SOURCES = ("tokenizer.json", *_VOCABULARIES, *_SETTINGS, *_TEMPLATES, _PROCESSOR_TEMPLATE)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# onnxruntime-genai knows the general class of tokenizers only by its older name.
_GENERAL_CLASS = "PreTrainedTokenizerFast"
# transformers makes a list of this length before we can look at it.
_MOST_LABELS = 1 << 20


@contextlib.contextmanager
def _transformers(what: str) -> Iterator[tuple[Any, Path]]:
    """Yields the library, without its advice on training and on torch, and an empty folder."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        import transformers

        with scratch_folder() as folder:
            try:
                yield transformers, folder
            except (InputError, MemoryError):
                raise
            except Exception as error:  # it raises whatever a bad file leads to
                if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                    raise
                cause = " ".join(str(error).replace(f"{folder}/", "").split())[:400]
                raise InputError(
                    f"transformers cannot read {what}: {type(error).__name__}: {cause}"
                ) from None
    finally:
        logging.disable(previous)


def resolve_config(name: str, content: dict[str, Any]) -> Any:
    where = f"the config of {name}"
    if not is_encoder(content):
        family_of(name, content)
    fields = Fields(where, content)
    for section in (fields, fields.section("text_config"), fields.section("vision_config")):
        section.count("num_hidden_layers", 1, most=MOST_LAYERS)
        section.count("num_labels", 1, most=_MOST_LABELS, lowest=0)
    with _transformers(where) as (transformers, folder):
        (folder / "config.json").write_text(json.dumps(content))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # A model does this as it is built.
        if getattr(text := config.get_text_config(), "rope_parameters", None):
            text.standardize_rope_params()
    # A few tokenizers are chosen by the model's name.
    config.name_or_path = name
    return config


def resolve_generation(location: Location, config: Any) -> dict[str, Any]:
    """transformers sees only the token ids, since an odd sampling setting must not stop an export."""
    with _transformers(f"the generation config of {location.name}") as (transformers, _):
        if path := location.find("generation_config.json"):
            content = read_json(path)
            ids = {key: value for key, value in content.items() if key.endswith("_token_id")}
            return dict(transformers.GenerationConfig.from_dict(ids).to_dict()) | content
        return dict(transformers.GenerationConfig.from_model_config(config).to_dict())


def declared_fields(config: Mapping[str, Any]) -> set[str]:
    """Those that transformers knows for this type of model."""
    with _transformers("the config") as (transformers, _):
        return set(transformers.AutoConfig.for_model(config["model_type"]).to_dict())


def check_complete(location: Location) -> None:
    """A cache that is used without the hub may hold the weights, but not all that goes with them."""
    missing = [
        file for file in ("generation_config.json", "tokenizer_config.json") if not location.find(file)
    ]
    if not location.find("tokenizer.json") and not any(map(location.find, _VOCABULARIES)):
        missing.append("tokenizer.json")
    settings = location.find("tokenizer_config.json")
    is_in_settings = settings and read_json(settings).get("chat_template")
    if not (location.find(_TEMPLATE) or is_in_settings or location.find(_PROCESSOR_TEMPLATE)):
        missing.append(_TEMPLATE)
    location.check_absent(*missing)


def resolve_tokenizer(location: Location, config: Any) -> Any:
    """None if the model has no vocabulary in any form."""
    vocabularies = ["tokenizer.json"] if location.find("tokenizer.json") else _VOCABULARIES
    if not any(map(location.find, vocabularies)):
        return None
    with _transformers(f"the tokenizer of {location.name}") as (transformers, folder):
        for file in (*vocabularies, *_SETTINGS, *_TEMPLATES):
            if path := location.find(file):
                _copy_clean(path, folder / file)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if not tokenizer.chat_template and (path := location.find(_PROCESSOR_TEMPLATE)):
        tokenizer.chat_template = Fields.read(path).get("chat_template", str)
    return tokenizer


def resolve_image_processor(location: Location, class_name: str) -> dict[str, Any]:
    """The settings of the model's processor and of its image processor, which is of this class."""
    found = {file: read_json(path) for file in _PROCESSOR_FILES if (path := location.find(file))}
    around = found.get(_PROCESSOR_FILES[0], {})
    if "image_processor" not in around and _PROCESSOR_FILES[1] not in found:
        location.check_absent(*_PROCESSOR_FILES)
        raise InputError(f"{location.name} has no {_PROCESSOR_FILES[1]}, which says how to prepare images")
    with _transformers(f"the processor of {location.name}") as (transformers, folder):
        for file, content in found.items():
            (folder / file).write_text(json.dumps(content))
        return around | dict(getattr(transformers, class_name).from_pretrained(folder).to_dict())


@dataclass(frozen=True)
class BareTokenizer:
    """What the exporter asks of a tokenizer of transformers, without the seconds that its import takes."""

    backend_tokenizer: tokenizers.Tokenizer
    special_tokens_map: dict[str, str]
    chat_template: dict[str, str]
    eos_token_id: int | None


def _copy_clean(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if target.suffix == ".model":
        shutil.copyfile(source, target)
    elif target.name in _SETTINGS:
        # A key such as vocab_file would point transformers at a file outside the model's folder.
        settings = read_json(source)
        paths = [key for key in settings if key.endswith("_file") and target.name == _SETTINGS[0]]
        target.write_text(json.dumps({key: x for key, x in settings.items() if key not in paths}))
    else:
        target.write_text(read_text(source, MAX_TOKENIZER_BYTES), "utf-8")


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """The files that give a reader without any of transformers' rules the same tokens and templates."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"the tokenizer is a {type(tokenizer).__name__}, which cannot be saved as a tokenizer.json"
        )
    backend = tokenizer.backend_tokenizer
    if isinstance(tokenizer, BareTokenizer):
        kind = _GENERAL_CLASS
        framed, plain = (backend.encode("a", add_special_tokens=add).ids for add in (True, False))
    else:
        kind = type(tokenizer).__name__.replace("TokenizersBackend", _GENERAL_CLASS)
        framed, plain = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    added = backend.get_added_tokens_decoder()
    settings = {
        # onnxruntime-genai reads these three.
        "tokenizer_class": kind,
        "add_bos_token": framed[:1] != plain[:1],
        "added_tokens_decoder": {id_: token.__getstate__() for id_, token in added.items()},
        **tokenizer.special_tokens_map,
    }
    files = {"tokenizer.json": backend.to_str().encode()}
    found = tokenizer.chat_template
    templates = dict(found) if isinstance(found, dict) else {"default": found}
    for_chat = {
        # transformers would list all templates here, but onnxruntime-genai takes only a string.
        "chat_template": templates.pop("default", None),
        "named_chat_templates": templates,
        "response_template": getattr(tokenizer, "response_template", None),
    }
    settings |= {key: value for key, value in for_chat.items() if value}
    return files | {"tokenizer_config.json": json.dumps(settings, indent=2).encode() + b"\n"}
