"""`fetch_concurrency`: starts the reads of a lane's queued requests, as many at once as its memory allows."""

import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from memsafe._base.text import KIB, MIB
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes.concurrent_reads import ConcurrentReads, DrawOrderError, Read
from memsafe._lanes.fetch import OnSample
from memsafe._lanes.jobs import LaneRequest
from memsafe._lanes.progress import Progress
from memsafe._lanes.state import Changes
from memsafe._system import processes, trim_heap
from memsafe._torch import torch_private

if TYPE_CHECKING:
    from memsafe._lanes.runner import LaneRunner

MAX_AUTO_READS = 128
_THREAD_BYTES = 256 * KIB
_FIRST_USE_BYTES = 3 * MIB  # Running any code for the first time after a fork copies about this much.
_ENOUGH_FOLLOWERS = 3
_MAX_CHUNK_SAMPLES = 16

Upcoming = Callable[[], Iterable[LaneRequest]]
"""Gives the requests that have arrived by now, after the one in hand."""


class ConcurrentReader:
    """The part of a `LaneRunner` that overlaps reads. The runner still takes the samples in order and collates them."""

    def __init__(self, runner: "LaneRunner", progress: Progress, notify: Callable[[str, str], None]) -> None:
        self._runner, self._progress, self._notify = runner, progress, notify
        self.read_bytes = 0
        """What one read takes, once the first has shown it."""
        self.concurrent_bytes = 0
        """What the reads beyond the first may take."""
        self._is_auto = runner.spec.fetch_concurrency == "auto"
        self._max_reads = MAX_AUTO_READS if self._is_auto else int(runner.spec.fetch_concurrency or 1)
        self._reads: ConcurrentReads | None = None
        self._started: dict[int, dict[int, _Chunk]] = {}
        """By task, then by offset."""
        self._has_given_up = self._has_named_early_draw = False
        self._info = _InfoByThread()
        processes.share_one_heap()  # The heaps of other threads cannot be trimmed.
        self._checked: Any = None
        """The generators after the last batch, when no sample was yet known to have drawn out of turn."""

    def prepare(self, request: LaneRequest, prepare: Callable[[LaneRequest], None]) -> None:
        if self._reads and request.state is not None:  # Another lane's `worker_init_fn` may change the dataset.
            self.close()
        if self._reads and request.batch_seed:
            with self._reads.reseeding():
                prepare(request)
        else:
            prepare(request)

    def fetch(self, request: LaneRequest, upcoming: Upcoming, on_sample: OnSample | None) -> Any:
        runner = self._runner
        if request.isolate or self._has_given_up or (self._reads and self._reads.is_too_quick and not self._started):
            if request.isolate:
                self.close()
            self._progress.set_concurrent(False)
            return runner.fetch(request.index, on_sample, request.substitution)
        reads = self._reads = self._reads or ConcurrentReads(runner.spec.dataset, auto=self._is_auto)
        before = self._checked if self._started and not request.batch_seed else runner.snapshot()
        if request.batch_seed:
            self._info.usual = torch_private.swap_worker_info(self._info)
        self._set_width(reads, request)
        started = self._started.pop(request.task) if request.task in self._started else self._submit(reads, request)
        start_followers = functools.partial(self._start_followers, reads, upcoming)
        start_followers()

        def first_read(offset: int) -> Any:
            if self.read_bytes:
                # The request that answers the last reply arrives in mid-batch. Only a short queue misses it.
                is_short = len(self._started) < _ENOUGH_FOLLOWERS
                return started.pop(offset).next_sample(start_followers if is_short else None)
            return self._measure_first(started.pop(offset), reads, request)

        self._progress.set_concurrent(True)
        try:
            made = runner.fetch(request.index, on_sample, request.substitution, first_read, reads)
            self.concurrent_bytes = (reads.useful_width - 1) * self.read_bytes
            self._checked = None if request.batch_seed else runner.snapshot()
            reads.check()
        except DrawOrderError as error:
            self._give_up(error)
            runner.rewind(before)
            if request.batch_seed:
                runner.prepare_by_position(*request.batch_seed)
            return runner.fetch(request.index, None, request.substitution)
        except Exception:
            self.cancel()
            raise
        if reads.early_draw and not self._has_named_early_draw:
            self._has_named_early_draw = True
            text = (
                f"fetch_concurrency cannot overlap the reads, since each sample draws a random number first, at "
                f"{reads.early_draw}. The batches are unchanged. To fix it, read first and draw afterwards."
            )
            self._notify("concurrency", text)
        return made

    def state_changes(self) -> Any:
        """The lane's, without any draw that a later sample has made unseen."""
        changes = self._runner.read_changes()
        if self._reads and self._started:
            try:
                self._reads.check()
            except DrawOrderError as error:
                self._give_up(error)
                self._runner.rewind(self._checked)
                return self._runner.read_changes(again=changes or Changes())
        return changes

    def cancel(self) -> None:
        self._started.clear()
        if self._reads:
            self._reads.cancel()

    def stuck_thread(self) -> int | None:
        return self._reads.blocking_thread if self._reads else None

    def _measure_first(self, chunk: "_Chunk", reads: ConcurrentReads, request: LaneRequest) -> Any:
        """Read the worker's first sample alone, and set the width from its memory and its time."""
        trim_heap()  # A check may have read samples already, and this one would fit unseen into what they freed.
        processes.forget_peak()
        before_bytes, faulted_bytes = processes.rough_own_usage().private_bytes, processes.activity()[0]
        started_at, cpu_seconds = time.perf_counter() - processes.queued_seconds(), time.thread_time()
        sample = chunk.next_sample()
        seconds = time.perf_counter() - processes.queued_seconds() - started_at
        cpu_seconds = time.thread_time() - cpu_seconds + processes.CPU_TICK_SECONDS
        peak_bytes = processes.rough_own_usage().private_bytes + processes.bytes_below_peak()
        # Free heap that came with the fork is copied as it is used, which only the page faults show.
        faulted_bytes = processes.activity()[0] - faulted_bytes - _FIRST_USE_BYTES
        self.read_bytes = _THREAD_BYTES + max(data_bytes(sample), peak_bytes - before_bytes, faulted_bytes)
        self._set_width(reads, request)
        reads.start_wide(seconds, cpu_seconds)
        return sample

    def _set_width(self, reads: ConcurrentReads, request: LaneRequest) -> None:
        read_bytes = self.read_bytes
        reads.width = min(self._max_reads, 1 + 2 * request.spare_bytes // read_bytes) if read_bytes else 1

    def _start_followers(self, reads: ConcurrentReads, upcoming: Upcoming) -> None:
        if reads.useful_width > 1:
            for request in itertools.takewhile(lambda each: each.state is None and not each.isolate, upcoming()):
                if request.task not in self._started:
                    self._started[request.task] = self._submit(reads, request)

    def _submit(self, reads: ConcurrentReads, request: LaneRequest) -> dict[int, "_Chunk"]:
        known_bad = request.substitution.known_bad if request.substitution else {}
        calls = self._runner.calls(request.index, known_bad)
        info = self._runner.info_by_position(*request.batch_seed) if request.batch_seed else None
        offsets, size = list(calls), self._chunk_samples(reads, request, len(calls))
        parts: dict[int, _Chunk] = {}
        for start in range(0, len(offsets), size):
            chunk = _Chunk([calls[offset] for offset in offsets[start : start + size]])
            call = functools.partial(self._info.calling, info, chunk.run) if info else chunk.run
            chunk.read = reads.submit(call, len(chunk.calls))
            parts |= dict.fromkeys(offsets[start : start + size], chunk)
        return parts

    def _chunk_samples(self, reads: ConcurrentReads, request: LaneRequest, samples: int) -> int:
        """Return how many samples a thread reads in one go. Handing each one over costs more than a quick read does.

        A chunk that draws would wait for its turn with its later samples unread, so drawing samples go one by one.
        """
        width = reads.useful_width
        if width == 1 or reads.has_drawn or request.substitution or self._runner.spec.times_samples:
            return 1
        chunks = max(1, round(width / max(1, len(self._started))))
        return max(1, min(_MAX_CHUNK_SAMPLES, -(-samples // chunks)))

    def _give_up(self, error: DrawOrderError) -> None:
        self.close()
        self._has_given_up = True
        text = (
            f"reading one sample at a time in spite of fetch_concurrency, because {error}. The batches are unchanged. "
            "To fix it, draw through the functions of `torch`, `numpy.random` or `random`, after the read."
        )
        self._notify("concurrency", text)

    def close(self) -> None:
        self.cancel()
        self._progress.set_concurrent(False)
        reads, self._reads, self.concurrent_bytes = self._reads, None, 0
        if reads:
            reads.close()


class _Chunk:
    """Consecutive samples that one thread reads, up to the first that raises."""

    read: Read | None = None

    def __init__(self, calls: list[Callable[[], Any]]) -> None:
        self.calls = calls
        self._samples: deque[Any] = deque()

    def run(self) -> None:
        self._samples.clear()  # A run that was interrupted starts again.
        for call in self.calls:
            self._samples.append(call())

    def next_sample(self, poll: Callable[[], None] | None = None) -> Any:
        if read := self.read:
            self.read, self._error = None, None
            try:
                read.result(poll)
            except DrawOrderError:
                raise
            except Exception as error:
                self._error = error
        if self._samples:
            return self._samples.popleft()
        try:
            raise self._error  # type: ignore[misc]
        finally:
            del self._error  # Its traceback holds this object.


class _InfoByThread:
    """What `get_worker_info()` gives while batches that are seeded by position overlap, each with its own seed."""

    def __init__(self) -> None:
        self.usual: Any = None
        self._local = threading.local()

    def calling(self, info: Any, call: Callable[[], Any]) -> Any:
        self._local.info = info
        try:
            return call()
        finally:
            self._local.info = None

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(self._local, "info", None) or self.usual, name)
