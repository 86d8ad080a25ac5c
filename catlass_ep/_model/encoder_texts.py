"""Turns texts into an encoder's tokens, as sentence-transformers does."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field
from tokenizers import normalizers

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.validation import JsonObject, whole_number
from catlass_ep._model.tokenizer import check_unicode
from catlass_ep._model.tokenizer_files import read_tokenizer

# The name of an optional graph input, whose zeros exclude the prompt's tokens from pooling.
POOLING_MASK = "pooling_mask"
# The placeholders in a template.
PROMPT = "{prompt}"
TEXT = "{text}"
QUERY = "{query}"
DOCUMENT = "{document}"
# The names under which models save their prompts for the two sides of a search.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class TextTemplate(JsonObject):
    """A model's whole input, with placeholders for a text, or for a query and a document."""

    plain: str
    with_prompt: str  # it also has a placeholder for the prompt, before the others


class TextSettings(JsonObject):
    """What an exported encoder's metadata says about tokenizing."""

    longest: Annotated[int, whole_number(1, 2**31 - 1)]  # the most tokens that one input may have
    truncation_side: str = "right"
    token_types: bool = True
    lower_case: bool = False
    prompts: dict[str, str] = Field(default_factory=dict)  # each prompt's text, by its name
    prefix: str = ""  # the default prompt
    template: TextTemplate | None = None  # in place of the special tokens that the tokenizer adds


class EncoderInput(NamedTuple):
    """The tokens of one text or of a pair of texts, with the special tokens such as [CLS] and [SEP]."""

    ids: Array
    type_ids: Array
    prompt_length: int  # how many of the first tokens belong to the prompt
    is_truncated: bool


class Truncation(NamedTuple):
    """Changes to how the model cuts an input that is too long."""

    longest: int | None = None  # fewer tokens than the model allows
    side: Literal["left", "right"] | None = None  # the end of a text that is dropped
    document_tokens: int | None = None  # so many of a document's first tokens are kept, in any case


class _Wrapping(NamedTuple):
    """The fixed text around one of the user's texts.

    ``lead`` and ``trail`` touch that text, and are tokenized together with it.
    """

    head: Sequence[int] = ()
    lead: str = ""
    trail: str = ""
    tail: Sequence[int] = ()
    # The tokens on each side that truncation must not drop.
    kept_start: Sequence[int] = ()
    kept_end: Sequence[int] = ()


class Prompt(NamedTuple):
    """What the model puts around its texts, such as "query: ". Unlike a text, it may have special tokens."""

    first: _Wrapping = _Wrapping()
    second: _Wrapping = _Wrapping()
    length: int = 0  # the tokens that a pooling may skip, counting the model's start token


class _Slot(NamedTuple):
    """One element of an input's layout, such as [CLS] A [SEP] B [SEP]: a special token, or a whole text."""

    text: int | None  # 0 or 1 for the first or second text, and None for a special token
    token: int = 0
    type_id: int = 0


# Fixed text, cut at its special tokens. It starts and ends with a string, which may be empty.
_Pieces = list[str | int]
_MODELS_OWN = Truncation()


