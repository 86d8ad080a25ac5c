"""Builds the tokenizer that a GGUF file describes."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.gguf.special_tokens import (
    CONTROL_TEXTS,
    END_TEXTS,
    ENDING_ROLES,
    GAP_MARKERS,
    message_ends,
    plain_texts,
)
from catlass_ep.export._checkpoint.resolving import BareTokenizer
from catlass_ep.export._families.fields import ConfigFields

_SPACE = "▁"
_LONGEST_PIECE = 512  # SentencePiece trains none longer
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(letters: str, digits: int) -> str:
    others = rf"[^\s{letters}\p{{N}}]"
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?{others}+[\r\n]*|{_BLANKS}"


def _by_case(ending: str, digits: int) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# The names that a file gives to its byte-level tokenizer, in groups that cut text into words alike.
_GPT_2 = ("gpt-2", "phi-2", "olmo", "mpt", "gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling")
_SINGLE_DIGITS = ("smollm", "starcoder", "refact", "codeshell", "exaone", "minerva-7b", "mellum2")
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2")
_QWEN_2 = ("qwen2", "deepseek-r1-qwen", "kormo", "megrez", "stablelm2")
_TEKKEN = ("tekken", "pixtral")
_GPT_4O = ("gpt-4o", "llama4", "kanana2")
# None is GPT-2's pattern, which the library has built in.
_WORDS = {
    **dict.fromkeys([*_GPT_2, *_SINGLE_DIGITS]),
    **dict.fromkeys([*_LLAMA_3, "dbrx", "smaug-bpe"], _by_letters(r"\p{L}", 3)),
    **dict.fromkeys(_QWEN_2, _by_letters(r"\p{L}", 1)),
    "qwen35": _by_letters(r"\p{L}\p{M}", 1),
    **dict.fromkeys(_TEKKEN, _by_case("", 1)),
    **dict.fromkeys(_GPT_4O, _by_case(f"{_ENDINGS}?", 3)),
}
# These start a text with a token by default. They and gpt-4o take a word that is a token without merging.
_STARTED = (*_LLAMA_3, *_TEKKEN)
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL)
_ADDED_TYPES = (*_SPECIAL_TYPES, TokenType.USER_DEFINED)
# What llama.cpp makes of a file that gives the name "chatml" in place of a template.
_CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


class Vocabulary:
    def __init__(self, where: str, settings: Mapping[str, Any]) -> None:
        self._settings = {
            key.removeprefix("tokenizer.").removeprefix("ggml."): x for key, x in settings.items()
        }
        self._fields = ConfigFields(f"the tokenizer of {where}", self._settings)
        self._model = self._fields.choice("model", ("gpt2", "llama", "gemma4"))
        self._tokens = [token or f"[EMPTY_{id_}]" for id_, token in enumerate(self._strings("tokens"))]
        # If a text comes twice, its first id wins.
        self._ids = {token: id_ for id_, token in reversed(list(enumerate(self._tokens)))}
        self._types = self._token_types()

    def _strings(self, key: str) -> list[str]:
        values = self._fields.get(key, list)
        if not all(isinstance(value, str) for value in values):
            raise InputError(f"{key} in {self._fields.where} must be a list of strings")
        return values

    def _for_each_token(self, key: str, default: int) -> list[Any]:
        count = len(self._tokens)
        values = self._fields.get(key, list, [default] * count)[:count]
        if len(values) != count or not all(isinstance(value, int | float) for value in values):
            raise InputError(f"{key} in {self._fields.where} must list a number for each token")
        return values

    def _token_types(self) -> list[int]:
        """Older converters wrote some control tokens as normal ones."""
        types = self._for_each_token("token_type", TokenType.NORMAL)
        markers = [self._gap_marker(role) for role in GAP_MARKERS if self._named_id(role) is None]
        for id_ in [*markers, *map(self._ids.get, CONTROL_TEXTS)]:
            if id_ is not None:
                types[id_] = TokenType.CONTROL
        for text in plain_texts(self._ids) & self._ids.keys():
            types[self._ids[text]] = TokenType.NORMAL
        return types

    def _named_id(self, role: str) -> int | None:
        usual = _SENTENCEPIECE_IDS.get(role, -1) if self._model == "llama" else -1
        ids = (self._fields.get(f"{role}_token_id", int, usual), usual)
        return next((id_ for id_ in ids if 0 <= id_ < len(self._tokens)), None)

    def _gap_marker(self, role: str) -> int | None:
        return next((self._ids[text] for text in GAP_MARKERS.get(role, ()) if text in self._ids), None)

    def _id(self, role: str) -> int | None:
        named = self._named_id(role)
        return self._gap_marker(role) if named is None else named

    def generation_config(self) -> dict[str, Any]:
        ends = dict.fromkeys([*map(self._id, ENDING_ROLES), *map(self._ids.get, END_TEXTS)])
        no_ends = plain_texts(self._ids) | message_ends(self._ids)
        return {
            "bos_token_id": self._id("bos"),
            "eos_token_id": [id_ for id_ in ends if id_ is not None and self._tokens[id_] not in no_ends],
            "pad_token_id": self._id("padding"),
            "suppress_tokens": self._fields.token_ids("suppress_tokens"),
        }

    def tokenizer(self) -> BareTokenizer:
        fields = self._fields
        if self._model != "llama":
            fields.require({"metaspace.prepend_scheme": "never"})
        words = fields.choice("pre", _WORDS) if self._model == "gpt2" else ""
        try:
            built = self._byte_level(words) if words else self._sentencepiece()
        except InputError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{fields.where} is not valid: {error}") from None
        built.add_tokens(self._added_tokens())
        built.post_processor = self._framing(starts_by_default=words in ("", *_STARTED))
        return BareTokenizer(built, self._named_tokens(), self._templates(), self._id("eos"))

    def _added_tokens(self) -> list[AddedToken]:
        # Phi-3's markers of turns swallow the blanks after them. llama.cpp goes by the model's name.
        is_phi3 = re.search("phi-?3", self._fields.get("general.name", str, "").lower()) is not None
        named = set(self._named_tokens().values())
        return [
            AddedToken(
                token,
                special=kind in _SPECIAL_TYPES or token in named,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self._tokens, self._types, strict=True)
            if kind in _ADDED_TYPES or token in named
        ]

    def _named_tokens(self) -> dict[str, str]:
        """These become special tokens, so a padding of "!" is not among them."""
        ids = {role: self._id(role) for role in ("bos", "eos", "unknown", "padding")}
        return {
            f"{role[:3]}_token": self._tokens[id_]
            for role, id_ in ids.items()
            if id_ is not None and (role in ("bos", "eos") or self._types[id_] in _SPECIAL_TYPES)
        }

    def _framing(self, starts_by_default: bool) -> processors.TemplateProcessing:
        # Gemma 4 needs its start token, although its first files deny that.
        starts = self._model == "gemma4" or self._fields.flag("add_bos_token", starts_by_default)
        parts = ["bos"] * starts + ["$A"] + ["eos"] * self._fields.flag("add_eos_token")
        special_tokens = []
        for role in (part for part in parts if part != "$A"):
            if (id_ := self._id(role)) is None:
                raise InputError(
                    f"{self._fields.where} adds a token to each text, but has no {role}_token_id"
                )
            special_tokens.append({"id": role, "ids": [id_], "tokens": [self._tokens[id_]]})
        return processors.TemplateProcessing(single=parts, special_tokens=special_tokens)

    def _templates(self) -> dict[str, str]:
        keys = (key for key in self._settings if key.startswith("chat_template."))
        templates = {key.removeprefix("chat_template."): self._fields.get(key, str) for key in keys}
        default = self._fields.get("chat_template", str, "")
        if default in ("", "chatml"):
            default = templates.get("tool_use") or (default and _CHATML)
        return templates | ({"default": default} if default else {})

    def _listed_merges(self) -> list[tuple[str, str]]:
        """The first part may itself be a space."""
        return [(x[: (cut := x.index(" ", 1))], x[cut + 1 :]) for x in self._strings("merges")]

    def _byte_level(self, words: str) -> tokenizers.Tokenizer:
        whole_words = words in (*_STARTED, "gpt-4o")
        built = tokenizers.Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=whole_words))
        pattern = _WORDS[words]
        steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
        steps += [pre_tokenizers.Digits(individual_digits=True)] if words in _SINGLE_DIGITS else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
        built.pre_tokenizer = pre_tokenizers.Sequence(steps)
        built.decoder = decoders.ByteLevel()
        if self._fields.flag("normalizer.nfc", "qwen" in words):
            built.normalizer = normalizers.NFC()
        return built

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        merges = self._merges_by_score() if self._model == "llama" else self._listed_merges()
        unknown = None if (id_ := self._id("unknown")) is None else self._tokens[id_]
        built = tokenizers.Tokenizer(
            models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        has_prefix = self._model == "llama" and self._fields.flag("add_space_prefix", True)
        built.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE)] * has_prefix + [normalizers.Replace(" ", _SPACE)]
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        built.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * has_prefix)
        return built

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece always joins the two neighbours that make the token of the best score."""
        scores = self._for_each_token("scores", 0)
        ids = self._ids
        made = [token for token, id_ in ids.items() if self._types[id_] not in _SPECIAL_TYPES]
        return [
            (token[:cut], token[cut:])
            for token in sorted(made, key=lambda token: (-scores[ids[token]], ids[token]))
            for cut in range(1, min(len(token), _LONGEST_PIECE))
            if token[:cut] in ids and token[cut:] in ids
        ]
