"""The live view: a screen that is redrawn in a terminal, and a line for each sample anywhere else."""

import textwrap
from collections.abc import Sequence

from memsafe._system.nvml import GpuActivity
from memsafe._tools.monitor import wording
from memsafe._tools.monitor.samples import Sample, host_rows

_HOST_HEADINGS = ("time", "RAM free", "commit free", "limit", "used", "time left", "processes", "memory")
_HOST_WIDTHS = (8, 9, 11, 13, 4, 9, 9, 9)
_GPU_HEADINGS = ("gpu", *(column.heading for column in wording.DMON_COLUMNS), "used")
_GPU_UNITS = ("", *(column.unit for column in wording.DMON_COLUMNS), "")
_GPU_WIDTHS = (3, *(5 for _ in wording.DMON_COLUMNS), 9)


def screen(sample: Sample, alarm_percent: float, columns: int, lines: int) -> list[str]:
    """As many lines as fit. The smallest processes are the first to give way."""
    alarm = f"  ALARM: over {alarm_percent:g}%" if sample.used_percent >= alarm_percent else ""
    top = [f"memsafe monitor  {sample.seconds:.0f} s  Ctrl-C for the verdict{alarm}", ""]
    rows = host_rows(sample)
    if sample.waited_seconds is not None and sample.seconds:
        rows.append(("loop waits", f"{100 * sample.waited_seconds / sample.seconds:.0f}% of the time"))
    gpus = ["", "No NVIDIA GPU is visible."]
    if sample.gpus:
        gpus[1:] = (_aligned(cells, _GPU_WIDTHS) for cells in (_GPU_HEADINGS, _GPU_UNITS, *map(_gpu, sample.gpus)))
    rows += wording.process_rows(sample.processes, most=max(0, lines - len(top) - len(rows) - len(gpus) - 2))
    table = [f"{label:13}  {value}" for label, value in rows]
    return [line[: columns - 1] for line in (*top, *table, *gpus)][:lines]


def wrapped(report: str, columns: int) -> str:
    """A report's table, with its long values broken between words and kept in their column."""
    indent = " " * (len(report) - len(report.removeprefix("verdict").lstrip()))
    wrapper = textwrap.TextWrapper(max(columns - 1, len(indent) + 20), subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, report.splitlines()))


def heading(sample: Sample) -> str:
    return _line(_HOST_HEADINGS, _GPU_HEADINGS if sample.gpus else ())


def lines(sample: Sample) -> list[str]:
    """One for each GPU, as `nvidia-smi dmon` has."""
    host = (
        f"{sample.seconds:.1f} s",
        wording.size(sample.limits[0].headroom_bytes),
        wording.size(sample.commit_headroom_bytes),
        sample.binding.name,
        f"{sample.used_percent:.0f}%",
        "-" if sample.seconds_left is None else wording.duration(sample.seconds_left),
        str(len(sample.processes) or "-"),
        wording.size(sample.memory_bytes if sample.processes else None),
    )
    return [_line(host, _gpu(gpu)) for gpu in sample.gpus] or [_line(host, ())]


def _gpu(gpu: GpuActivity) -> tuple[str, ...]:
    return str(gpu.index), *(column.cell(gpu) for column in wording.DMON_COLUMNS), wording.size(gpu.used_bytes)


def _line(host: Sequence[str], gpu: Sequence[str]) -> str:
    return _aligned((*host, *gpu), (*_HOST_WIDTHS, *_GPU_WIDTHS))


def _aligned(cells: Sequence[str], widths: Sequence[int]) -> str:
    return " ".join(map(str.rjust, cells, widths))
