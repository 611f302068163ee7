"""A run as a picture. Matplotlib is optional, and is imported only here."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from memsafe._base.text import GIB, MIB
from memsafe._tools.monitor.samples import Sample, used_bytes

_MEMORY, _LIMIT, _PACE, _GPU_MEMORY = "Memory", "Binding limit used", "Share of the time", "GPU memory"


def new_figure() -> Any:
    try:
        from matplotlib.figure import Figure  # Without pyplot, no window opens and no backend is chosen.
    except ImportError as error:
        raise ImportError("a plot needs Matplotlib. Install it with: pip install matplotlib") from error
    return Figure(layout="constrained", facecolor="white")


def draw(samples: Sequence[Sample], alarm_percent: float, title: str) -> Any:
    panels: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    # The loop is looked at only a few times for each sample, so its wait is averaged over a stretch of them.
    stretch = max(5, len(samples) // 20)
    for position, sample in enumerate(samples):
        for panel, label, value in _values(sample, samples[max(0, position - stretch)]):
            panels[panel][label].append((sample.seconds, value))
    names = [name for name in (_MEMORY, _LIMIT, _PACE, _GPU_MEMORY) if name in panels]
    length = samples[-1].seconds
    time_unit, unit_seconds = ("hours", 3600) if length > 10800 else ("minutes", 60) if length > 300 else ("seconds", 1)
    figure = new_figure()
    figure.set_size_inches(9, 0.8 + 2 * len(names))
    figure.suptitle(title)
    for name, axes in zip(names, figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], strict=True):
        highest = max(value for line in panels[name].values() for _, value in line)
        unit, scale = ("%", 1) if name in (_LIMIT, _PACE) else ("GiB", GIB) if highest > 2 * GIB else ("MiB", MIB)
        for label, line in panels[name].items():
            times, values = [seconds / unit_seconds for seconds, _ in line], [value / scale for _, value in line]
            axes.plot(times, values, label=label, marker="." if len(line) < 30 else "")
        if name == _LIMIT:
            axes.axhline(alarm_percent, color="tab:red", linestyle="--", linewidth=1, label="alarm")
        axes.set_ylabel(f"{name} ({unit})")
        axes.set_ylim(0, 104 if unit == "%" else max(1, 1.08 * highest / scale))
        axes.grid(alpha=0.3)
        columns = math.ceil(len(panels[name]) / 9)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", ncol=columns)
    axes.set_xlabel(f"Time ({time_unit})")
    return figure


def _values(sample: Sample, earlier: Sample) -> Iterator[tuple[str, str, float]]:
    """Each with its panel and its line."""
    yield _LIMIT, "used", sample.used_percent
    if sample.processes:
        yield _MEMORY, "process tree", sample.memory_bytes
        yield _MEMORY, "its workers", sum(process.memory_bytes for process in sample.processes if process.worker)
    else:
        yield _MEMORY, "RAM in use", used_bytes(sample.limits[0])
    if sample.waited_seconds is not None and sample.seconds > earlier.seconds:
        waited_seconds = sample.waited_seconds - (earlier.waited_seconds or 0)
        yield _PACE, "waiting for data", min(100, 100 * waited_seconds / (sample.seconds - earlier.seconds))
    for gpu in sample.gpus:
        if gpu.sm_percent is not None:
            yield _PACE, f"GPU {gpu.index} busy", gpu.sm_percent
        if gpu.used_bytes is not None:
            yield _GPU_MEMORY, f"GPU {gpu.index} used", gpu.used_bytes
    for allocator in sample.allocators:
        yield _GPU_MEMORY, f"cuda:{allocator.index} reserved", allocator.reserved_bytes
        yield _GPU_MEMORY, f"cuda:{allocator.index} allocated", allocator.allocated_bytes