class EncoderTexts:
    def __init__(self, folder: Path, settings: TextSettings) -> None:
        self.max_tokens = settings.longest
        self.prompt_names = list(settings.prompts)
        self._settings = settings
        self.tokenizer = tokenizer = read_tokenizer(folder)
        if settings.lower_case:
            existing = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *existing])
        added = tokenizer.get_added_tokens_decoder()
        self._special = {id_: token.content for id_, token in added.items() if token.special}
        self._layouts = {count: self._layout(count, folder) for count in (1, 2)}
        self._prompts = {name: self._saved_prompt(text) for name, text in settings.prompts.items()}
        self._default_prompt = self._saved_prompt(settings.prefix)
        self._no_prompt = self._saved_prompt("")
        self._prompted_template = self._template_pieces(PROMPT) if settings.template else []
        # Despite its name, this flag makes the tokenizer treat a "[SEP]" in a text as ordinary characters.
        tokenizer.encode_special_tokens = True

    def prompt(self, name: str | None = None, text: str | None = None) -> Prompt:
        """One of the model's prompts, the user's own ``text``, or with neither the model's default."""
        if text is not None:
            if name is not None:
                raise InputError("give either prompt or prompt_name, not both")
            return self._users_prompt(text)
        if name is None:
            return self._default_prompt
        if not self._prompts:
            raise InputError(f"prompt_name is {name!r}, but the model has no prompts")
        return self._prompts[check_choice("prompt_name", name, self.prompt_names)]

    def search_prompt(self, side: Literal["query", "document"]) -> Prompt:
        """The model's prompt for that side of a search. Many models need none."""
        names = [name for name in _PROMPT_NAMES[side] if self._settings.prompts.get(name)]
        return self._prompts[names[0]] if names else self._no_prompt

    def single(self, text: str, prompt: Prompt, truncation: Truncation = _MODELS_OWN) -> EncoderInput:
        return self._framed([self._wrapped(text, prompt.first)], prompt, truncation)

    def pairs(
        self, query: str, documents: Iterable[str], prompt: Prompt, truncation: Truncation = _MODELS_OWN
    ) -> Iterator[EncoderInput]:
        first = self._wrapped(query, prompt.first)
        wrapping = prompt.second
        for document in documents:
            second = self._wrapped(document, wrapping)
            if truncation.document_tokens:
                fixed = len(wrapping.kept_start) + len(wrapping.kept_end)
                second = _cut(second, fixed + truncation.document_tokens, wrapping, "right")
            yield self._framed([first, second], prompt, truncation)

    def _tokens(self, text: str) -> list[int]:
        # Unlike encode, the batch call releases the GIL.
        return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def _wrapped(self, text: str, wrapping: _Wrapping) -> list[int]:
        return [*wrapping.head, *self._tokens(wrapping.lead + text + wrapping.trail), *wrapping.tail]

    def _framed(self, texts: Sequence[list[int]], prompt: Prompt, truncation: Truncation) -> EncoderInput:
        """Truncates the tokens of one or two texts, and adds the special ones.

        We truncate here because the tokenizer's truncation is slow for long pairs: it keeps all the overflow
        of both texts, and builds every combination of the two.
        """
        layout = self._layouts[len(texts)]
        wrappings = [prompt.first, prompt.second][: len(texts)]
        longest = min(truncation.longest or self.max_tokens, self.max_tokens)
        fixed = [len(wrapping.kept_start) + len(wrapping.kept_end) for wrapping in wrappings]
        room = longest - sum(fixed) - sum(slot.text is None for slot in layout)
        lengths = [max(len(text) - count, 0) for text, count in zip(texts, fixed, strict=True)]
        is_truncated = sum(lengths) > room
        if is_truncated:
            if room < len(texts):
                raise InputError(
                    f"{longest} tokens leave no room for a text; the model adds {longest - room}"
                )
            side = truncation.side or self._settings.truncation_side
            counts = _kept_lengths(lengths, room)
            texts = [_cut(texts[i], fixed[i] + counts[i], wrappings[i], side) for i in range(len(texts))]
        runs = [[slot.token] if slot.text is None else texts[slot.text] for slot in layout]
        ids = np.array([token for run in runs for token in run], np.int64)
        types = [slot.type_id if self._settings.token_types else 0 for slot in layout]
        type_ids = np.repeat(types, [len(run) for run in runs])
        return EncoderInput(ids, type_ids, prompt.length, is_truncated)

    def _layout(self, count: int, folder: Path) -> list[_Slot]:
        """Finds the layout for one text or for two, by encoding that many sample texts."""
        if self._settings.template:
            return [_Slot(index) for index in range(count)]
        sample = self.tokenizer.encode("a", "a" if count == 2 else None)
        slots: list[_Slot] = []
        for slot in map(_Slot, sample.sequence_ids, sample.ids, sample.type_ids):
            if slot.text is None or all(slot.text != earlier.text for earlier in slots):
                slots.append(slot)
        if sum(slot.text is not None for slot in slots) != count:
            raise InputError(f"the tokenizer of {folder} gives no token for the text 'a'")
        return slots

    def _saved_prompt(self, text: str) -> Prompt:
        if self._settings.template:
            return self._from_template(self._template_pieces(text))
        return self._prefix(text, self._pieces(text))

    def _users_prompt(self, text: str) -> Prompt:
        """Unlike in a saved prompt, the spelling of a special token stays text."""
        if not isinstance(text, str):
            raise InputError(f"prompt is a {type(text).__name__}, but must be a string")
        check_unicode("the prompt", text)
        if not text:
            return self._no_prompt
        if not self._settings.template:
            return self._prefix(text, [text])
        before, *others = self._prompted_template
        before = [x.replace(PROMPT, text) if isinstance(x, str) else x for x in before]
        return self._from_template([before, *others])

    def _prefix(self, text: str, pieces: _Pieces) -> Prompt:
        if not text:
            return Prompt()
        framed = self.tokenizer.encode(text).ids
        has_end_token = bool(framed) and framed[-1] in self._special
        length = len(framed) - 1 if has_end_token else len(framed)
        return Prompt(_Wrapping(head=self._ids(pieces[:-1]), lead=str(pieces[-1])), length=length)

    def _template_pieces(self, prompt: str) -> list[_Pieces]:
        """The template's text before and after each of the user's texts."""
        template = self._settings.template
        assert template is not None
        whole = template.with_prompt if prompt else template.plain
        before, _, after = whole.partition(QUERY if QUERY in whole else TEXT)
        stretches = [before.replace(PROMPT, prompt), after]
        between, has_document, end = after.partition(DOCUMENT)
        if has_document:
            # Tokenizers join a space to the word after it, so any spaces go with the document.
            closing = between.rstrip(" ")
            stretches[1:] = [closing, between[len(closing) :], end]
        return [self._pieces(stretch) for stretch in stretches]

    def _from_template(self, stretches: list[_Pieces]) -> Prompt:
        wrappings = [
            _Wrapping(
                head=self._ids(before[:-1]),
                lead=str(before[-1]),
                trail=str(after[0]),
                tail=self._ids(after[1:]),
                kept_start=self._ids([*before[:-1], str(before[-1]).rstrip(" ")]),
                kept_end=self._ids(after),
            )
            for before, after in zip(stretches[::2], stretches[1::2], strict=True)
        ]
        return Prompt(wrappings[0], wrappings[1] if len(wrappings) > 1 else _Wrapping())

    def _pieces(self, text: str) -> _Pieces:
        """Works only while the constructor runs, since the tokenizer then stops finding special tokens."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        pieces: _Pieces = []
        done = 0
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # Compare the text too, because an unknown word becomes [UNK], which is also a special token.
            if id_ in self._special and self._special[id_] in text[start:end]:
                pieces += [text[done:start], id_]
                done = end
        return [*pieces, text[done:]]

    def _ids(self, pieces: _Pieces) -> list[int]:
        return [id_ for x in pieces for id_ in (self._tokens(x) if isinstance(x, str) else [x])]


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    """How many tokens each text keeps. The longer text is cut first, as by transformers' longest_first."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _cut(tokens: list[int], count: int, wrapping: _Wrapping, side: str) -> list[int]:
    """Drops all but ``count`` tokens, from that side of the text within the wrapping."""
    if len(tokens) <= count:
        return tokens
    if side == "left":
        return [*wrapping.kept_start, *tokens[len(tokens) - count + len(wrapping.kept_start) :]]
    return [*tokens[: count - len(wrapping.kept_end)], *wrapping.kept_end]
