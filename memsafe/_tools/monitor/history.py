"""The samples of a run of any length, in bounded memory."""

from collections import defaultdict
from dataclasses import dataclass

from memsafe._tools.monitor.samples import Sample, used_bytes

_MOST_SAMPLES = 1000


@dataclass(frozen=True)
class Mean:
    """Weighted by time."""

    total: float = 0.0
    seconds: float = 0.0

    @property
    def value(self) -> float | None:
        return self.total / self.seconds if self.seconds > 0 else None

    def including(self, value: float, seconds: float) -> "Mean":
        return Mean(self.total + value * seconds, self.seconds + seconds)


@dataclass(frozen=True)
class History:
    """It never changes, so one thread can read it while another makes the next, with no lock for a fork to inherit."""

    samples: tuple[Sample, ...]
    """Thinned in a long run, but always with the first and the last."""
    largest: Sample
    fullest: Sample
    cpu_percent: Mean
    gpu_percent: Mean
    """Of the GPUs that the program uses."""


def extended(history: History | None, sample: Sample) -> History:
    if history is None:
        return History((sample,), sample, sample, Mean(), Mean())
    seconds = sample.seconds - history.samples[-1].seconds
    busy = [gpu.sm_percent for gpu in sample.gpus if gpu.in_use and gpu.sm_percent is not None]
    samples = (*history.samples, sample)
    return History(
        samples=samples if len(samples) <= _MOST_SAMPLES else _thinned(samples),
        largest=max(sample, history.largest, key=lambda each: each.memory_bytes),
        fullest=max(sample, history.fullest, key=lambda each: each.used_percent),
        cpu_percent=history.cpu_percent.including(sum(each.cpu_percent or 0 for each in sample.processes), seconds),
        gpu_percent=history.gpu_percent.including(sum(busy) / len(busy), seconds) if busy else history.gpu_percent,
    )


def watched_bytes(sample: Sample) -> int:
    """The program's memory, or the machine's if no program is watched."""
    return sample.memory_bytes if sample.processes else used_bytes(sample.binding)


def _thinned(samples: tuple[Sample, ...]) -> tuple[Sample, ...]:
    """Keep the lowest and the highest of each stretch. Keeping every other sample could turn a saw into a slope."""
    stretch_seconds = (samples[-1].seconds - samples[0].seconds) / (_MOST_SAMPLES // 4) or 1
    stretches = defaultdict(list)
    for position, sample in enumerate(samples):
        stretches[sample.seconds // stretch_seconds].append((watched_bytes(sample), position))
    kept = {0, len(samples) - 1} | {pick(stretch)[1] for stretch in stretches.values() for pick in (min, max)}
    return tuple(samples[position] for position in sorted(kept))
