"""`serve --adapter`: gives each LoRA adapter a name of its own, on the one copy of its model."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from catlass_ep._adapters import check_adapter, open_adapter
from catlass_ep._base.errors import InputError
from catlass_ep._cli.served_names import Named, named
from catlass_ep._opening import exported
from catlass_ep._serve.loader import ModelsByName, Offer
from catlass_ep._serve.models import LanguageModel


class NamedAdapter(NamedTuple):
    name: str
    model: str  # its model's name, or empty for the only language model
    source: str


def add_adapter_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--adapter",
        action="append",
        default=[],
        metavar="[NAME[@MODEL]=]ADAPTER",
        help="a LoRA adapter's folder or hub id, which clients ask for as the model NAME; with several "
        "language models, MODEL is the name of the one that it is for; may be repeated",
    )


def adapters_of(arguments: argparse.Namespace, models: Sequence[Named]) -> list[NamedAdapter]:
    """Checks all that needs no download."""
    adapters = [_named_adapter(text) for text in arguments.adapter]
    model_names = [model.name for model in models]
    taken = set(model_names)
    for adapter in adapters:
        if adapter.name in taken:
            raise InputError(
                f"the adapter's name '{adapter.name}' is taken; give it another, as --adapter NAME=ADAPTER"
            )
        taken.add(adapter.name)
        if adapter.model and adapter.model not in model_names:
            raise InputError(
                f"the adapter {adapter.name} is for '{adapter.model}', "
                f"but the models are named {', '.join(map(repr, model_names))}"
            )
    return adapters


def with_adapters(
    offers: Sequence[Offer], adapters: Sequence[NamedAdapter], sources: Mapping[str, str]
) -> list[Offer]:
    """``sources`` has each model's source, by its name."""
    language_models = [offer.names[0] for offer in offers if offer.kind is LanguageModel]
    by_model: dict[str, list[NamedAdapter]] = {}
    for adapter in adapters:
        by_model.setdefault(_model_of(adapter, language_models), []).append(adapter)
    by_name = {offer.names[0]: offer for offer in offers}
    for model, its_adapters in by_model.items():
        by_name[model] = _adapted(by_name[model], sources[model], its_adapters)
    return list(by_name.values())


def _named_adapter(text: str) -> NamedAdapter:
    label, source = named(text, "ADAPTER")
    if source == text:
        return NamedAdapter(label, "", source)
    name, has_model, model = label.partition("@")
    if not name or (has_model and not model):
        raise InputError(f"'{text}' must be written as NAME=ADAPTER or as NAME@MODEL=ADAPTER")
    return NamedAdapter(name, model, source)


def _model_of(adapter: NamedAdapter, language_models: Sequence[str]) -> str:
    if not language_models or (adapter.model and adapter.model not in language_models):
        raise InputError(f"the adapter {adapter.name} is for an encoder, but only language models take one")
    if not adapter.model and len(language_models) > 1:
        raise InputError(
            f"there are {len(language_models)} language models; say which one the adapter is for, "
            f"as in --adapter {adapter.name}@{language_models[0]}={adapter.source}"
        )
    return adapter.model or language_models[0]


def _adapted(offer: Offer, source: str, adapters: Sequence[NamedAdapter]) -> Offer:
    """The adapters load and unload with their model. They are downloaded and checked now."""
    path = exported(source)
    checked = {adapter.name: check_adapter(path, adapter.source) for adapter in adapters}

    def open_models() -> ModelsByName:
        models = dict(offer.open())
        engine = cast(LanguageModel, models[offer.names[0]]).engine
        for name, adapter in checked.items():
            models[name] = LanguageModel(name, engine, open_adapter(engine, adapter.folder))
        return models

    size = offer.weight_bytes + sum(adapter.bytes for adapter in checked.values())
    return replace(offer, names=(*offer.names, *checked), weight_bytes=size, open=open_models)
