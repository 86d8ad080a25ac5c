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

# The name of an optional graph input, whose zeros exclude the prompt's tokens from pooling.
POOLING_MASK = "pooling_mask"


class TextSettings(JsonObject):
    """What an exported encoder's metadata says about tokenizing."""

    longest: Annotated[int, whole_number(1, 2**31 - 1)]  # the most tokens that one input may have
    truncation_side: str = "right"
    token_types: bool = True
    lower_case: bool = False
    prompts: dict[str, str] = Field(default_factory=dict)  # each prompt's text, by its name
    prefix: str = ""  # the default prompt


class EncoderInput(NamedTuple):
    """The tokens of one text or of a pair of texts, with the special tokens such as [CLS] and [SEP]."""

    ids: Array
    type_ids: Array
    prompt_length: int  # how many of the first tokens belong to the prompt
    is_truncated: bool


class Prompt(NamedTuple):
    """A model's fixed prefix for texts, such as "query: ". Unlike a text, it may contain special tokens."""

    head: list[int]  # the prompt's tokens up to and including its last special token
    tail: str  # the rest, which is tokenized together with the user's text
    length: int  # in tokens, counting the model's start token


class _Slot(NamedTuple):
    """One element of an input's layout, such as [CLS] A [SEP] B [SEP]: a special token, or a whole text."""

    text: int | None  # 0 or 1 for the first or second text, and None for a special token
    token: int
    type_id: int


class EncoderTexts:
    def __init__(self, folder: Path, settings: TextSettings) -> None:
        self.max_tokens = settings.longest
        self._settings = settings
        self._tokenizer = tokenizer = read_tokenizer(folder)
        if settings.lower_case:
            existing = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
        self._layouts = {count: self._layout(count, folder) for count in (1, 2)}
        self._prompts = {name: self._parse_prompt(text) for name, text in settings.prompts.items()}
        self._default_prompt = self._parse_prompt(settings.prefix)
        # Despite its name, this flag makes the tokenizer treat a "[SEP]" in a text as ordinary characters.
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
        """The tokens of the prompt and the text, without the special tokens that ``framed`` adds."""
        if prompt:
            return prompt.head + self.tokens(prompt.tail + text)
        # Unlike encode, the batch call releases the GIL.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def framed(self, texts: Sequence[list[int]], prompt: Prompt) -> EncoderInput:
        """Truncates the tokens of one or two texts, and adds the special ones.

        We truncate here because the tokenizer's truncation is slow for long pairs: it keeps all the overflow
        of both texts, and builds every combination of the two.
        """
        layout = self._layouts[len(texts)]
        lengths = [len(text) for text in texts]
        room = max(self.max_tokens - sum(slot.text is None for slot in layout), 0)
        kept = [
            text[len(text) - count :] if self._settings.truncation_side == "left" else text[:count]
            for text, count in zip(texts, _kept_lengths(lengths, room), strict=True)
        ]
        runs = [[slot.token] if slot.text is None else kept[slot.text] for slot in layout]
        ids = np.array([token for run in runs for token in run], np.int64)
        types = [slot.type_id if self._settings.token_types else 0 for slot in layout]
        type_ids = np.repeat(types, [len(run) for run in runs])
        return EncoderInput(ids, type_ids, prompt.length, is_truncated=sum(lengths) > room)

    def _layout(self, count: int, folder: Path) -> list[_Slot]:
        """Finds the layout for one text or for two, by encoding that many sample texts."""
        sample = self._tokenizer.encode("a", "a" if count == 2 else None)
        slots: list[_Slot] = []
        for slot in map(_Slot, sample.sequence_ids, sample.ids, sample.type_ids):
            if slot.text is None or all(slot.text != earlier.text for earlier in slots):
                slots.append(slot)
        if sum(slot.text is not None for slot in slots) != count:
            raise InputError(f"the tokenizer of {folder} gives no token for the text 'a'")
        return slots

    def _parse_prompt(self, prompt: str) -> Prompt:
        if not prompt:
            return Prompt([], "", 0)
        added = self._tokenizer.get_added_tokens_decoder()
        special = {id_: token.content for id_, token in added.items() if token.special}
        framed = self._tokenizer.encode(prompt).ids
        has_end_token = bool(framed) and framed[-1] in special
        length = len(framed) - 1 if has_end_token else len(framed)
        bare = self._tokenizer.encode(prompt, add_special_tokens=False)
        for index, id_ in reversed(list(enumerate(bare.ids))):
            start, end = bare.offsets[index]
            # Compare the text too, because an unknown word becomes [UNK], which is also a special token.
            if id_ in special and special[id_] in prompt[start:end]:
                return Prompt(bare.ids[: index + 1], prompt[end:], length)
        return Prompt([], prompt, length)


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps. The longer text is cut first, as by transformers' longest_first."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
