"""The arguments of `serve` that name its models and say how to open them."""

import argparse
from collections import Counter
from functools import partial
from pathlib import Path

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._base.progress import note
from catlass_ep._cli.answer_flags import AnswerDefaults, add_answer_arguments
from catlass_ep._cli.recipe_flags import add_recipe_arguments, recipe_of
from catlass_ep._cli.served_adapters import adapters_of, add_adapter_argument, with_adapters
from catlass_ep._cli.served_names import Named, named
from catlass_ep._cli.shared import (
    add_count,
    add_draft_argument,
    add_option_arguments,
    add_prompt_cache_arguments,
    options_of,
)
from catlass_ep._encoder_opening import fetched, open_encoder
from catlass_ep._engine.engine import BATCH_SIZE, PREFIX_MB
from catlass_ep._export_cache import Recipe
from catlass_ep._model.encoder_folder import encoder_files, holds_encoder
from catlass_ep._model.footprint import is_paged, weight_bytes
from catlass_ep._opening import exported, open_engine, open_prompt_folder
from catlass_ep._provider.machine import memory_bytes
from catlass_ep._provider.options import checked_options
from catlass_ep._serve.catalog import Catalog
from catlass_ep._serve.loader import ModelsByName, Offer
from catlass_ep._serve.models import EncoderModel, LanguageModel

_SHARE_OF_MEMORY = 0.5
_ENGINE_SETTINGS = ("batch_size", "pool_tokens", "prefix_mb", "prompt_cache", "prompt_cache_mb")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="[NAME=]MODEL",
        help="a language model or an encoder: a folder, a GGUF file or a hub id; clients ask for it by NAME",
    )
    parser.add_argument(
        "--encoder",
        action="append",
        default=[],
        metavar="[NAME=]MODEL",
        help="a model to use for embedding or reranking; may be repeated",
    )
    parser.add_argument(
        "--pooling",
        help="for the models of --encoder, if they are other tools' ONNX files that do not say how to pool: "
        "mean, cls, lasttoken, or the original model's folder or hub id",
    )
    parser.add_argument(
        "--truncate",
        action="store_true",
        help="cut a text that is too long for an encoder, and do not refuse it",
    )
    parser.add_argument(
        "--memory-mb",
        type=int,
        metavar="MB",
        help="the memory for weights and caches, beyond which idle models are unloaded; default: half of all",
    )
    add_count(parser, "--batch-size", BATCH_SIZE, "answers at once")
    parser.add_argument("--pool-tokens", type=int, metavar="N", help="as for generate")
    parser.add_argument(
        "--prefix-mb",
        type=int,
        default=PREFIX_MB,
        metavar="MB",
        help=f"the memory for earlier prompts, which later ones reuse; default: {PREFIX_MB}",
    )
    add_adapter_argument(parser)
    add_prompt_cache_arguments(parser)
    add_draft_argument(parser)
    add_option_arguments(parser)
    add_recipe_arguments(parser)
    add_answer_arguments(parser, "These replace each language model's defaults. A request may override them.")


def open_catalog(arguments: argparse.Namespace) -> Catalog:
    """Downloads and exports all that is needed now, so that no request ever does."""
    models = [named(text, "MODEL") for text in arguments.models]
    encoders = [_apart_from(models, named(text, "MODEL")) for text in arguments.encoder]
    _check_before_downloading([*models, *encoders], arguments)
    adapters = adapters_of(arguments, [*models, *encoders])
    defaults = AnswerDefaults.of(arguments)
    recipe = recipe_of(arguments, [model.source for model in models])
    offers = [_offer(model, recipe, defaults, arguments) for model in models]
    offers += [_named_encoder_offer(encoder, arguments) for encoder in encoders]
    offers = with_adapters(offers, adapters, dict(models))
    kinds = Counter(offer.kind for offer in offers)
    if arguments.draft and kinds[LanguageModel] != 1:
        raise InputError(f"--draft guesses for one language model, but {kinds[LanguageModel]} are given")
    has_choice = len(models) > 1 or max(kinds.values()) > 1
    budget = _budget_bytes(offers, arguments.memory_mb)
    catalog = Catalog(offers, budget, checks_names=has_choice or bool(adapters))
    if not has_choice:
        catalog.loader.load_if_all_fit()
    return catalog


