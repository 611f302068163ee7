"""Sizes and results as people read them."""

import html
from collections.abc import Sequence

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def format_bytes(size_bytes: float | None) -> str:
    """Three significant figures in binary units, such as `96 MiB` or `1.5 GiB`."""
    if size_bytes is None:
        return "unknown"
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size_bytes) < 1024 or unit == "TiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:.0f} {unit}" if abs(size_bytes) >= 100 else f"{size_bytes:.3g} {unit}"


def free_of(free_bytes: int | None, total_bytes: int | None) -> str:
    if total_bytes is None:
        return "unknown"
    return f"{format_bytes(free_bytes)} free of {format_bytes(total_bytes)}" if total_bytes else "none"


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"


class Tabular:
    """A result that prints as a short table, in a terminal and in a notebook."""

    def _rows(self) -> Sequence[tuple[str, str]]:
        raise NotImplementedError

    def __str__(self) -> str:
        rows = self._rows()
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:{width}}  {value}" for label, value in rows)

    def _repr_html_(self) -> str:
        rows = (
            f'<tr><th style="text-align:left;white-space:nowrap">{html.escape(label)}</th>'
            f'<td style="text-align:left">{html.escape(value)}</td></tr>'
            for label, value in self._rows()
        )
        return f"<table>{''.join(rows)}</table>"
