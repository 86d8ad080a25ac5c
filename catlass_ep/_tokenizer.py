"""Text to tokens and back, with the model's chat template."""

import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from catlass_ep._errors import InputError
from catlass_ep._files import read_json

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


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
        template = self._template() if use_template else None
        if template is None and system is not None:
            raise InputError("a system message needs the chat template, and none is in use")
        text = prompt if template is None else self._render(template, prompt, system)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid Unicode: it holds {text[error.start]!r}") from None
        # A template writes its own start token.
        return list(self._tokenizer.encode(text, add_special_tokens=template is None).ids)

    def pieces(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yields the text of ``tokens`` as it becomes certain.

        A token's text can depend on the one before it, and a character can span tokens. So each piece is what
        new tokens add to the text of those just before them.
        """
        context = list(prompt[-1:])
        if self._decode(context).endswith(_INCOMPLETE):
            context = []
        pending: list[int] = []
        piece = ""
        for token in tokens:
            pending.append(token)
            piece = self._decode(context + pending)[len(self._decode(context)) :]
            if piece and not piece.endswith(_INCOMPLETE):
                yield piece
                context, pending, piece = pending, [], ""
        if piece:
            yield piece

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens))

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

    def _render(self, template: str, prompt: str, system: str | None) -> str:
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
        special = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        turns = [("system", system), ("user", prompt)]
        messages = [{"role": role, "content": content} for role, content in turns if content is not None]
        try:
            return environment.from_string(template).render(
                messages=messages, add_generation_prompt=True, **special
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template of {self._folder} failed: {error}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Ends the text before the first stop string, holding back whatever might be the start of one."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        certain = next(
            (i for i in range(len(held)) if any(stop.startswith(held[i:]) for stop in stops)), len(held)
        )
        if certain:
            yield held[:certain]
            held = held[certain:]
    if held:
        yield held
