"""Text to tokens and back, with the model's chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from catlass_ep._errors import InputError
from catlass_ep._files import read_json

Message = Mapping[str, Any]


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"{folder} has no tokenizer.json, so it takes token ids but not text")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is no valid tokenizer: {error}") from None
        # A file may ask for these, and they would cut or pad a prompt in silence.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                self._config |= read_json(folder / name)

    def encode(self, prompt: str, use_template: bool, system: str | None) -> list[int]:
        """Wraps the prompt as a user's turn, if the model has a chat template."""
        if use_template and self._template is not None:
            turns = [("system", system), ("user", prompt)]
            return self.encode_chat(
                [{"role": role, "content": text} for role, text in turns if text is not None]
            )
        if system is not None:
            raise InputError("a system message needs the chat template, and none is in use")
        return self._ids(prompt, add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        # A template writes its own start token.
        return self._ids(self._render(messages), add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

    def require_template(self) -> jinja2.Template:
        if self._compiled is None:
            raise InputError(f"{self._folder} has no chat template, which a conversation needs")
        return self._compiled

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: it holds {text[error.start]!r}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    @cached_property
    def _template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").is_file():
            try:
                return path.read_text("utf-8-sig")
            except UnicodeDecodeError as error:
                raise InputError(f"{path} is not UTF-8: {error}") from None
        template = self._config.get("chat_template")
        if isinstance(template, list):
            named = (
                entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default"
            )
            template = next(named, {}).get("template", template)
        if template is not None and not isinstance(template, str):
            raise InputError(
                f"chat_template in {self._folder} must be a string, or a list with one named 'default'"
            )
        return template

    @cached_property
    def _compiled(self) -> jinja2.Template | None:
        # The settings and helpers are those that transformers gives a template.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **style: json.dumps(
            value, **{"ensure_ascii": False, **style}
        )
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        try:
            return None if self._template is None else environment.from_string(self._template)
        except (jinja2.TemplateError, RecursionError) as error:
            raise InputError(f"the chat template of {self._folder} failed: {error}") from None

    def _render(self, messages: Sequence[Message]) -> str:
        template = self.require_template()
        special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            return template.render(messages=messages, add_generation_prompt=True, **special)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template of {self._folder} failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
