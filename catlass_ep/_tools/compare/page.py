"""A comparison as one HTML file that needs no network."""

import math
import re
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

import jinja2

from catlass_ep._tools.compare.results import Effect, NodeComparison, spell_error

# The chart's range, as powers of ten, and its size in pixels.
_LOWEST, _HIGHEST = -8, 1
_WIDTH, _HEIGHT = 960, 270
# A heat map's colours span this many powers of ten below its largest cell.
_HEAT_DECADES = 2.5


def render(comparison: object, nodes: Sequence[NodeComparison], matrix_effects: Sequence[Effect]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["error"] = spell_error
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    shares = [(node.layer, _role(node.name, node.layer), _share_of_tolerance(node)) for node in nodes]
    effects = [(effect.layer, effect.projection, effect.kl) for effect in matrix_effects]
    largest = max((kl for *_, kl in effects), default=0)
    return template.render(
        c=comparison,
        width=_WIDTH,
        height=_HEIGHT,
        x=lambda index: round((index + 0.5) * _WIDTH / len(nodes), 1),
        y=_height_of,
        decades=range(_LOWEST, _HIGHEST + 1),
        quantization=_heat_map(effects, lambda kl: 1 + math.log10(kl / largest) / _HEAT_DECADES if kl else 0),
        kernels=_heat_map(shares, lambda share: share),
    )


def _share_of_tolerance(node: NodeComparison) -> float:
    share = min(node.own_error / max(node.tolerance, 1e-30), 1)
    return share if node.passed else 1


def _height_of(error: float) -> float:
    decade = min(max(math.log10(error) if error > 0 else _LOWEST, _LOWEST), _HIGHEST)
    return round((_HIGHEST - decade) / (_HIGHEST - _LOWEST) * _HEIGHT, 1)


def _role(name: str, layer: str) -> str:
    """What a node's name says after its layer's number, which its likes in other layers share."""
    return (
        re.split(rf"[./_]{layer}(?!\d)[./_]?", name, maxsplit=1)[-1] if layer.isdecimal() else "other nodes"
    )


def _heat_map(cells: Sequence[tuple[str, str, float]], heat: Callable[[float], float]) -> dict[str, Any]:
    """From (layer, row, value). Cells that fall together show their largest value."""
    rows: dict[str, dict[str, float]] = {}
    for layer, row, value in cells:
        rows.setdefault(row, {})[layer] = max(value, rows.get(row, {}).get(layer, 0))
    return {
        "layers": sorted({layer for layer, *_ in cells}, key=lambda layer: (len(layer), layer)),
        "rows": rows,
        "heat": lambda value: round(max(heat(value), 0), 2),
    }
