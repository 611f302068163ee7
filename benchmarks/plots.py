"""Bar charts. They bring their own white background, and so read the same on light and dark pages."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.trial import Result
from memsafe._base.text import MIB

# Users' text may hold dollar signs. The salt makes the same figures give the same SVG.
_STYLE = {"font.size": 10, "text.parse_math": False, "svg.hashsalt": "memsafe"}


def _bars(axes: Axes, title: str, labels: Sequence[str], values: Sequence[float], texts: Sequence[str]) -> None:
    colours = ["#0b6bcb" if label.startswith("memsafe") else "#a9b0b8" for label in labels]
    bars = axes.barh(range(len(labels)), values, color=colours, height=0.72)
    axes.bar_label(bars, texts, padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5})
    axes.set(yticks=range(len(labels)), yticklabels=labels, xticks=[], ylim=(len(labels) - 0.5, -0.5))
    axes.set_xlim(0, 1.35 * max(values) or 1)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(title, x=0.01, ha="left")
    figure.savefig(path, dpi=130, facecolor="white")


def comparison(path: Path, title: str, labels: Sequence[str], results: Sequence[Result]) -> None:
    panels = {"Samples a second": [result.samples_per_second or 0 for result in results]}
    if any(result.peak_bytes for result in results):
        panels["Peak memory, MiB"] = [(result.peak_bytes or 0) / MIB for result in results]
    with rc_context(_STYLE):
        figure = Figure(figsize=(11, 1 + 0.3 * len(labels)), layout="constrained")
        grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)
        for axes, (name, values) in zip(grid.flat, panels.items(), strict=True):
            texts = [f"{value:,.0f}" if each.ok else each.status for value, each in zip(values, results, strict=True)]
            _bars(axes, name, labels, values, texts)
        _save(figure, title, path)


def race(path: Path, title: str, ratios: Mapping[str, Mapping[str, float | None]]) -> None:
    """A panel for each workload, with a line where tuned stock stands."""
    columns = len(ratios) if len(ratios) <= 4 else 3
    rows, entrants = -(-len(ratios) // columns), max(map(len, ratios.values()))
    with rc_context(_STYLE):
        size_inches = max(7, 1.4 + 2 * columns), 0.4 + rows * (0.4 + 0.3 * entrants)
        figure = Figure(figsize=size_inches, layout="constrained")
        grid = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
        for axes, (workload, by_entrant) in zip(grid, ratios.items(), strict=False):
            texts = [
                "no result" if ratio is None else f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in by_entrant.values()
            ]
            _bars(axes, workload, list(by_entrant), [ratio or 0 for ratio in by_entrant.values()], texts)
            axes.axvline(1, color="#57606a", linewidth=0.8, linestyle=":")
        for axes in grid[len(ratios) :]:
            axes.set_visible(False)
        _save(figure, title, path)
