"""What is known at one moment. These classes are the log's format too: a new field needs a default."""

from collections.abc import Sequence
from dataclasses import dataclass

from memsafe._base.text import Tabular, count, format_bytes, free_of
from memsafe._system import Limit, describe
from memsafe._system.limits import binding
from memsafe._system.nvml import GpuActivity
from memsafe._system.trees import TreeProcess
from memsafe._tools.monitor import wording


@dataclass(frozen=True, slots=True, kw_only=True)
class Allocator:
    """torch's caching allocator on one CUDA device. Peaks and counts are torch's own, since it last reset them."""

    index: int
    total_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    inactive_split_bytes: int
    """Free, but in segments that are partly in use, so that it cannot be given back."""
    releasable_bytes: int
    """What `torch.cuda.empty_cache()` would give back."""
    ooms: int
    retries: int

    def row(self) -> tuple[str, str]:
        return (
            f"torch cuda:{self.index}",
            f"{format_bytes(self.allocated_bytes)} allocated, {format_bytes(self.reserved_bytes)} reserved, "
            f"peak {format_bytes(self.peak_bytes)}, {format_bytes(self.inactive_split_bytes)} inactive split, "
            f"{count(self.ooms, 'OOM')}, {count(self.retries, 'retry', 'retries')}; "
            f"empty_cache() would give back {format_bytes(self.releasable_bytes)}",
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Section:
    """The totals of one name given to `Monitor.section`."""

    name: str
    calls: int = 0
    seconds: float = 0.0
    """By the clock. On a GPU this is the time taken to queue the work."""
    cuda_seconds: float | None = None
    """Between CUDA events, or None if CUDA was not in use."""

    def row(self) -> tuple[str, str]:
        seconds = self.seconds if self.cuda_seconds is None else self.cuda_seconds
        text = f"{wording.duration(seconds)} in {count(self.calls, 'call')}"
        text += f", {wording.duration(seconds / max(self.calls, 1))} each"
        if self.cuda_seconds is not None:
            text += f" by CUDA events; {wording.duration(self.seconds)} by the clock"
        return f"section {wording.printable(self.name)}", text


@dataclass(frozen=True, kw_only=True)
class Sample(Tabular):
    seconds: float
    """Since the monitor started."""
    limits: tuple[Limit, ...]
    """Every memory limit that is enforced. RAM is first."""
    commit_limit_bytes: int | None = None
    """Reported even where it is not enforced."""
    commit_headroom_bytes: int | None = None
    growth_bytes_per_second: float = 0.0
    """How fast the binding limit has been filling lately."""
    own_growth_bytes_per_second: float | None = None
    """The watched program's part of that, or None if no program is watched."""
    cpu_busy_percent: int | None = None
    """How much of the CPU time that the program may use was taken, by it or by others."""
    waited_seconds: float | None = None
    """How long the loop has waited for data so far, or None if that cannot be seen."""
    processes: tuple[TreeProcess, ...] = ()
    gpus: tuple[GpuActivity, ...] = ()
    allocators: tuple[Allocator, ...] = ()
    sections: tuple[Section, ...] = ()

    @property
    def binding(self) -> Limit:
        """The limit with the least headroom."""
        return binding(self.limits)

    @property
    def used_percent(self) -> float:
        """How full the binding limit is."""
        return 100 * used_bytes(self.binding) / max(self.binding.total_bytes, 1)

    @property
    def memory_bytes(self) -> int:
        """The whole process tree's, with shared pages counted once."""
        return sum(process.memory_bytes for process in self.processes)

    @property
    def seconds_left(self) -> float | None:
        """Until the binding limit is met at the present rate, or None if memory is not growing."""
        rate = self.growth_bytes_per_second
        return self.binding.headroom_bytes / rate if rate > 0 else None

    def _rows(self) -> Sequence[tuple[str, str]]:
        return [*host_rows(self), *wording.process_rows(self.processes), *work_rows(self)]


def used_bytes(limit: Limit) -> int:
    return limit.total_bytes - limit.headroom_bytes


def fullness(sample: Sample) -> str:
    return f"{sample.used_percent:.0f}% used: {describe(sample.binding)}"


def outlook(sample: Sample) -> str:
    if sample.seconds_left is None:
        return "not growing"
    rate, own = sample.growth_bytes_per_second, sample.own_growth_bytes_per_second
    left = f"which leaves {wording.duration(sample.seconds_left)}"
    if own is None:
        return f"{wording.rate(rate)} in all that counts against the limit, {left}"
    if own >= rate / 2:
        return f"{wording.rate(rate)}, {left}"
    program = f"the program grows by {wording.rate(own)}" if own else "the program is not growing"
    return f"{program}, but other use of the limit adds {wording.rate(rate - own)}, {left}"


def host_rows(sample: Sample) -> list[tuple[str, str]]:
    ram = sample.limits[0]
    commit = free_of(sample.commit_headroom_bytes, sample.commit_limit_bytes)
    enforced = sample.commit_limit_bytes is None or any(limit.name == "commit" for limit in sample.limits)
    return [
        ("RAM", free_of(ram.headroom_bytes, ram.total_bytes)),
        ("commit", commit if enforced else f"{commit}, not enforced"),
        ("binding limit", fullness(sample)),
        ("growth", outlook(sample)),
    ]


def work_rows(sample: Sample) -> list[tuple[str, str]]:
    return [
        *map(wording.gpu_row, sample.gpus),
        *(allocator.row() for allocator in sample.allocators),
        *(section.row() for section in sample.sections),
    ]
