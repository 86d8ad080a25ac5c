"""Keeps the text of messages from becoming control tokens, such as the one that ends a turn.

A template may trim, join or repeat the messages, so its output does not show which text came from where.
It is therefore also rendered with masked messages, which can spell no control token. The control tokens
in that output are the template's own.
"""

import itertools
import json
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from catlass_ep._base.errors import InputError
from catlass_ep._model.messages import Conversation, Message
from catlass_ep._model.templates.template import ChatTemplate

# Some tokenizers do not mark these as special, although a template builds them from a role's name.
_IN_VERTICAL_BARS = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].*>")
_PUNCTUATION = re.compile(r"[^\w\s]")
# Rare Chinese characters have no case, and neither JSON nor Python's repr escapes them.
_MASK_CODES = range(0x20000, 0x2A6D7)
_INVISIBLE = "\N{WORD JOINER}"


class ControlTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        # A model's own markers count even if only a rewrite puts them into the history.
        reply = template.reply_format
        markers = reply.calls.markers if reply.calls else []
        markup = template.source + "".join(marker.text for marker in markers)
        self._ids = {
            token.content: id_
            for id_, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or _is_markup(token.content, markup)
        }
        self._id_set = set(self._ids.values())
        self._pattern = _any_of(self._ids)
        pieces = {piece.strip() for marker in template.plain_markers for piece in self._pattern.split(marker)}
        self._plain_markers = {piece for piece in pieces if _PUNCTUATION.search(piece) and len(piece) > 2}
        self._plain_pattern = _any_of(self._plain_markers)
        # No message can know these names.
        secret = uuid.uuid4().hex
        self._aliases = {text: f"<{secret}:{id_}>" for text, id_ in self._ids.items()}

    def encode(self, conversation: Conversation, encode: Callable[[str], list[int]]) -> list[int]:
        """The ids of the prompt, whose only control tokens and markers are those that the template wrote."""
        rendered = self._template.render(conversation)
        ids = encode(rendered)
        masks = self._masks(rendered)
        masked_conversation = _masked_conversation(conversation, masks)
        masked = self._template.render(masked_conversation)
        written = [self._ids[text] for text in self._pattern.findall(masked)]
        has_forged_marker = self._plain_pattern.findall(rendered) != self._plain_pattern.findall(masked)
        if [id_ for id_ in ids if id_ in self._id_set] == written and not has_forged_marker:
            self._template.check(conversation)
            return ids
        self._template.check(masked_conversation)
        aliased = self._pattern.sub(lambda found: self._aliases[found[0]], masked)
        return self._encode_aliased(self._unmasked(aliased, masks))

    def prepare(self) -> None:
        """Does the slow work that the first message with a control token would cause."""
        self._encode_aliased("")

    def _masks(self, rendered: str) -> dict[int, int]:
        """An unused character for the first one of each control token, and for punctuation in each marker."""
        characters = {text[0] for text in self._ids} | {
            _PUNCTUATION.findall(text)[0] for text in self._plain_markers
        }
        used = set(rendered)
        free = list(
            itertools.islice((code for code in _MASK_CODES if chr(code) not in used), len(characters))
        )
        if len(free) < len(characters):
            raise InputError(
                f"the messages hold over {len(_MASK_CODES) - len(characters):,} different characters"
            )
        return dict(zip(sorted(map(ord, characters)), free, strict=True))

    def _unmasked(self, masked: str, masks: Mapping[int, int]) -> str:
        """A plain marker in a message would give the template's own tokens, so it gets a break inside."""

        def broken(found: re.Match[str]) -> str:
            is_the_templates = masked[found.start() : found.end()] == found[0]
            return found[0] if is_the_templates else found[0][0] + _INVISIBLE + found[0][1:]

        return self._plain_pattern.sub(broken, masked.translate({mask: code for code, mask in masks.items()}))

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
        unknown = getattr(tokenizer.model, "unk_token", None)
        encoding = tokenizer.encode_batch([text], add_special_tokens=False)[0]
        ids = []
        for id_, token in zip(encoding.ids, encoding.tokens, strict=True):
            if id_ not in real_ids and token in self._ids and token != unknown:
                # The vocabulary itself may hold a control token as a word. It is then spelled out.
                ids += [piece.id for letter in token for piece in tokenizer.model.tokenize(letter)]
            else:
                ids.append(real_ids.get(id_, id_))
        return ids


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _is_markup(text: str, template: str) -> bool:
    """Added tokens may also be ordinary words, or runs of white space."""
    return bool(_IN_VERTICAL_BARS.fullmatch(text) or (_PUNCTUATION.search(text) and text in template))


def _masked_conversation(conversation: Conversation, masks: Mapping[int, int]) -> Conversation:
    messages = [_masked_message(message, masks) for message in conversation.messages]
    return Conversation(messages, _masked(conversation.tools, masks), _masked(conversation.variables, masks))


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
