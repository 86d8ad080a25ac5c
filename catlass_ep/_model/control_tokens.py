"""Keeps the text of messages from becoming control tokens, such as the one that ends a turn.

A template may trim, join or repeat the messages, so its output does not show which text came from where.
It is therefore also rendered with masked messages, in which no control token can begin. The control tokens
in that output are the template's own.
"""

import itertools
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from catlass_ep._base.errors import InputError
from catlass_ep._model.messages import Message

# Some tokenizers do not mark these as special, although a template builds them from a role's name.
_BARRED = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].*>")
_PRIVATE_USE = range(0xF0000, 0x10FFFE)


class ControlTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._ids = {
            token.content: id_
            for id_, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or _is_markup(token.content, template)
        }
        self._id_set = set(self._ids.values())
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # No message can know these names.
        secret = uuid.uuid4().hex
        self._aliases = {text: f"<{secret}:{id_}>" for text, id_ in self._ids.items()}

    def encode(
        self,
        messages: Sequence[Message],
        render: Callable[[Sequence[Message]], str],
        encode: Callable[[str], list[int]],
    ) -> list[int]:
        """The ids of the rendered messages, whose only control tokens are those that the template wrote."""
        rendered = render(messages)
        ids = encode(rendered)
        masks = self._masks(rendered)
        masked = render([_masked_message(message, masks) for message in messages])
        own = [self._ids[text] for text in self._pattern.findall(masked)]
        if [id_ for id_ in ids if id_ in self._id_set] == own:
            return ids
        aliased = self._pattern.sub(lambda found: self._aliases[found[0]], masked)
        return self._encode_aliased(aliased.translate({mask: code for code, mask in masks.items()}))

    def _masks(self, rendered: str) -> dict[int, int]:
        """An unused character for each one that starts a control token."""
        starts, used = sorted({ord(text[0]) for text in self._ids}), set(rendered)
        free = list(itertools.islice((code for code in _PRIVATE_USE if chr(code) not in used), len(starts)))
        if len(free) < len(starts):
            raise InputError("the messages hold every private-use character, so they are no text")
        return dict(zip(starts, free, strict=True))

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows the control tokens by their aliases alone, and the real id of each."""
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            if alias := self._aliases.get(token["content"]):
                token.update(content=alias, normalized=False, single_word=False)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        real_ids = {token["content"]: token["id"] for token in description["added_tokens"]}
        added = tokenizer.get_added_tokens_decoder()
        return tokenizer, {id_: real_ids[token.content] for id_, token in added.items()}

    def _encode_aliased(self, text: str) -> list[int]:
        tokenizer, real_ids = self._aliased
        unknown, ids = getattr(tokenizer.model, "unk_token", None), []
        encoding = tokenizer.encode(text, add_special_tokens=False)
        for id_, token in zip(encoding.ids, encoding.tokens, strict=True):
            if id_ not in real_ids and token in self._ids and token != unknown:
                # The vocabulary itself may hold a control token as a word. It is then spelled out.
                ids += [piece.id for letter in token for piece in tokenizer.model.tokenize(letter)]
            else:
                ids.append(real_ids.get(id_, id_))
        return ids


def _is_markup(text: str, template: str) -> bool:
    """Added tokens may also be ordinary words, or runs of white space."""
    return bool(_BARRED.fullmatch(text) or (re.search(r"[^\w\s]", text) and text in template))


def _masked_message(message: Message, masks: Mapping[int, int]) -> Message:
    masked = {key: _masked(value, masks) for key, value in message.items()}
    # A template chooses or builds control tokens by the role.
    return masked | {"role": message["role"]} if message["role"].isidentifier() else masked


def _masked(value: Any, masks: Mapping[int, int]) -> Any:
    if isinstance(value, str):
        return value.translate(masks)
    if isinstance(value, Mapping):
        return {
            key if str(key).isidentifier() else _masked(key, masks): _masked(item, masks)
            for key, item in value.items()
        }
    return [_masked(item, masks) for item in value] if isinstance(value, list | tuple) else value
