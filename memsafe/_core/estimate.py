"""Estimates what loading costs from the workers' measurements. A loader keeps its estimate between epochs."""

import math
from collections import deque
from typing import NamedTuple

from memsafe._base.text import MIB
from memsafe._core.model import Footprint
from memsafe._system.limits import ProcessUsage

FORKED_WORKER_BYTES = 9 * MIB
# These are the costs of importing torch in a spawned worker. A build with CUDA loads, and on Windows commits, far more.
_SPAWNED_CPU_BUILD = ProcessUsage(private_bytes=170 * MIB, commit_bytes=300 * MIB)
_SPAWNED_GPU_BUILD = ProcessUsage(private_bytes=400 * MIB, commit_bytes=2048 * MIB)
NOTHING = ProcessUsage(0, 0)
YOUNG_BATCHES = 4


class Report(NamedTuple):
    """A worker's measurement of itself, between batches and with its heap trimmed."""

    usage: ProcessUsage
    working_bytes: int
    batches: int
    allocated_bytes: int = 0
    """How much larger the process is than at its start. Pages copied from its parent make it no larger."""
    what_grew: str = ""
    failed_batches: int = 0

    @property
    def whole_batches(self) -> int:
        """The batches that did not fail. A failed one may have read nothing, and would make a leak look slower."""
        return self.batches - self.failed_batches


def counted(usage: ProcessUsage, commit: bool) -> int:
    return usage.commit_bytes if commit else usage.private_bytes


def expected_worker(forked: bool, gpu_build: bool, parent: ProcessUsage) -> ProcessUsage:
    """Return the likely size of a new worker. A fork shares its parent's pages, but commits them again."""
    if forked:
        return ProcessUsage(FORKED_WORKER_BYTES, parent.commit_bytes)
    return _SPAWNED_GPU_BUILD if gpu_build else _SPAWNED_CPU_BUILD


