"""Answers one request in a worker: makes the batch, packs it, and measures what that cost."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._base.text import MIB, format_bytes
from memsafe._core.estimate import Report
from memsafe._core.model import BadSample
from memsafe._inspection import audits
from memsafe._inspection.growth import Growth
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes import collation
from memsafe._lanes.concurrent_reader import Upcoming
from memsafe._lanes.fetch import OnSample
from memsafe._lanes.gather import as_list, can_gather
from memsafe._lanes.jobs import LaneRequest, samples_in
from memsafe._lanes.progress import Progress
from memsafe._lanes.restore import NeedsNewWorker
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.spec import WorkerSpec
from memsafe._system import blas, processes
from memsafe._system.channel import ref
from memsafe._transport import protocol
from memsafe._transport.errors import wrap_error
from memsafe._transport.packing import Packer
from memsafe._transport.protocol import FetchRequest
from memsafe._worker import auto_check
from memsafe._worker.self_monitor import SelfMonitor

_EARLY_SAMPLES = 2
_REPLAY_REPORT_SECONDS = 0.1
_LEAST_NAMED_GROWTH_BYTES = 8 * MIB
_WASTED_THREADS = (
    "a worker spends {:.0%} of its CPU time in extra native threads, such as those of NumPy's BLAS or OpenCV, although "
    "the workers already fill the CPUs. The batches are unchanged. To fix it, set OMP_NUM_THREADS=1, call "
    '`cv2.setNumThreads(0)`, or pass num_workers="auto", which keeps BLAS to one thread.'
)

Send = Callable[[tuple[Any, ...]], None]


class BatchMaker:
    """Turns each `FetchRequest` into a `Reply`, with the batch or its error and the changes to the lane's state."""

    def __init__(self, spec: WorkerSpec, packer: Packer, monitor: SelfMonitor, progress: Progress, send: Send) -> None:
        self._spec, self._packer, self._monitor, self._progress, self._send = spec, packer, monitor, progress, send
        self.runner = LaneRunner(
            spec,
            collation.Stacker(packer.empty),
            progress,
            on_replayed=self._note_replayed,
            on_first_row=lambda changes: send(protocol.Advanced(state_changes=changes)),
            notify=lambda topic, text: send(protocol.Notice(topic=topic, text=text)),
        )
        self._buffer_name: str | None = None
        if spec.by_position and not can_gather(spec.dataset, in_worker=True):
            blas.limit_threads_for_good()
        self._threads = blas.NativeThreadWatch() if spec.fills_cpus and not spec.by_position else None
        self._has_started, self._advanced_at = False, time.monotonic()
        self._growth: Growth | None = None
        self._named_bytes, self._what_grew = _LEAST_NAMED_GROWTH_BYTES // 2, ""

    def start_lane(self, lane: int) -> None:
        with self._starting(lane):
            self.runner.start_lane(lane)

    def make(self, request: FetchRequest, upcoming: Upcoming) -> protocol.Reply:
        lane_request, concurrent = LaneRequest._make(request.lane_request), self.runner.concurrent
        packer, monitor, progress = self._packer, self._monitor, self._progress
        monitor.start(request.ceiling_bytes)
        self._buffer_name = request.buffer_name
        packer.begin(request.buffer_name)
        progress.begin(0)
        outcome: tuple[Any, ...]
        audit_sample, size_bytes, suits_caller = None, 0, None
        try:
            self._get_ready(lane_request)
            if self.runner.has_just_checked:
                self.runner.has_just_checked, timing = False, None
                monitor.lap()
                outcome = protocol.Checked()
            else:
                outcome, size_bytes, timing, audit_sample, suits_caller = self._make(request, lane_request, upcoming)
        except Exception as error:
            outcome = self._failure(lane_request.lane, error)
            timing = monitor.lap()
            monitor.failed_batches += 1
            packer.forget([buffer.name for buffer in packer.created])
            packer.begin(None)
        progress.begin(0)
        monitor.batches += 1
        if self._threads and monitor.batches.bit_count() == 1 and (share := self._threads.wasted_share()):
            self._threads = None
            self._send(protocol.Notice(topic="native threads", text=_WASTED_THREADS.format(share)))
        if concurrent:
            monitor.read_bytes, monitor.concurrent_bytes = concurrent.read_bytes, concurrent.concurrent_bytes
        report, paused = self._check(request, size_bytes)
        paused = paused or type(outcome) in (protocol.Checked, protocol.NeedsNewWorker)
        if paused and concurrent:
            concurrent.cancel()
        return protocol.Reply(
            task=lane_request.task,
            outcome=protocol.encode(outcome),
            new_buffers=[ref(buffer) for buffer in packer.created],
            state_changes=None
            if lane_request.batch_seed or type(outcome) is protocol.Checked
            else self.runner.changes(),
            timing=timing,
            report=report,
            paused=paused,
            audit_sample=audit_sample,
            suits_caller=suits_caller,
            restored=self.runner.restored,
        )

    def _make(self, request: FetchRequest, lane_request: LaneRequest, upcoming: Upcoming) -> tuple[Any, ...]:
        """Return the outcome, the batch's size, its timing, its audit, and whether the caller could have made it."""
        spec, packer, check = self._spec, self._packer, self._check_for_auto(request, lane_request)
        audit = (
            audits.BatchAudit(spec.dataset, spec.collate_fn, self.runner.dataset_generators) if request.audit else None
        )
        bad_samples: Sequence[BadSample]
        if lane_request.batches > 1:
            batch, bad_samples = self._make_group(lane_request), ()
        else:
            batch, bad_samples = self.runner.make(lane_request, self._observer(request, lane_request.index), upcoming)
        try:
            packed = packer.pack(batch)
        except Exception as error:
            if lane_request.batches > 1:
                raise
            batch, bad_samples = self.runner.make_sendable(lane_request, batch, error)
            packed = packer.pack(batch)
        del batch
        audit_sample = audit and audit.evidence(as_list(lane_request.index), packer.digest(packed))
        outcome = protocol.Ok(packed=tuple(packed), bad_samples=bad_samples, history_check=check and check[:3])
        suits_caller = bool(check and check.suits_caller) if request.checks_caller else None
        return outcome, packed.size_bytes, self._monitor.lap(), audit_sample, suits_caller

    def _make_group(self, request: LaneRequest) -> Any:
        assert request.batch_seed
        base_seed, first = request.batch_seed
        batches: list[Any] = []
        for position, index in enumerate(request.index, first):
            if batches:
                self.runner.prepare_by_position(base_seed, position)
            batches.append(self.runner.fetch(index)[0])
        return batches

    def _check_for_auto(self, request: FetchRequest, lane_request: LaneRequest) -> auto_check.AutoCheck | None:
        is_troubled = lane_request.isolate or (lane_request.substitution and lane_request.substitution.known_bad)
        if is_troubled or not (request.checks_caller or request.batches_to_check):
            return None
        try:
            if self.runner.concurrent:
                self.runner.concurrent.close()
            return auto_check.check(self.runner, lane_request, request.batches_to_check, self._note_replayed)
        finally:
            self._monitor.lap()  # The check's time is not the batch's.
            self._monitor.start(request.ceiling_bytes)

    def close(self) -> None:
        """Release the dataset, so that its `__del__` and the `finally` blocks of an unfinished `__iter__` run."""
        del self.runner, self._spec, self._growth

    def report(self) -> Report:
        """Return a memory report. To bound the cost, it looks for what has grown only when the growth has doubled."""
        report = self._monitor.report()
        if self._growth and report.batches > 1 and report.allocated_bytes >= 2 * self._named_bytes:
            self._named_bytes, self._what_grew = report.allocated_bytes, self._growth.describe()
        return report._replace(what_grew=self._what_grew)

    def _get_ready(self, request: LaneRequest) -> None:
        if self._has_started:
            self.runner.ready(request)
        else:
            with self._starting(request.lane):
                self.runner.ready(request)
        if self._growth is None:
            self._growth = Growth(self._spec.dataset, self._spec.collate_fn)

    @contextlib.contextmanager
    def _starting(self, lane: int) -> Iterator[None]:
        self._has_started, cpus = True, processes.affinity()
        if not self._spec.by_position:  # As in stock, this seeds the accelerators' generators too.
            torch.manual_seed(self._spec.base_seed + lane)
        yield
        if processes.affinity() != cpus and self._spec.by_position:
            processes.set_affinity(cpus)  # Every worker has the id 0, so all have chosen the same CPUs.
        elif processes.affinity() != cpus:
            with contextlib.suppress(ConnectionError):
                self._send(protocol.OwnCpus())

    def _observer(self, request: FetchRequest, index: Any) -> OnSample | None:
        if request.sample_limit_bytes:
            return _SampleSizeLimit(request.sample_limit_bytes)
        length = 0 if request.ceiling_bytes else samples_in(index)
        return (
            _EarlyEstimator(self._monitor, length, self._send)
            if self._spec.batched and length > _EARLY_SAMPLES
            else None
        )

    def _failure(self, lane: int, error: Exception) -> tuple[Any, ...]:
        if isinstance(error, StopIteration) and self._spec.iterable:
            return protocol.Exhausted()
        if isinstance(error, NeedsNewWorker):
            return protocol.NeedsNewWorker()
        wrapped = wrap_error(f"in DataLoader worker process {lane}")
        if is_out_of_memory(error):
            return protocol.OutOfMemory(error=wrapped, sample=self._progress.sample_to_blame)
        return protocol.Raised(error=wrapped)

    def _note_replayed(self) -> None:
        """Discard a replayed batch, so that the next one can use its shared buffer."""
        self._packer.forget([buffer.name for buffer in self._packer.created])
        self._packer.begin(self._buffer_name)
        self._progress.begin(0)
        if time.monotonic() - self._advanced_at > _REPLAY_REPORT_SECONDS:
            self._advanced_at = time.monotonic()
            self._send(protocol.Advanced(state_changes=None))

    def _check(self, request: FetchRequest, size_bytes: int) -> tuple[Report | None, bool]:
        """Return a memory report if one is due, and whether to pause because the next batch could exceed the plan."""
        outsized = size_bytes > request.batch_bytes
        if not outsized and not self._monitor.is_due(request.ceiling_bytes):
            return None, False
        before, report = self._monitor.last, self.report()
        rise_bytes = max(0, report.usage.private_bytes - before.usage.private_bytes)
        gain_bytes = rise_bytes // max(1, report.whole_batches - before.whole_batches)
        return (
            report,
            outsized or report.usage.private_bytes + report.working_bytes + gain_bytes > request.ceiling_bytes,
        )


