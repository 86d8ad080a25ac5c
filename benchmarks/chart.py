"""Draws groups of bars as an SVG that suits light and dark pages."""

from collections.abc import Mapping
from html import escape

_COLUMNS, _PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW = 2, 400, 130, 210, 20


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
    size = f'width="{_COLUMNS * _PANEL_WIDTH}" height="{24 + -(-len(panels) // _COLUMNS) * panel_height}"'
    style = 'font-family="sans-serif" font-size="13" fill="#737d87"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"])
