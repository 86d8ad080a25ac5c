"""Text to tokens and back, with the model's chat template."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_json, read_text
from catlass_ep._model.control_tokens import ControlTokens
from catlass_ep._model.messages import Message
from catlass_ep._model.template import compile_template, render

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
MAX_TOKENIZER_BYTES = 256 << 20
_MAX_TEMPLATE_BYTES = 1 << 20


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise InputError(f"{folder} has no tokenizer.json, so it takes token ids but not text")
    description = read_text(path, MAX_TOKENIZER_BYTES)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(description)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is no valid tokenizer: {error}") from None
    # A file may ask for these, and they would cut or pad a text in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def check_unicode(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode: it holds {text[error.start]!r}") from None


class Tokenizer:
    def __init__(self, folder: Path, context: int = 0) -> None:
        """With a ``context``, a text that is far too long for it is refused from its start alone."""
        self._folder, self._context = folder, context
        self._tokenizer = read_tokenizer(folder)
        paths = folder / "special_tokens_map.json", folder / "tokenizer_config.json"
        tokens, config = (read_json(path) if path.is_file() else {} for path in paths)
        # As in transformers, the older file wins unless the newer one lists the tokens itself.
        self._config = tokens | config if "added_tokens_decoder" in config else config | tokens
        self._named_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        added = self._tokenizer.get_added_tokens_decoder()
        self._added = {token.content for token in added.values()}
        self._special = {id_: token.content for id_, token in added.items() if token.special}

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokenizer's own end token, which a model's config may fail to name."""
        end = self._named_tokens.get("eos_token")
        return frozenset(id_ for id_, text in self._special.items() if text == end)

    def special_tokens_in(self, texts: Collection[str]) -> frozenset[str]:
        return frozenset(token for token in self._special.values() if any(token in text for text in texts))

    def encode(self, prompt: str, use_template: bool = True, system: str | None = None) -> list[int]:
        """Wraps the prompt as a user's turn, if the model has a chat template."""
        if not isinstance(prompt, str):
            hint = "give a message's content" if isinstance(prompt, dict) else "stream takes token ids"
            raise InputError(f"a prompt is a {type(prompt).__name__}, but must be text; {hint}")
        if not isinstance(system, str | None):
            raise InputError(f"system is a {type(system).__name__}, but must be text")
        if use_template and self._template is not None:
            turns = [("system", system), ("user", prompt)]
            return self.encode_chat(
                [{"role": role, "content": text} for role, text in turns if text is not None]
            )
        if system is not None:
            raise InputError("a system message needs the chat template, and none is in use")
        return self._ids(prompt, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """What the messages and ``variables`` hold stays text, even if it spells a control token."""
        # The variables pass as a first message, to be masked like the others.
        return self._control_tokens.encode(
            [{"role": "variables", "content": variables or {}}, *messages],
            lambda own: self._render(own[1:], own[0]["content"]),
            # A template writes its own start token.
            self.encode_continuation,
        )

    def encode_continuation(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=False)

    def description(self) -> str:
        return str(self._tokenizer.to_str())

    def knows(self, marker: str) -> bool:
        """Whether the chat template or the added tokens spell it."""
        return marker in (self._template or "") or marker in self._added

    def decode(self, tokens: list[int], shown: Collection[str] = ()) -> str:
        """Leaves out special tokens, except those that are ``shown``."""
        kept = [token for token in tokens if token not in self._special or self._special[token] in shown]
        return str(self._tokenizer.decode(kept, skip_special_tokens=False))

    def require_template(self) -> jinja2.Template:
        if self._compiled is None:
            raise InputError(f"{self._folder} has no chat template, which a conversation needs")
        return self._compiled

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode("the prompt", text)
        self._refuse_far_too_long(text)
        return self._encoded(text, add_special_tokens)

    def _refuse_far_too_long(self, text: str) -> None:
        length = 16 * self._context
        while 0 < length < len(text):
            # Cutting a text changes only its last few tokens.
            if (count := len(self._encoded(text[:length], False))) > 2 * self._context:
                raise InputError(
                    f"the prompt has over {count} tokens, but the model's context holds {self._context}"
                )
            length *= 2

    def _encoded(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # as above
            raise InputError(f"the tokenizer of {self._folder} failed: {error}") from None

    @cached_property
    def _template(self) -> str | None:
        if (path := self._folder / "chat_template.jinja").is_file():
            return read_text(path, _MAX_TEMPLATE_BYTES)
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
        try:
            return None if self._template is None else compile_template(self._template)
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise InputError(f"the chat template of {self._folder} failed: {error}") from None

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._tokenizer, self._template or "")

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        template = self.require_template()
        given = {"tools": None, "documents": None, **(variables or {}), **self._named_tokens}
        try:
            return render(template, given | {"messages": messages, "add_generation_prompt": True})
        except MemoryError:
            for message in messages:
                self._refuse_far_too_long(str(message.get("content")))
            raise InputError(f"there is no memory left for the chat template of {self._folder}") from None
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template of {self._folder} failed: {error}") from None