class _EarlyEstimator:
    """Estimates a batch's cost from its first samples, so that the pool can start more workers sooner."""

    def __init__(self, monitor: SelfMonitor, length: int, send: Send) -> None:
        self._monitor, self._length, self._send = monitor, length, send
        self._growths_bytes: list[int] = []
        self._timing = 0.0, 0.0

    def __call__(self, sample: Any) -> None:
        if len(self._growths_bytes) >= _EARLY_SAMPLES:
            return
        # The first sample's time includes the worker's set-up, which would hide how much a sample waits.
        before, self._timing = self._timing, self._monitor.lap() or (0.0, 0.0)
        seconds, waited_seconds = (max(0.0, now - then) for now, then in zip(self._timing, before, strict=True))
        self._growths_bytes.append(self._monitor.possible_growth_bytes)
        if len(self._growths_bytes) == _EARLY_SAMPLES:
            first_bytes, both_bytes = self._growths_bytes
            batch_bytes = self._length * data_bytes(sample)
            working_bytes = first_bytes + max(batch_bytes, self._length * (both_bytes - first_bytes))
            self._send(
                protocol.EarlyEstimate(
                    working_bytes=working_bytes, batch_bytes=batch_bytes, seconds=seconds, waited_seconds=waited_seconds
                )
            )


class _SampleSizeLimit:
    """Raises `MemoryError` for a sample that alone exceeds a limit, counting its peak and its copy in the batch."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._start()

    def __call__(self, sample: Any) -> None:
        kept_bytes = processes.rough_own_usage().private_bytes - self._before_bytes
        needed_bytes = max(kept_bytes + processes.bytes_below_peak() - self._below_bytes, 0) + data_bytes(sample)
        if needed_bytes > self._limit_bytes:
            raise MemoryError(f"this sample alone needs {format_bytes(needed_bytes)}")
        self._start()

    def _start(self) -> None:
        processes.forget_peak()
        self._before_bytes, self._below_bytes = processes.rough_own_usage().private_bytes, processes.bytes_below_peak()