def _apart_from(models: list[Named], encoder: Named) -> Named:
    """A language model and its encoder often lie in folders of the same name, such as out/."""
    is_taken = any(model.name == encoder.name for model in models)
    return encoder._replace(name=f"{encoder.name}-encoder") if is_taken else encoder


def _check_before_downloading(models: list[Named], arguments: argparse.Namespace) -> None:
    if not models:
        raise InputError("there is nothing to serve: give a model, or --encoder")
    name, count = Counter(model.name for model in models).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} models are named '{name}'; give each a name of its own, as NAME=MODEL")
    if arguments.pooling and not arguments.encoder:
        raise InputError("--pooling is for the models of --encoder, but none is given")
    checked_options(options_of(arguments))
    check_count("--prefix-mb", arguments.prefix_mb, 0)
    for flag, value in {"--pool-tokens": arguments.pool_tokens, "--memory-mb": arguments.memory_mb}.items():
        if value is not None:
            check_count(flag, value)
    open_prompt_folder(arguments.prompt_cache, check_count("--prompt-cache-mb", arguments.prompt_cache_mb))


def _offer(model: Named, recipe: Recipe, defaults: AnswerDefaults, arguments: argparse.Namespace) -> Offer:
    path = fetched(model.source, recipe=recipe)
    if holds_encoder(path):
        return _encoder_offer(model.name, path, arguments)
    draft = exported(arguments.draft, recipe) if arguments.draft else None
    size = weight_bytes(path) + (weight_bytes(draft) if draft else 0)
    if arguments.prompt_cache and not is_paged(path):
        raise InputError(f"--prompt-cache needs a graph with pages, as our exports have, but {path} has none")
    open_model = partial(_open_language, model.name, path, draft, defaults, arguments)
    return Offer((model.name,), LanguageModel, size, open_model)


def _named_encoder_offer(encoder: Named, arguments: argparse.Namespace) -> Offer:
    """For a model that was given by --encoder."""
    path = fetched(encoder.source, must_encode=True, wants_graph=bool(arguments.pooling))
    if not arguments.pooling:
        return _encoder_offer(encoder.name, path, arguments)
    from catlass_ep.export._onnx_encoders import local_pooling

    return _encoder_offer(encoder.name, path, arguments, local_pooling(arguments.pooling))


def _encoder_offer(name: str, path: Path, arguments: argparse.Namespace, pooling: str | None = None) -> Offer:
    def open_model() -> ModelsByName:
        runner = open_encoder(path, options_of(arguments), pooling=pooling)
        return {name: EncoderModel(name, runner, arguments.truncate)}

    return Offer((name,), EncoderModel, weight_bytes(encoder_files(path).graph), open_model)


def _open_language(
    name: str, path: Path, draft: Path | None, defaults: AnswerDefaults, arguments: argparse.Namespace
) -> ModelsByName:
    settings = {key: getattr(arguments, key) for key in _ENGINE_SETTINGS}
    model = LanguageModel(name, open_engine(path, options_of(arguments), draft=draft, **settings))
    defaults.apply_to(model.engine)
    model.warm_up()
    if not model.engine.is_paged:
        note(f"{name} answers one request at a time; a new export of ours answers many at once.")
    return {name: model}


def _budget_bytes(offers: list[Offer], asked_mb: int | None) -> float:
    largest = max(offers, key=lambda offer: offer.weight_bytes)
    if asked_mb is None:
        return max(_SHARE_OF_MEMORY * memory_bytes(), largest.weight_bytes)
    if asked_mb * 1e6 < largest.weight_bytes:
        owner = largest.names[0] + " and its adapters" * (len(largest.names) > 1)
        raise InputError(
            f"--memory-mb is {asked_mb}, but the weights of {owner} alone take "
            f"{largest.weight_bytes / 1e6:.1f} MB"
        )
    return asked_mb * 1e6