class UsageEstimate:
    """Tracks the size of a worker, its growth, its working memory and the size of a batch.

    The last two are the largest seen in this epoch and the one before, because a large sample will come again.
    """

    def __init__(self) -> None:
        self.measured = self.has_seen_batch = False
        self.awaits_second_batch = True
        """What a first batch leaves behind may be a buffer or a leak. Only a second batch in the same process tells."""
        self.started: ProcessUsage | None = None
        """The size of a worker that was not forked, once it has loaded the dataset."""
        self.worker = NOTHING
        self.working_bytes = self.batch_bytes = self.buffer_bytes = 0
        self.useful_concurrency = 0
        """How many workers it takes to keep the CPUs busy."""
        self.epoch_working_bytes = self._epoch_unreported_bytes = 0
        self._epoch_batch_bytes = self._epoch_buffer_bytes = 0
        self._growths: deque[ProcessUsage] = deque(maxlen=4)
        self._young_growth = NOTHING
        self._failed_growth = NOTHING
        """What batches that failed have left behind since the last whole one. A whole one may leave as much."""
        self._timings: deque[tuple[float, float]] = deque(maxlen=8)

    @property
    def knows_growth(self) -> bool:
        return bool(self._growths)

    def footprint(self, commit: bool, young: bool = False) -> Footprint:
        """Return the costs so far. Pass `young` for a new process, in which copy-on-write is at its fastest."""
        growths = self._young_growth if young else NOTHING, self._failed_growth, *self._growths
        return Footprint(
            worker_bytes=counted(self.worker, commit),
            growth_bytes=max(counted(each, commit) for each in growths),
            working_bytes=self.working_bytes,
            batch_bytes=self.batch_bytes,
        )

    def expect(self, worker: ProcessUsage) -> None:
        if not self.measured:
            self.worker = worker

    def end_epoch(self) -> None:
        """Stop planning for an outlier that this whole epoch has not shown again."""
        if self._epoch_batch_bytes:
            self.working_bytes = min(self.working_bytes, self.epoch_working_bytes + self._epoch_unreported_bytes)
            self.batch_bytes, self.buffer_bytes = self._epoch_batch_bytes, self._epoch_buffer_bytes
        self.epoch_working_bytes = self._epoch_unreported_bytes = self._epoch_batch_bytes = self._epoch_buffer_bytes = 0

    def forget_sizes(self) -> None:
        vars(self).update(vars(UsageEstimate()), started=self.started)

    def record_unreported(self, size_bytes: int) -> None:
        """Record how far a batch may exceed this epoch's working memory without its worker reporting it."""
        self._epoch_unreported_bytes = max(self._epoch_unreported_bytes, size_bytes)

    def widen(self, workers: int) -> None:
        self.useful_concurrency = max(self.useful_concurrency, workers)

    def record_start(self, usage: ProcessUsage) -> None:
        self.started = usage
        self.expect(usage)

    def record_report(self, report: Report, previous: Report | None) -> None:
        self.working_bytes = max(self.working_bytes, report.working_bytes)
        self.epoch_working_bytes = max(self.epoch_working_bytes, report.working_bytes)
        usage = report.usage
        if not self.measured:
            self.measured, self.worker = True, usage
        elif report.batches == 1:
            self.worker = larger(self.worker, usage)
        else:
            before = previous if previous and previous.batches else Report(self.worker, 0, 1)
            batches = report.whole_batches - before.whole_batches
            rises = (max(0, counted(usage, c) - counted(before.usage, c)) // max(1, batches) for c in (False, True))
            growth = ProcessUsage(*rises)
            if batches > 0:
                self._growths.append(growth)
                self._failed_growth = NOTHING
                if before.whole_batches < YOUNG_BATCHES:
                    self._young_growth = larger(self._young_growth, growth)
            elif report.batches > before.batches:
                self._failed_growth = larger(self._failed_growth, growth)

    def record_batch(self, size_bytes: int, buffer_bytes: int) -> bool:
        """Record a batch's size, and return whether it is the largest yet."""
        if size_bytes <= self._epoch_batch_bytes and buffer_bytes <= self._epoch_buffer_bytes and self.has_seen_batch:
            return False
        self._epoch_batch_bytes = max(self._epoch_batch_bytes, size_bytes)
        self._epoch_buffer_bytes = max(self._epoch_buffer_bytes, buffer_bytes)
        self.buffer_bytes = max(self.buffer_bytes, buffer_bytes)
        is_largest = size_bytes > self.batch_bytes or not self.has_seen_batch
        self.batch_bytes, self.has_seen_batch = max(self.batch_bytes, size_bytes), True
        return is_largest

    def record_timing(self, seconds: float, waited_seconds: float, cpus: int) -> bool:
        """Record a batch's timing, and return whether more workers are needed to keep the CPUs busy."""
        self._timings.append((seconds, waited_seconds))
        if not waited_seconds:
            return False
        total_seconds, total_waited_seconds = map(sum, zip(*self._timings, strict=True))
        # The ratio is doubled, since the first batches wait less than most. The user's number of workers caps the
        # result.
        waiting_per_busy = 2 * total_waited_seconds / max(1e-6, total_seconds - total_waited_seconds)
        before, self.useful_concurrency = (
            self.useful_concurrency,
            max(self.useful_concurrency, math.floor(cpus * (1 + waiting_per_busy))),
        )
        return self.useful_concurrency > before

    @property
    def batch_seconds(self) -> float:
        return sum(seconds for seconds, _ in self._timings) / len(self._timings) if self._timings else 0.0


def larger(first: ProcessUsage, second: ProcessUsage) -> ProcessUsage:
    return ProcessUsage(max(first.private_bytes, second.private_bytes), max(first.commit_bytes, second.commit_bytes))


def smaller(first: ProcessUsage, second: ProcessUsage) -> ProcessUsage:
    return ProcessUsage(min(first.private_bytes, second.private_bytes), min(first.commit_bytes, second.commit_bytes))
