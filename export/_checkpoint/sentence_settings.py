"""What sentence-transformers does around an encoder, by the files that it keeps beside the checkpoint."""

from dataclasses import dataclass
from typing import Any

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.files import read_json, read_json_list
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._families.fields import ConfigFields

_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_STEPS = ["Transformer", "Pooling", "Normalize"]


@dataclass(frozen=True)
class SentenceSettings:
    pooling: str
    normalize: bool
    sigmoid: bool  # of a score
    longest: int  # in tokens, or 0
    prefix: str
    lower_case: bool


def sentence_settings(checkpoint: Checkpoint) -> SentenceSettings:
    """Without its files, that library takes the mean of the tokens, and the sigmoid of a score."""
    location = checkpoint.location()
    listing = location and location.find("modules.json")
    if location and not listing:
        location.check_absent("modules.json")
    modules = [ConfigFields(str(listing), entry) for entry in read_json_list(listing)] if listing else []
    steps = [module.get("type", str).rpartition(".")[2] for module in modules]
    if steps != _STEPS[: len(steps)]:
        raise InputError(f"{listing} has the steps {steps}, but only {_STEPS} are implemented")

    def settings(file: str) -> ConfigFields:
        path = location.find(file) if location and listing else None
        return ConfigFields(f"{file} of {checkpoint.name}", read_json(path) if path else {})

    model, whole = settings("sentence_bert_config.json"), settings("config_sentence_transformers.json")
    prefix = str(whole.section("prompts").get(whole.get("default_prompt_name", str, ""), str, ""))
    return SentenceSettings(
        pooling=_pooling(location, modules[1], prefix) if location and steps[1:] else "mean",
        normalize="Normalize" in steps,
        sigmoid=_has_sigmoid(whole, ConfigFields(f"the config of {checkpoint.name}", checkpoint.config)),
        longest=model.count_or_zero("max_seq_length"),
        prefix=prefix,
        lower_case=model.flag("do_lower_case"),
    )


def _pooling(location: Location, module: ConfigFields, prefix: str) -> str:
    content = read_json(path := location.need(f"{module.get('path', str)}/config.json"))
    ConfigFields(str(path), content).require({"include_prompt": True} if prefix else {})
    flags = (key.removeprefix("pooling_mode_") for key in content if key.startswith("pooling_mode_"))
    modes: Any = content.get("pooling_mode") or [
        _POOLINGS.get(flag, flag) for flag in flags if content[f"pooling_mode_{flag}"]
    ]
    mode = modes if isinstance(modes, str) else " and ".join(map(str, modes))
    return check_choice(f"the pooling in {path}", mode, list(_POOLINGS.values()))


def _has_sigmoid(whole: ConfigFields, config: ConfigFields) -> bool:
    """Three versions of the library name a score's activation in three places."""
    name = (
        whole.get("activation_fn", str, "")
        or config.section("sentence_transformers").get("activation_fn", str, "")
        or config.get("sbert_ce_default_activation_function", str, "Sigmoid")
    )
    what = f"the activation of the scores in {config.where}"
    return check_choice(what, name.rpartition(".")[2], ("Sigmoid", "Identity")) == "Sigmoid"
