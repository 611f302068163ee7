"""A bar chart as inline SVG. Text takes the page's colour, so it reads on light and dark themes."""

import html
from collections.abc import Sequence
from typing import NamedTuple

_LABEL_PX, _BAR_PX, _CAPTION_PX, _ROW_PX = 90, 300, 190, 24
_CHOSEN_COLOUR, _OTHER_COLOUR = "#2f81f7", "#8b949e"


class Bar(NamedTuple):
    label: str
    value: float
    caption: str
    chosen: bool


def bar_chart(title: str, bars: Sequence[Bar]) -> str:
    width_px, height_px = _LABEL_PX + _BAR_PX + _CAPTION_PX, _ROW_PX * (len(bars) + 1)
    largest = max(bar.value for bar in bars)
    parts = [f'<text y="16" font-weight="bold">{html.escape(title)}</text>']
    for row, bar in enumerate(bars, 1):
        top_px, length_px = row * _ROW_PX, max(1, round(_BAR_PX * bar.value / largest))
        colour = _CHOSEN_COLOUR if bar.chosen else _OTHER_COLOUR
        parts += [
            f'<text x="{_LABEL_PX - 8}" y="{top_px + 16}" text-anchor="end">{html.escape(bar.label)}</text>',
            f'<rect x="{_LABEL_PX}" y="{top_px + 3}" width="{length_px}" height="{_ROW_PX - 6}" fill="{colour}"/>',
            f'<text x="{_LABEL_PX + length_px + 6}" y="{top_px + 16}">'
            f"{html.escape(bar.caption)}{' (chosen)' * bar.chosen}</text>",
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="{html.escape(title)}" width="{width_px}" '
        f'viewBox="0 0 {width_px} {height_px}" style="max-width:100%" fill="currentColor" font-family="sans-serif" '
        f'font-size="13">{"".join(parts)}</svg>'
    )
