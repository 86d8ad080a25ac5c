"""Draws charts as SVGs that suit light and dark pages."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from report import rate_text

_COLOURS = ("#2f81f7", "#bf7a16", "#737d87")
_PEER_COLOUR = "#9aa4af"
_TITLE_WIDTH = 180
_RATIO_WIDTH = 50
_BAR_WIDTH = 340
_BAR_HEIGHT = 16
_DUEL_HEIGHT = 44


class Duel(NamedTuple):
    title: str
    our_rate: float
    peer: str
    peer_rate: float


def duel_chart(title: str, groups: Mapping[str, Sequence[Duel]]) -> str:
    """Our bar above the peer's, and their ratio. Each pair has its own scale."""
    parts = [f'<text x="0" y="14" font-weight="bold">{escape(title)}</text>']
    top = 28
    for name, duels in groups.items():
        parts.append(f'<text x="0" y="{top + 18}" font-weight="bold">{escape(name)}</text>')
        top += 26
        for duel in duels:
            parts += _duel(duel, top)
            top += _DUEL_HEIGHT
    return _svg(720, top, parts)


def _duel(duel: Duel, top: int) -> list[str]:
    middle = top + _BAR_HEIGHT + 5
    ratio = f"{duel.our_rate / duel.peer_rate:.1f}&#215;"
    parts = [
        f'<text x="0" y="{middle}">{escape(duel.title)}</text>',
        f'<text x="{_TITLE_WIDTH}" y="{middle}" font-size="16" font-weight="bold" fill="{_COLOURS[0]}">'
        f"{ratio}</text>",
    ]
    left = _TITLE_WIDTH + _RATIO_WIDTH
    bars = [("catlass_ep", duel.our_rate, _COLOURS[0]), (duel.peer, duel.peer_rate, _PEER_COLOUR)]
    for index, (name, rate, colour) in enumerate(bars):
        y = top + index * (_BAR_HEIGHT + 1)
        width = round(_BAR_WIDTH * rate / max(duel.our_rate, duel.peer_rate))
        parts.append(
            f'<rect x="{left}" y="{y}" width="{width}" height="{_BAR_HEIGHT}" rx="2" fill="{colour}"/>'
        )
        parts.append(f'<text x="{left + width + 6}" y="{y + 13}">{rate_text(rate)} {escape(name)}</text>')
    return parts


def scatter_chart(title: str, unit: str, series: Mapping[str, Mapping[str, tuple[float, float]]]) -> str:
    """Named points, on a logarithmic vertical axis."""
    xs, ys = zip(*(point for points in series.values() for point in points.values()), strict=True)
    left, right, low, high = min(xs) - 3, max(xs) + 7, min(ys) / 1.4, max(ys) * 1.4

    def place(x: float, y: float) -> tuple[int, int]:
        return round(50 + 560 * (x - left) / (right - left)), round(60 + 300 * math.log(high / y, high / low))

    parts = [f'<text x="0" y="14" font-weight="bold">{escape(title)}</text>']
    for tick in (digit / 10**power for power in range(5) for digit in (1, 2, 5)):
        if low <= tick <= high:
            y = place(left, tick)[1]
            parts.append(f'<path d="M50 {y}h560" stroke="#737d8740"/><text x="0" y="{y + 4}">{tick}</text>')
    for tick in range(math.ceil(left / 10) * 10, int(right), 10):
        parts.append(f'<text x="{place(tick, low)[0]}" y="380" text-anchor="middle">{tick} {unit}</text>')
    for index, (name, points) in enumerate(series.items()):
        parts.append(
            f'<g fill="{_COLOURS[index]}"><text x="{50 + 180 * index}" y="40">● {escape(name)}</text>'
        )
        for label, point in points.items():
            x, y = place(*point)
            parts.append(
                f'<circle cx="{x}" cy="{y}" r="5"/><text x="{x + 9}" y="{y + 4}">{escape(label)}</text>'
            )
        parts.append("</g>")
    return _svg(620, 390, parts)


def _svg(width: int, height: int, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}"'
    style = 'font-family="sans-serif" font-size="13" fill="#737d87"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"])
