"""The flags of `generate` and `serve` that shape an answer: its chat template, thinking and sampling."""

import argparse
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Any, Self, Union, get_args, get_origin, get_type_hints

from catlass_ep._base.errors import InputError
from catlass_ep._engine.chat import change_defaults
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import Meaning, SamplingParams
from catlass_ep._model.templates.choice import TemplateChoice

# How argparse reads a setting, by its type.
_FORMS: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    tuple: {"action": "append", "metavar": "TEXT"},
    Mapping: {"action": "append", "metavar": "ID=BIAS"},
}
_SHORT_FLAGS = {"max_new_tokens": ["-n"]}


@dataclasses.dataclass(frozen=True)
class AnswerDefaults:
    """The flags as a server holds them, for each time that it opens a model."""

    template: TemplateChoice
    sampling: Mapping[str, Any]

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self:
        return cls(template_choice_of(arguments), sampling_of(arguments))

    def apply_to(self, engine: Engine) -> None:
        engine.tokenizer.choose_template(self.template)
        change_defaults(engine, self.sampling)


def add_answer_arguments(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("answers", description)
    group.add_argument(
        "--chat-template", type=Path, metavar="FILE", help="a template in Jinja, in place of the model's own"
    )
    group.add_argument(
        "--thinking",
        action=argparse.BooleanOptionalAction,
        help="have the model reason before it answers, or not, if its chat template has a switch for that",
    )
    types = get_type_hints(SamplingParams)
    for name, meaning in _settings_with_flags():
        form = _FORMS[_bare_type(types[name])]
        text = f"{meaning}; may be repeated" if form.get("action") == "append" else meaning
        group.add_argument(*_SHORT_FLAGS.get(name, []), _flag(name), help=text, **form)


def template_choice_of(arguments: argparse.Namespace) -> TemplateChoice:
    return TemplateChoice.read(arguments.chat_template, arguments.thinking)


def sampling_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for ``SamplingParams`` that flags have given, checked."""
    values = {name: getattr(arguments, name) for name, _ in _settings_with_flags()}
    settings = {name: value for name, value in values.items() if value is not None}
    if "logit_bias" in settings:
        settings["logit_bias"] = dict(map(_token_bias, settings["logit_bias"]))
    SamplingParams(**settings)
    return settings


def _settings_with_flags() -> Iterator[tuple[str, str]]:
    for field in dataclasses.fields(SamplingParams):
        for annotation in getattr(field.type, "__metadata__", ()):
            if isinstance(annotation, Meaning):
                yield field.name, annotation.text


def _bare_type(annotation: Any) -> Any:
    """int for ``int | None``, and tuple for ``tuple[str, ...]``."""
    if get_origin(annotation) in (Union, UnionType):
        annotation = get_args(annotation)[0]
    return get_origin(annotation) or annotation


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _token_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(f"--logit-bias '{text}' must be a token's id and a number, such as 42=-5") from None
