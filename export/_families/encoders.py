"""The models that turn a whole text into an embedding, or a pair of texts into a score."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._model.encoder_folder import class_of, has_generating_class
from catlass_ep.export._families.bert import BERTS, BertConfig, read_bert
from catlass_ep.export._families.catalog import ENCODERS, read_config
from catlass_ep.export._families.description import DecoderConfig, EncoderAttentionSettings, ScoreHead
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.modernbert import modernbert, modernbert_head

# Checkpoints of these families of language models may also be encoders.
DECODERS_THAT_ENCODE = ("qwen3", "gemma3_text")
_CLASSIFIER = "ForSequenceClassification"
_CLASS_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining", _CLASSIFIER)


@dataclass(frozen=True)
class EncoderConfig:
    body: BertConfig | DecoderConfig
    head: ScoreHead | None  # that of a checkpoint for sequence classification

    @property
    def is_causal(self) -> bool:
        mixer = self.body.layers[0].mixer if isinstance(self.body, DecoderConfig) else None
        return isinstance(mixer, EncoderAttentionSettings) and mixer.causal


def can_encode(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") in (*ENCODERS, *DECODERS_THAT_ENCODE)


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether the config alone says so. With a language model's class, other files may still make it one."""
    if config.get("model_type") in DECODERS_THAT_ENCODE:
        return class_of(config).endswith(_CLASS_ENDINGS)
    return can_encode(config)


def read_encoder(name: str, config: dict[str, Any]) -> EncoderConfig:
    kind = config["model_type"]
    fields = ConfigFields(f"the config of {name}", config)
    saved_by = class_of(config) or "Model"
    if kind in ENCODERS and (has_generating_class(config) or not saved_by.endswith(_CLASS_ENDINGS)):
        endings = ", ".join(_CLASS_ENDINGS)
        raise InputError(f"{name} is a {saved_by}, but an encoder's class must end in one of {endings}")
    has_head = saved_by.endswith(_CLASSIFIER)
    if has_head:
        check_one_score(name, len(fields.get("id2label", dict)))
    if kind in BERTS:
        return EncoderConfig(read_bert(fields.where, config), BERTS[kind].head if has_head else None)
    if kind == "modernbert":
        return EncoderConfig(modernbert(fields), modernbert_head(fields) if has_head else None)
    head = ScoreHead("lasttoken", "score", classifier_bias=False)
    return EncoderConfig(_without_cache(name, config), head if has_head else None)


def check_one_score(name: str, labels: int) -> None:
    if labels != 1:
        raise InputError(f"{name} sorts texts into {labels} classes, but a reranking model gives one score")


def _without_cache(name: str, config: dict[str, Any]) -> DecoderConfig:
    """A language model's own description, with an encoder's attention."""
    looks_both_ways = config["model_type"] == "gemma3_text" and config.get("use_bidirectional_attention")
    decoder, _ = read_config(name, config | {"architectures": None, "use_bidirectional_attention": False})
    if decoder.long_after:
        raise InputError(f"the config of {name} has the rope_type longrope, which an encoder cannot take")
    for index, attention in enumerate(decoder.attentions):
        settings = EncoderAttentionSettings(**vars(attention), causal=not looks_both_ways)
        if looks_both_ways and settings.window:
            # The config counts both sides of the window.
            settings = replace(settings, window=settings.window // 2 + 1)
        decoder = decoder.with_mixer(settings, [index])
    return replace(decoder, names=replace(decoder.names, roots=("model.", "")))
