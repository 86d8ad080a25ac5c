"""Draws charts as SVGs that suit light and dark pages."""

import math
from collections.abc import Mapping
from html import escape

_COLUMNS, _PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW = 2, 400, 130, 210, 20
_COLOURS = ("#2f81f7", "#bf7a16", "#737d87")


def bar_chart(title: str, panels: Mapping[str, Mapping[str, float]], ours: str) -> str:
    """Each panel has its own scale."""
    panel_height = _ROW * (max(map(len, panels.values())) + 2)
    parts = [f'<text x="0" y="14" font-weight="bold">{escape(title)}</text>']
    for index, (name, rates) in enumerate(panels.items()):
        left, top = index % _COLUMNS * _PANEL_WIDTH, 46 + index // _COLUMNS * panel_height
        parts.append(f'<text x="{left}" y="{top}" font-weight="bold">{escape(name)}</text>')
        for row, (contender, rate) in enumerate(rates.items(), 1):
            y, x, width = (
                top + row * _ROW,
                left + _LABEL_WIDTH,
                round(_BAR_WIDTH * rate / max(rates.values())),
            )
            colour = "#2f81f7" if contender == ours else "#9aa4af"
            parts.append(f'<text x="{left}" y="{y}">{escape(contender)}</text>')
            parts.append(f'<rect x="{x}" y="{y - 12}" width="{width}" height="15" rx="2" fill="{colour}"/>')
            parts.append(f'<text x="{x + width + 6}" y="{y}">{rate:.0f}</text>')
    return _svg(_COLUMNS * _PANEL_WIDTH, 24 + -(-len(panels) // _COLUMNS) * panel_height, parts)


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
