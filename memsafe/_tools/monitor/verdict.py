"""What a run's history says is wrong, and what to change."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import Literal

from memsafe._base.text import MIB, count, format_bytes
from memsafe._system import remedy
from memsafe._tools.monitor import wording
from memsafe._tools.monitor.history import History, watched_bytes
from memsafe._tools.monitor.samples import Allocator, Sample, fullness, used_bytes
from memsafe._tools.monitor.trends import START_UP_SHARE, Leak, Point, find_leak

Kind = Literal["leaking", "fragmented", "near_limit", "waiting_for_data", "compute_bound", "unknown"]
TITLES: dict[Kind, str] = {
    "leaking": "leaking",
    "fragmented": "fragmented",
    "near_limit": "near the limit",
    "waiting_for_data": "waiting for data",
    "compute_bound": "compute-bound",
    "unknown": "unknown",
}

_LEAST_SECONDS = 0.5
_BUSY_GPU_PERCENT, _IDLE_CPU_PERCENT = 80, 10
# A loop may wait and do no harm while its GPU works through a queue. With no GPU, the wait is the only sign.
_WAIT_BESIDE_IDLE_GPU_PERCENT, _WAIT_PERCENT = 10, 20
_FULL_CPU_PERCENT, _WORKING_PERCENT = 85, 25
_MINOR_SHARE = 0.25
_FULL_GPU_SHARE = 0.9
_SPLIT_SHARE, _LEAST_SPLIT_BYTES = 0.2, 256 * MIB

_KEPT_TENSORS = "Look for a list or a running total that keeps tensors: store loss.item() or tensor.detach().cpu()."
_GROWING_WORKERS = (
    "Workers copy the Python lists and dicts that they read: hold the dataset's in a memsafe.SharedList or a NumPy "
    "array, and bound its caches. memsafe.DataLoader replaces workers that leak."
)
_LOOK_INSIDE = "Put `with memsafe.Monitor():` round the loop, which sees how long it waits for data."


@dataclass(frozen=True)
class Finding:
    kind: Kind
    evidence: str
    fix: str


def judge(history: History, alarm_percent: float) -> tuple[Finding, ...]:
    """What threatens the run comes first. The last finding always says what sets its pace."""
    devices = _by_device(history.samples)
    return (
        *_host_leak(history.samples),
        *(finding for readings in devices for finding in _gpu_leak(readings)),
        *(finding for readings in devices for finding in _gpu_pressure(readings, history.samples[0])),
        *_host_pressure(history, alarm_percent),
        _pace(history),
    )


def waiting_percent(history: History) -> float | None:
    """Once started: building a model would lower the figure, and starting workers would raise it."""
    first, last = history.samples[0], history.samples[-1]
    if last.waited_seconds is None or last.seconds - first.seconds < _LEAST_SECONDS:
        return None
    # Not past the middle, however sparse the samples are.
    early = (sample for sample in history.samples if sample.seconds <= last.seconds / 2)
    started = next((sample for sample in early if sample.seconds >= START_UP_SHARE * last.seconds), first)
    return min(100.0, 100 * (last.waited_seconds - (started.waited_seconds or 0)) / (last.seconds - started.seconds))


def _by_device(samples: tuple[Sample, ...]) -> list[dict[float, Allocator]]:
    devices: dict[int, dict[float, Allocator]] = {}
    for sample in samples:
        for allocator in sample.allocators:
            devices.setdefault(allocator.index, {})[sample.seconds] = allocator
    return list(devices.values())


def _growth(subject: str, leak: Leak, room_bytes: float) -> str:
    return (
        f"{subject} grew steadily from {format_bytes(leak.first.size_bytes)} to {format_bytes(leak.last.size_bytes)}, "
        f"at {wording.rate(leak.bytes_per_second)}. "
        f"That rate leaves {wording.duration(max(0, room_bytes) / leak.bytes_per_second)}."
    )


def _host_leak(samples: tuple[Sample, ...]) -> Iterator[Finding]:
    leak = find_leak([Point(sample.seconds, watched_bytes(sample)) for sample in samples])
    if leak is None:
        return
    by_time = {sample.seconds: sample for sample in samples}
    first, last = by_time[leak.first.seconds], by_time[leak.last.seconds]
    in_workers_bytes = _worker_bytes(last) - _worker_bytes(first)
    if not last.processes:
        subject, fix = "The memory in use", "Watch the program that you suspect, with --pid."
    elif in_workers_bytes > leak.growth_bytes / 2:
        subject, fix = "Mostly in the workers, memory", _GROWING_WORKERS
    else:
        subject, fix = "Memory", _KEPT_TENSORS
    # By the last sample the workers, or the whole program, may have gone.
    room_bytes = min(sample.binding.headroom_bytes for sample in samples if sample.seconds >= last.seconds)
    yield Finding("leaking", _growth(subject, leak, room_bytes), fix)


def _worker_bytes(sample: Sample) -> int:
    return sum(process.memory_bytes for process in sample.processes if process.worker)


def _gpu_leak(readings: dict[float, Allocator]) -> Iterator[Finding]:
    if leak := find_leak([Point(seconds, each.allocated_bytes) for seconds, each in readings.items()]):
        last = readings[max(readings)]
        evidence = _growth(f"The tensors on cuda:{last.index}", leak, last.total_bytes - last.allocated_bytes)
        yield Finding("leaking", evidence, _KEPT_TENSORS)


def _gpu_pressure(readings: dict[float, Allocator], opening: Sample) -> Iterator[Finding]:
    last = readings[max(readings)]
    # torch counts from the start of the process, and a notebook's earlier failures are not this run's.
    before = next((each for each in opening.allocators if each.index == last.index), None)
    ooms = max(0, last.ooms - (before.ooms if before else 0))
    retries = max(0, last.retries - (before.retries if before else 0))
    failures = f"{count(ooms, 'OOM')} and {count(retries, 'allocation retry', 'allocation retries')}"
    full_bytes = _FULL_GPU_SHARE * last.total_bytes
    pressed = [each for each in readings.values() if ooms or retries or each.reserved_bytes >= full_bytes]
    if not pressed:
        return
    split = max(pressed, key=lambda each: each.inactive_split_bytes)
    peak_bytes = max(each.allocated_bytes for each in pressed)
    if last.peak_bytes > (before.peak_bytes if before else 0):
        peak_bytes = max(peak_bytes, last.peak_bytes)
    if split.inactive_split_bytes >= max(_LEAST_SPLIT_BYTES, _SPLIT_SHARE * split.reserved_bytes):
        yield Finding(
            "fragmented",
            f"On cuda:{last.index}, {format_bytes(split.inactive_split_bytes)} of the "
            f"{format_bytes(split.reserved_bytes)} reserved was free but in pieces, with {failures}.",
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (on Windows, max_split_size_mb:128), or pad batches "
            "to a few fixed shapes. empty_cache() cannot free these pieces.",
        )
    elif ooms or retries or peak_bytes >= full_bytes:
        yield Finding(
            "near_limit",
            f"Tensors took up to {format_bytes(peak_bytes)} of the {format_bytes(last.total_bytes)} on "
            f"cuda:{last.index}, with {failures}.",
            "Lower the batch size (memsafe.find_batch_size finds one that fits), or use mixed precision or activation "
            "checkpointing.",
        )


def _host_pressure(history: History, alarm_percent: float) -> Iterator[Finding]:
    fullest, own_bytes = history.fullest, history.largest.memory_bytes
    if fullest.used_percent < alarm_percent:
        return
    limit = fullest.binding
    evidence = f"After {wording.duration(fullest.seconds)} the binding limit was {fullness(fullest)}."
    # Where reserved memory counts, a program is charged with more than the size that is seen.
    if fullest.processes and not limit.counts_commit and own_bytes < _MINOR_SHARE * used_bytes(limit):
        evidence += f" The program's processes held only {format_bytes(own_bytes)} of it."
        fix = f"Look for what else holds memory, such as other programs or files in /dev/shm, or {remedy(limit)}."
    else:
        # Fewer workers are no help against a limit that each process has to itself.
        smaller = "batch_size" if limit.per_process else "num_workers, prefetch_factor or batch_size"
        fix = f"Lower {smaller}, or {remedy(limit)}."
    yield Finding("near_limit", evidence, fix)


def _waiting_for_data(history: History, evidence: str) -> Finding:
    started = [sample for sample in history.samples if sample.seconds >= START_UP_SHARE * history.samples[-1].seconds]
    loads = [sample.cpu_busy_percent for sample in started if sample.cpu_busy_percent is not None]
    measure = "memsafe.recommend(dataset) measures the best settings."
    # Workers that mostly sleep, as on a slow disk, need no free core.
    if loads and (load := median(loads)) >= _FULL_CPU_PERCENT and (history.cpu_percent.value or 0) >= _WORKING_PERCENT:
        evidence += f" The cores that it may use were {load:.0f}% busy."
        fix = (
            "More workers will not help while every core is busy. Make the dataset's items cheaper, get more cores, or "
            f"stop other programs that use them. {measure}"
        )
    else:
        fix = 'Raise num_workers, or use memsafe.DataLoader(num_workers="auto"). '
        fix += measure if loads else f"If the cores are full, make the dataset's items cheaper. {measure}"
    return Finding("waiting_for_data", evidence, fix)


def _pace(history: History) -> Finding:
    if history.samples[-1].seconds - history.samples[0].seconds < _LEAST_SECONDS:
        return Finding("unknown", "The run was too short to judge.", "Watch it for a few seconds or more.")
    waiting, gpu, cpu = waiting_percent(history), history.gpu_percent.value, history.cpu_percent.value or 0
    facts = [
        *([] if waiting is None else [f"the loop waited for data {waiting:.0f}% of the time"]),
        f"the program used {cpu / 100:.1f} CPU cores" if gpu is None else f"the GPU was {gpu:.0f}% busy",
    ]
    evidence = f"T{', and '.join(facts)[1:]}."
    if gpu is not None and gpu >= _BUSY_GPU_PERCENT:
        fix = "A faster loader will not help. Try mixed precision or torch.compile."
        return Finding("compute_bound", evidence, fix)
    if not history.largest.processes:
        return Finding("unknown", "No program was watched." if gpu is None else evidence, "Name one with --pid.")
    if waiting is not None and waiting >= (_WAIT_PERCENT if gpu is None else _WAIT_BESIDE_IDLE_GPU_PERCENT):
        return _waiting_for_data(history, evidence)
    if waiting is None and (gpu is not None or cpu < _IDLE_CPU_PERCENT):
        return Finding("unknown", evidence, _LOOK_INSIDE)
    if gpu is not None:
        fix = "The step's Python holds the GPU back. Try a larger batch, fewer .item() calls or torch.compile."
    elif cpu < _IDLE_CPU_PERCENT:
        fix = "It is idle, or waits for something other than a loader. Time its parts with Monitor.section()."
        return Finding("unknown", evidence, fix)
    elif waiting is None:
        fix = f"Loading in the loop's own process counts as computing here. {_LOOK_INSIDE}"
    else:
        fix = "A faster loader will not help. Try a GPU, a smaller model or torch.compile."
    return Finding("compute_bound", evidence, fix)
