"""The flags of `generate` and `serve` that say how a hub id is exported."""

import argparse
from collections.abc import Sequence

from catlass_ep._base.errors import InputError
from catlass_ep._export_cache import DEFAULT_RECIPE, Recipe
from catlass_ep._model.folder import is_hub_repository


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for a hub id", "As for export. The cache keeps each choice apart.")
    group.add_argument("--quant", help=f"the format of the weights; default: {DEFAULT_RECIPE.quant}")
    group.add_argument(
        "--method", help=f"rtn takes seconds, but loses far more; default: {DEFAULT_RECIPE.method}"
    )


def recipe_of(arguments: argparse.Namespace, models: Sequence[str]) -> Recipe:
    """Fails if a flag is given, but neither the models nor the draft will be exported."""
    given = {name: value for name in Recipe._fields if (value := getattr(arguments, name)) is not None}
    if not given:
        return DEFAULT_RECIPE
    # Imported late, since running a model does not otherwise need the exporter.
    from catlass_ep.export._quantize.calibrated.methods import method_of
    from catlass_ep.export._quantize.schemes import scheme_of

    recipe = Recipe(**given)
    scheme_of(recipe.quant)
    method_of(recipe.method)
    if not any(is_hub_repository(source) for source in [*models, arguments.draft] if source):
        raise InputError(
            f"--{next(iter(given))} says how to export a language model's hub id, but none is given; "
            "a folder or a GGUF file runs as it is"
        )
    return recipe
