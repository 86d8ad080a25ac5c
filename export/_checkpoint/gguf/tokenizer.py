"""Builds the tokenizer that a GGUF file describes."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.resolving import wrap_tokenizer
from catlass_ep.export._families.fields import ConfigFields

_SPACE = "▁"
_LONGEST_PIECE = 512  # SentencePiece trains none longer
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(letters: str, digits: int) -> str:
    others = rf"[^\s{letters}\p{{N}}]"
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?{others}+[\r\n]*|{_BLANKS}"


def _by_case(ending: str, digits: int) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


# How a byte-level tokenizer cuts text into words. The file gives only a name. None is GPT-2's way.
_WORDS = {
    **dict.fromkeys(["gpt-2", "olmo", "smollm", "starcoder", "refact"]),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "falcon3", "lfm2", "dbrx", "smaug-bpe"], _by_letters(r"\p{L}", 3)
    ),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _by_letters(r"\p{L}", 1)),
    "qwen35": _by_letters(r"\p{L}\p{M}", 1),
    **dict.fromkeys(["tekken", "pixtral"], _by_case("", 1)),
    "gpt-4o": _by_case(f"{_ENDINGS}?", 3),
}
_SINGLE_DIGITS = ("smollm", "starcoder", "refact")
# These start a text with a token by default. They and gpt-4o take a word that is a token without merging.
_STARTED = ("llama-bpe", "llama3", "falcon3", "lfm2", "tekken", "pixtral")
# A file names one token as the end, but a model may end its turn with any of these.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>"),
)


class Vocabulary:
    def __init__(self, where: str, settings: Mapping[str, Any]) -> None:
        own = {key.removeprefix("tokenizer.").removeprefix("ggml."): x for key, x in settings.items()}
        self._fields = fields = ConfigFields(f"the tokenizer of {where}", own)
        self._architecture = settings["general.architecture"]
        self._model = fields.choice("model", ("gpt2", "llama", "gemma4"))
        self._tokens: list[str] = self._list("tokens", str)
        self._types = self._list("token_type", int, len(self._tokens))
        # If a text comes twice, its first id wins.
        self._ids = {token: id_ for id_, token in reversed(list(enumerate(self._tokens)))}

    def _list(self, key: str, kind: type, count: int | None = None) -> list[Any]:
        values = self._fields.get(key, list)
        if count not in (None, len(values)) or not all(isinstance(value, kind) for value in values):
            raise InputError(f"{key} in {self._fields.where} must list a {kind.__name__} for each token")
        return values

    def _id(self, name: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2}.get(name, -1) if self._model == "llama" else -1
        id_ = self._fields.get(f"{name}_token_id", int, usual)
        return id_ if 0 <= id_ < len(self._tokens) else None

    def generation_config(self) -> dict[str, Any]:
        # For gpt-oss, <|end|> closes one message of several.
        texts = (text for text in _ENDS if text != "<|end|>" or "<|return|>" not in self._ids)
        ends = [*map(self._id, ("eos", "eot", "eom")), *map(self._ids.get, texts)]
        return {
            "bos_token_id": self._id("bos"),
            "eos_token_id": list(dict.fromkeys(id_ for id_ in ends if id_ is not None)),
            "pad_token_id": self._id("padding"),
        }

    def tokenizer(self) -> Any:
        """One of transformers."""
        fields, ids = self._fields, {name: self._id(name) for name in ("bos", "eos", "unknown", "padding")}
        words = fields.choice("pre", _WORDS) if self._model == "gpt2" else ""
        try:
            built = self._byte_level(words) if words else self._sentencepiece()
        except InputError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{fields.where} is not valid: {error}") from None
        built.add_tokens([self._added(token, kind) for token, kind in self._added_tokens()])
        first = ids["bos"] if fields.flag("add_bos_token", words in ("", *_STARTED)) else None
        if first is not None:
            built.post_processor = processors.TemplateProcessing(
                single="start $A",
                special_tokens=[{"id": "start", "ids": [first], "tokens": [self._tokens[first]]}],
            )
        named = {f"{name[:3]}_token": self._tokens[id_] for name, id_ in ids.items() if id_ is not None}
        return wrap_tokenizer(
            fields.where, built, chat_template=fields.get("chat_template", str, "") or None, **named
        )

    def _added_tokens(self) -> list[tuple[str, int]]:
        kinds = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        return [(token, kind) for token, kind in zip(self._tokens, self._types, strict=True) if kind in kinds]

    def _added(self, token: str, kind: int) -> AddedToken:
        # Phi-3's markers of turns swallow the blanks after them.
        strips = (self._architecture, self._model) == ("phi3", "llama")
        strips &= token not in ("<unk>", "<s>", "<|endoftext|>")
        return AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False, rstrip=strips)

    def _listed_merges(self) -> list[tuple[str, str]]:
        """The first part may itself be a space."""
        return [(x[: (cut := x.index(" ", 1))], x[cut + 1 :]) for x in self._list("merges", str)]

    def _byte_level(self, words: str) -> tokenizers.Tokenizer:
        whole_words = words in (*_STARTED, "gpt-4o")
        built = tokenizers.Tokenizer(models.BPE(self._ids, self._listed_merges(), ignore_merges=whole_words))
        pattern = _WORDS[words]
        steps: list[Any] = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
        steps += [pre_tokenizers.Digits(individual_digits=True)] if words in _SINGLE_DIGITS else []
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern))
        built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        if "qwen" in words:
            built.normalizer = normalizers.NFC()
        return built

    def _sentencepiece(self) -> tokenizers.Tokenizer:
        merges = self._merges_by_score() if self._model == "llama" else self._listed_merges()
        unknown = None if (id_ := self._id("unknown")) is None else self._tokens[id_]
        built = tokenizers.Tokenizer(
            models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        has_prefix = self._fields.flag("add_space_prefix", self._model == "llama")
        built.normalizer = normalizers.Sequence(
            [normalizers.Prepend(_SPACE)] * has_prefix + [normalizers.Replace(" ", _SPACE)]
        )
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        built.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * has_prefix)
        return built

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece always joins the two neighbours that make the token of the best score."""
        scores, ids = self._list("scores", float, len(self._tokens)), self._ids
        made = [token for token, id_ in ids.items() if self._types[id_] == TokenType.NORMAL]
        return [
            (token[:cut], token[cut:])
            for token in sorted(made, key=lambda token: (-scores[ids[token]], ids[token]))
            for cut in range(1, min(len(token), _LONGEST_PIECE))
            if token[:cut] in ids and token[cut:] in ids
        ]
