"""Keeps the text of messages from becoming control tokens, such as the one that ends a turn.

A template may trim, join or repeat the messages, so its output does not show which text came from where.
We therefore render it a second time with *masked* messages, in which the first character of each control
token is replaced by a stand-in. Every control token in that second output was written by the template.
If a message did spell one, the template's tokens are renamed to secret *aliases*, the stand-ins are changed
back, and the result is encoded by a tokenizer that knows control tokens only by their aliases.
"""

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

# Adds the images' text, with its control tokens, to a rendered prompt.
FillIn = Callable[[str], str]

# Tokens like <|user|> count as control tokens, although some tokenizers do not mark them as special.
_IN_VERTICAL_BARS = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].*>")
_PUNCTUATION = re.compile(r"[^\w\s]")
# The stand-ins are rare Chinese characters, which upper(), lower(), JSON and repr all leave unchanged.
_MASK_CODES = range(0x20000, 0x2A6D7)
_INVISIBLE = "\N{WORD JOINER}"


class ControlTokens:
    def __init__(self, tokenizer: tokenizers.Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer
        self._template = template
        # Include the markers of tool calls, which our rewrites may write even if the template does not.
        call_format = template.reply_format.calls
        markers = call_format.markers if call_format else []
        markup = template.source + "".join(marker.text for marker in markers)
        self._ids = {
            token.content: id_
            for id_, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or _is_markup(token.content, markup)
        }
        self._id_set = set(self._ids.values())
        self._pattern = _any_of(self._ids)
        # Plain markers, such as Llama 2's [INST], separate turns without being tokens of their own.
        pieces = {piece.strip() for marker in template.plain_markers for piece in self._pattern.split(marker)}
        self._plain_markers = {piece for piece in pieces if _PUNCTUATION.search(piece) and len(piece) > 2}
        self._plain_pattern = _any_of(self._plain_markers)
        # The aliases are random, so that no message can spell one.
        secret = uuid.uuid4().hex
        self._aliases = {text: f"<{secret}:{id_}>" for text, id_ in self._ids.items()}

    def encode(
        self, conversation: Conversation, encode: Callable[[str], list[int]], fill_in: FillIn | None = None
    ) -> list[int]:
        """Returns the prompt's token ids. Only the template's own text becomes control tokens or markers."""
        rendered = self._template.render(conversation)
        ids = encode(rendered)
        masks = self._masks(rendered)
        masked_conversation = _masked_conversation(conversation, masks)
        masked = self._template.render(masked_conversation)
        template_ids = [self._ids[text] for text in self._pattern.findall(masked)]
        has_forged_token = [id_ for id_ in ids if id_ in self._id_set] != template_ids
        has_forged_marker = self._plain_pattern.findall(rendered) != self._plain_pattern.findall(masked)
        if not (has_forged_token or has_forged_marker):
            self._template.check(conversation)
            return encode(fill_in(rendered)) if fill_in else ids
        self._template.check(masked_conversation)
        masked = fill_in(masked) if fill_in else masked
        aliased = self._pattern.sub(lambda found: self._aliases[found[0]], masked)
        return self._encode_aliased(self._unmasked(aliased, masks))

    def prepare(self) -> None:
        """Builds the tokenizer for aliases now. That is slow, and would otherwise delay some request."""
        self._encode_aliased("")

    def _masks(self, rendered: str) -> dict[int, int]:
        """Maps each control token's first character, and each marker's first punctuation, to a stand-in."""
        characters = {text[0] for text in self._ids}
        characters |= {_PUNCTUATION.findall(text)[0] for text in self._plain_markers}
        used = set(rendered)
        unused = (code for code in _MASK_CODES if chr(code) not in used)
        masks = dict(zip(sorted(map(ord, characters)), unused, strict=False))
        if len(masks) < len(characters):
            most = len(_MASK_CODES) - len(characters)
            raise InputError(f"the messages hold over {most:,} different characters")
        return masks

    def _unmasked(self, masked: str, masks: Mapping[int, int]) -> str:
        """Changes the stand-ins back, and puts an invisible character into each plain marker of a message."""

        def broken(found: re.Match[str]) -> str:
            marker = found[0]
            is_from_template = masked[found.start() : found.end()] == marker
            return marker if is_from_template else marker[0] + _INVISIBLE + marker[1:]

        return self._plain_pattern.sub(broken, masked.translate({mask: code for code, mask in masks.items()}))

    @cached_property
    def _alias_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by their aliases, and the real id of each of them."""
        description = json.loads(self._tokenizer.to_str())
        for token in description["added_tokens"]:
            if alias := self._aliases.get(token["content"]):
                token.update(content=alias, normalized=False, single_word=False)
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        real_ids = {token["content"]: token["id"] for token in description["added_tokens"]}
        added = tokenizer.get_added_tokens_decoder()
        return tokenizer, {id_: real_ids[token.content] for id_, token in added.items()}

    def _encode_aliased(self, text: str) -> list[int]:
        tokenizer, real_ids = self._alias_tokenizer
        unknown = getattr(tokenizer.model, "unk_token", None)
        encoding = tokenizer.encode_batch([text], add_special_tokens=False)[0]
        ids = []
        for id_, token in zip(encoding.ids, encoding.tokens, strict=True):
            if id_ not in real_ids and token in self._ids and token != unknown:
                # The base vocabulary also has this control token as a word, so encode it letter by letter.
                ids += [piece.id for letter in token for piece in tokenizer.model.tokenize(letter)]
            else:
                ids.append(real_ids.get(id_, id_))
        return ids


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _is_markup(text: str, template: str) -> bool:
    """Whether an added token marks structure. Others are ordinary words or runs of white space."""
    return bool(_IN_VERTICAL_BARS.fullmatch(text) or (_PUNCTUATION.search(text) and text in template))


def _masked_conversation(conversation: Conversation, masks: Mapping[int, int]) -> Conversation:
    messages = [_masked_message(message, masks) for message in conversation.messages]
    tools = _masked(conversation.tools, masks)
    variables = _masked(conversation.variables, masks)
    return Conversation(messages, tools, variables, conversation.prefill.translate(masks))


def _masked_message(message: Message, masks: Mapping[int, int]) -> Message:
    masked = {key: _masked(value, masks) for key, value in message.items()}
    # Leave the role unmasked, because templates choose or build their control tokens from it.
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
