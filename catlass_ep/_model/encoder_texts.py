"""Turns texts into an encoder's tokens, as sentence-transformers does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field
from tokenizers import normalizers

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.validation import JsonObject, whole_number
from catlass_ep._model.tokenizer_files import read_tokenizer

# The input of a graph that leaves the prompt's tokens out of its pooling.
POOLING_MASK = "pooling_mask"


class TextSettings(JsonObject):
    """What an exported encoder's metadata says about tokenizing."""

    longest: Annotated[int, whole_number(1, 2**31 - 1)]  # in tokens
    truncation_side: str = "right"
    token_types: bool = True
    lower_case: bool = False
    prompts: dict[str, str] = Field(default_factory=dict)  # by name
    prefix: str = ""  # the default prompt


class EncoderInput(NamedTuple):
    """One text, or one pair of texts, between the model's special tokens."""

    ids: Array
    type_ids: Array
    prompt_length: int  # so many of the first tokens belong to the prompt
    is_truncated: bool


class Prompt(NamedTuple):
    """The model's text in front of a user's. Unlike a user's text, it may spell special tokens."""

    head: list[int]  # the tokens up to its last special one
    tail: str  # the rest, which is tokenized together with the user's text
    length: int  # in tokens, with the model's start token


class _Slot(NamedTuple):
    """A place in the model's input, for either a special token or all tokens of a text."""

    text: int | None  # which text of the pair
    token: int
    type_id: int


class EncoderTexts:
    def __init__(self, folder: Path, settings: TextSettings) -> None:
        self.max_tokens = settings.longest
        self._keeps_end = settings.truncation_side == "left"
        self._has_types = settings.token_types
        self._tokenizer = tokenizer = read_tokenizer(folder)
        if settings.lower_case:
            later = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *later])
        self._layouts = {count: self._layout(count, folder) for count in (1, 2)}
        self._prompts = {name: self._split(text) for name, text in settings.prompts.items()}
        self._default_prompt = self._split(settings.prefix)
        # Despite the name, this keeps a text that spells [SEP] from becoming that token.
        tokenizer.encode_special_tokens = True

    def prompt(self, name: str | None = None) -> Prompt:
        if name is None:
            return self._default_prompt
        if not self._prompts:
            raise InputError(f"prompt_name is {name!r}, but the model has no prompts")
        return self._prompts[check_choice("prompt_name", name, list(self._prompts))]

    def single(self, text: str, prompt: Prompt) -> EncoderInput:
        return self.framed([self.tokens(text, prompt)], prompt)

    def tokens(self, text: str, prompt: Prompt | None = None) -> list[int]:
        """Without the special tokens around a text."""
        if prompt:
            return prompt.head + self.tokens(prompt.tail + text)
        # Unlike encode, the batch call releases the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def framed(self, texts: Sequence[list[int]], prompt: Prompt) -> EncoderInput:
        """Truncates the tokens of one or two texts, and adds the special ones.

        The tokenizer's own truncation keeps every piece that it cuts off, and pairs each with all others.
        """
        layout = self._layouts[len(texts)]
        lengths = [len(text) for text in texts]
        room = max(self.max_tokens - sum(slot.text is None for slot in layout), 0)
        kept = [
            text[len(text) - count :] if self._keeps_end else text[:count]
            for text, count in zip(texts, _kept_lengths(lengths, room), strict=True)
        ]
        runs = [[slot.token] if slot.text is None else kept[slot.text] for slot in layout]
        ids = np.array([token for run in runs for token in run], np.int64)
        types = [slot.type_id if self._has_types else 0 for slot in layout]
        type_ids = np.repeat(types, [len(run) for run in runs])
        return EncoderInput(ids, type_ids, prompt.length, is_truncated=sum(lengths) > room)

    def _layout(self, count: int, folder: Path) -> list[_Slot]:
        """Learnt from what the tokenizer makes of ``count`` sample texts."""
        sample = self._tokenizer.encode("a", "a" if count == 2 else None)
        slots: list[_Slot] = []
        for slot in map(_Slot, sample.sequence_ids, sample.ids, sample.type_ids):
            if slot.text is None or all(slot.text != earlier.text for earlier in slots):
                slots.append(slot)
        if sum(slot.text is not None for slot in slots) != count:
            raise InputError(f"the tokenizer of {folder} gives no token for the text 'a'")
        return slots

    def _split(self, prompt: str) -> Prompt:
        if not prompt:
            return Prompt([], "", 0)
        added = self._tokenizer.get_added_tokens_decoder()
        special = {id_: token.content for id_, token in added.items() if token.special}
        framed = self._tokenizer.encode(prompt).ids
        length = len(framed) - any(id_ in special for id_ in framed[-1:])
        bare = self._tokenizer.encode(prompt, add_special_tokens=False)
        for place, (id_, (start, end)) in reversed(list(enumerate(zip(bare.ids, bare.offsets, strict=True)))):
            # The token for unknown words is special too, but the prompt does not spell it.
            if id_ in special and special[id_] in prompt[start:end]:
                return Prompt(bare.ids[: place + 1], prompt[end:], length)
        return Prompt([], prompt, length)


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair loses tokens first, as in transformers' ``longest_first``."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
