"""Reads the files of a model's tokenizer and chat templates."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import check_stays_inside, read_json_if_present, read_model_text

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
MAX_TOKENIZER_BYTES = 256 << 20
MAX_TEMPLATE_BYTES = 1 << 20


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer_json: str  # the text of tokenizer.json
    config: dict[str, Any]
    templates: dict[str, str]  # chat templates by name; we use "default" and "tool_use"

    @property
    def named_tokens(self) -> dict[str, str | None]:
        """The texts of the special tokens that templates know by name, such as bos_token."""
        return {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self.config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    tokenizer_json = _read_tokenizer_json(folder)
    tokens = read_json_if_present(folder / "special_tokens_map.json")
    config = read_json_if_present(folder / "tokenizer_config.json")
    # As in transformers, special_tokens_map.json wins, unless the config lists the added tokens itself.
    config = tokens | config if "added_tokens_decoder" in config else config | tokens
    return TokenizerFiles(tokenizer_json, config, read_templates(folder))


def read_templates(folder: Path) -> dict[str, str]:
    return _template_files(folder) or _configured_templates(folder)


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    return parse_tokenizer(folder, _read_tokenizer_json(folder))


def _read_tokenizer_json(folder: Path) -> str:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise InputError(f"{folder} has no tokenizer.json, so it takes token ids but not text")
    return read_model_text(path, MAX_TOKENIZER_BYTES)


def parse_tokenizer(folder: Path, tokenizer_json: str) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"{folder / 'tokenizer.json'} is no valid tokenizer: {error}") from None
    # A tokenizer.json may turn on truncation or padding, which would silently change a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _template_files(folder: Path) -> dict[str, str]:
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    default = folder / "chat_template.jinja"
    if default.is_file():
        paths["default"] = default
    for path in paths.values():
        check_stays_inside(folder, path)
    return {name: read_model_text(path, MAX_TEMPLATE_BYTES) for name, path in paths.items()}


def _configured_templates(folder: Path) -> dict[str, str]:
    config = read_json_if_present(folder / "tokenizer_config.json")
    given = config.get("chat_template")
    try:
        if isinstance(given, list):
            templates = {entry["name"]: entry["template"] for entry in given}
        else:
            templates = {} if given is None else {"default": given}
        # Our exports store further templates under this key, since onnxruntime-genai cannot read a list.
        templates |= config.get("named_chat_templates") or {}
        if all(isinstance(template, str) for template in templates.values()):
            return templates
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(f"chat_template in {folder} must be a string, or a list of names and templates")
