"""Readings as people read them."""

from collections.abc import Sequence
from typing import NamedTuple

from memsafe._base.text import count, format_bytes
from memsafe._system.nvml import GpuActivity
from memsafe._system.trees import TreeProcess

_LISTED_PROCESSES = 12
_LONGEST_NAME = 48


class Column(NamedTuple):
    heading: str
    unit: str
    field: str

    def cell(self, gpu: GpuActivity) -> str:
        value = getattr(gpu, self.field)
        return "-" if value is None else f"{value:.0f}"


DMON_COLUMNS = (
    Column("pwr", "W", "power_watts"),
    Column("gtemp", "C", "gpu_celsius"),
    Column("mtemp", "C", "memory_celsius"),
    Column("sm", "%", "sm_percent"),
    Column("mem", "%", "memory_percent"),
    Column("enc", "%", "encoder_percent"),
    Column("dec", "%", "decoder_percent"),
    Column("mclk", "MHz", "memory_clock_mhz"),
    Column("pclk", "MHz", "processor_clock_mhz"),
)


def duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= min(2 * unit_seconds, unit_seconds**2):
            number = seconds / unit_seconds
            return f"{number:.0f} {unit}" if number >= 10 else f"{number:.1f} {unit}"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds * 1000:.0f} ms"


def rate(bytes_per_second: float) -> str:
    return f"{format_bytes(bytes_per_second * 60)} a minute"


def size(size_bytes: int | None) -> str:
    return "-" if size_bytes is None else format_bytes(size_bytes)


def printable(name: str) -> str:
    """Any process can choose its name, and must not steer the terminal or stretch the table with it."""
    if len(name) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2 - 3]}...{name[-_LONGEST_NAME // 2 :]}"
    return "".join(character if character.isprintable() else "?" for character in name)


def gpu_row(gpu: GpuActivity) -> tuple[str, str]:
    cells = ((column, column.cell(gpu)) for column in DMON_COLUMNS)
    readings = ", ".join(f"{column.heading} {cell}{column.unit * (cell != '-')}" for column, cell in cells)
    return f"GPU {gpu.index}", f"{readings}, {size(gpu.used_bytes)} used of {size(gpu.total_bytes)}"


def process_rows(
    processes: Sequence[TreeProcess], label: str = "process tree", most: int = _LISTED_PROCESSES
) -> list[tuple[str, str]]:
    """The total, then the largest processes."""
    if not processes:
        return []
    ranked = sorted(processes, key=lambda process: -process.memory_bytes)
    total = f"{size(sum(each.memory_bytes for each in ranked))} in {count(len(ranked), 'process', 'processes')}"
    rows = [(label, total + ", shared pages counted once" * (len(ranked) > 1))]
    for process in ranked[:most]:
        load = "" if process.cpu_percent is None else f", {process.cpu_percent}% CPU"
        rows.append((f"pid {process.pid}", f"{printable(process.name)}: {size(process.memory_bytes)}{load}"))
    if rest := ranked[most:]:
        rows.append((f"{len(rest)} more", size(sum(process.memory_bytes for process in rest))))
    return rows
