"""Lets a worker measure its own memory use and the time that its batches take."""

import os
import time

from memsafe._base.text import MIB
from memsafe._core.estimate import FORKED_WORKER_BYTES, NOTHING, Report
from memsafe._system import ProcessUsage, process_usage, processes, trim_heap

_ROUTINE_SECONDS = 5.0
_MAX_SHARE_OF_TIME = 1 / 400
_QUICK_SECONDS, _UNREAD_SECONDS, _FIRST_BATCHES = 0.001, 0.004, 32
_AMPLE_ROOM_BYTES = 128 * MIB


class SelfMonitor:
    """Measures this worker. An exact memory reading takes milliseconds, so page faults decide when one is due."""

    def __init__(self) -> None:
        trim_heap()  # Otherwise the first report would count the parent's free heap as working memory.
        self._first_bytes = processes.rough_own_usage().private_bytes
        self.batches = self.failed_batches = 0
        self.last = Report(NOTHING, 0, 0)
        self._activity_at_report, self._sleeps = processes.activity()
        self._activity_bytes = self._activity_at_report
        self._queued_seconds = processes.queued_seconds()
        self._routine_at = time.perf_counter() + _ROUTINE_SECONDS
        self._started_at = self._cpu_seconds = self._read_by = 0.0
        self._reads = True
        self.read_bytes = 0
        """With `fetch_concurrency`: the memory that one read needs, once the first has been measured."""
        self.concurrent_bytes = 0
        """The memory that the other concurrent reads may use. It is spare memory in the plan, so reports omit it."""
        processes.forget_peak()

    @property
    def possible_growth_bytes(self) -> int:
        """Return the most that the process can have grown between its last report and its last `lap`."""
        return self._activity_bytes - self._activity_at_report

    def start(self, ceiling_bytes: int) -> None:
        """Start timing a batch. While batches are quick and memory is ample, most skip the costly system calls."""
        room_bytes = ceiling_bytes + self.concurrent_bytes - self.last.usage.private_bytes - self.possible_growth_bytes
        self._started_at = time.perf_counter()
        self._reads = self._started_at > self._read_by or room_bytes < _AMPLE_ROOM_BYTES
        if self._reads:
            self._sleeps, self._cpu_seconds = processes.activity()[1], time.process_time()

    def lap(self) -> tuple[float, float] | None:
        """Return the seconds since `start`, less any wait for a CPU, and how many of them were other waits, as for I/O.

        Return None if this batch is not being measured.
        """
        now = time.perf_counter()
        if not self._reads and now < self._read_by:
            return None
        seconds = now - self._started_at
        self._read_by = now + _UNREAD_SECONDS if seconds < _QUICK_SECONDS and self.batches > _FIRST_BATCHES else 0.0
        self._activity_bytes, sleeps = processes.activity()
        if not self._reads:
            self._read_by = 0.0
            return None
        cpu_seconds = time.process_time() - self._cpu_seconds + processes.CPU_TICK_SECONDS  # An upper bound.
        if sleeps is not None and sleeps == self._sleeps:
            return min(seconds, cpu_seconds), 0.0
        before, self._queued_seconds = self._queued_seconds, processes.queued_seconds()
        waited_seconds = max(0.0, seconds - cpu_seconds - (self._queued_seconds - before))
        return min(seconds, cpu_seconds + waited_seconds), waited_seconds

    def is_due(self, ceiling_bytes: int) -> bool:
        size_bytes = self.last.usage.private_bytes + self.possible_growth_bytes
        is_over = not ceiling_bytes or size_bytes > ceiling_bytes + self.concurrent_bytes
        return is_over or self._started_at > self._routine_at

    def report(self) -> Report:
        started_at = time.perf_counter()
        trim_heap()  # Otherwise freed blocks would look like a leak.
        working_bytes = processes.bytes_below_peak()
        usage = process_usage(os.getpid()) or self.last.usage
        allocated_bytes = processes.rough_own_usage().private_bytes - self._first_bytes
        if self.concurrent_bytes:
            usage, working_bytes = self._without_concurrent_reads(usage, working_bytes)
        self.last = Report(usage, working_bytes, self.batches, allocated_bytes, failed_batches=self.failed_batches)
        processes.forget_peak()
        self._activity_at_report = self._activity_bytes = processes.activity()[0]
        now = time.perf_counter()
        self._routine_at = now + max(_ROUTINE_SECONDS, (now - started_at) / _MAX_SHARE_OF_TIME)
        return self.last

    def _without_concurrent_reads(self, usage: ProcessUsage, working_bytes: int) -> tuple[ProcessUsage, int]:
        """Subtract the concurrent reads' memory from both figures. A leak shows once it exceeds their allowance."""
        floor_bytes = max(self.last.usage.private_bytes, FORKED_WORKER_BYTES)
        now_bytes = max(0, min(self.concurrent_bytes, usage.private_bytes - floor_bytes))
        usage = ProcessUsage(usage.private_bytes - now_bytes, usage.commit_bytes - now_bytes)
        return usage, max(
            min(working_bytes + now_bytes, self.read_bytes), working_bytes + now_bytes - self.concurrent_bytes
        )
