"""Runs lanes in the caller's process as a worker would, and restores the caller's state afterwards.

This serves `"auto"` when batches are too cheap to be worth a worker, and any map-style loader that cannot start a
worker. It uses no pool, thread or socket.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._base.text import KIB, MIB
from memsafe._core.commands import Submit
from memsafe._core.model import Check, Restored
from memsafe._core.tuner import QUICK_BATCH_SECONDS, Tuner
from memsafe._executors.base import Result
from memsafe._inspection import randomness
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes import collation
from memsafe._lanes.jobs import Job
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._runtime.caller_stages import CallerStages
from memsafe._runtime.driver import Delivery
from memsafe._sampling.schedule import Lane
from memsafe._system import memory_limits, processes
from memsafe._system.limits import binding
from memsafe._torch import torch_private
from memsafe._transport.errors import unwrap_error, wrap_error
from memsafe._transport.packing import Packer, unpack

# These packages' threads only log, draw progress bars or move bytes. They never use the global generators.
_QUIET_PACKAGES = frozenset({"memsafe", "tqdm", "ipykernel", "IPython", "zmq", "tensorboard", "rich", "pytest_timeout"})
# Small batches are made several at a time, to spread the cost of saving and restoring the caller's state.
_RUN_BATCHES, _RUN_BYTES = 16, 384 * KIB
_MEASURING_SECONDS = 0.02
_MAX_GROWTH_BYTES = 256 * MIB
_MADE, _NO_STATE = Result(), LaneState()


class CallerLane:
    """Makes batches in the caller on demand. With a `tuner`, it times them and stops when the tuner wants a worker."""

    def __init__(
        self,
        spec: WorkerSpec,
        buffers: collation.Buffers,
        stages: CallerStages | None,
        *,
        tuner: Tuner | None,
        is_gathered: bool,
        batches_to_come: int | None,
        budget_bytes: int | None,
        notify: Callable[[str, str], None],
    ) -> None:
        if tuner is None:  # No worker has checked that reading leaves the dataset unchanged.
            spec = replace(spec, dataset=_shallow_copy(spec.dataset))
        self._spec, self._stages, self._tuner = replace(spec, fetch_concurrency=None), stages, tuner
        self._runner = LaneRunner(self._spec, collation.Stacker(buffers.empty), notify=notify)
        self._is_gathered, self._batches_to_come, self._budget_bytes = is_gathered, batches_to_come, budget_bytes
        self._stacks_everything = spec.batched and collation.is_stock_collation(spec.collate_fn)
        self._made: deque[Delivery] = deque()
        self._run_batches, self._unmeasured_runs = 1, 0
        self._measured_at = self._confirmed_at = 0.0

    def take(self, jobs: Iterable[Job], lanes: list[Lane]) -> Delivery | None:
        """Return the first job's batch, or None if workers should take over. It is returned again until `confirm`."""
        if not self._made:
            tuner = self._tuner
            if tuner and not self._is_gathered and has_threads_that_may_draw():
                tuner.record_other_threads()
            if tuner and tuner.workers:
                return None
            run = list(itertools.islice(jobs, self._run_batches))
            if tuner:
                self._make_and_tune(run, lanes, tuner)
            else:
                self._make(run, lanes)
        return self._made[0]

    def confirm(self) -> None:
        self._made.popleft()
        self._confirmed_at = 0.0 if self._made else time.perf_counter()

    def close(self) -> None:
        if self._stages:
            self._stages.close()

    def _make_and_tune(self, jobs: list[Job], lanes: list[Lane], tuner: Tuner) -> None:
        now = time.perf_counter()
        self._unmeasured_runs += 1
        if now - self._measured_at < _MEASURING_SECONDS and tuner.has_settled:
            self._make(jobs, lanes)
            return
        before_bytes, queued_seconds = processes.rough_own_usage().private_bytes, processes.queued_seconds()
        started_at, cpu_seconds = time.perf_counter(), time.thread_time()
        self._make(jobs, lanes)
        seconds, cpu_seconds = time.perf_counter() - started_at, time.thread_time() - cpu_seconds
        seconds = max(1e-9, cpu_seconds, seconds - (processes.queued_seconds() - queued_seconds))
        waited_seconds = max(0.0, seconds - cpu_seconds - processes.CPU_TICK_SECONDS)
        tuner.record_batch(seconds / len(jobs), waited_seconds / len(jobs), in_caller=True)
        fitting = _RUN_BYTES // (1 + data_bytes(self._made[0].batch))
        self._run_batches = max(1, min(_RUN_BATCHES, fitting)) if seconds / len(jobs) < QUICK_BATCH_SECONDS else 1
        if not self._is_gathered:
            self._watch_growth(tuner, before_bytes)
        if not tuner.may_use_caller or (self._confirmed_at and tuner.record_step(now - self._confirmed_at, now)):
            left = self._batches_to_come and max(0, self._batches_to_come - jobs[-1].position)
            tuner.settle_on(tuner.propose(left, 0))
        self._unmeasured_runs, self._measured_at = 0, time.perf_counter()

    def _watch_growth(self, tuner: Tuner, before_bytes: int) -> None:
        """Switch to a worker if the caller's memory keeps growing, since only a worker can be restarted to end a leak.

        The runs that were not measured are assumed to have grown as much as this one.
        """
        after_bytes = processes.rough_own_usage().private_bytes
        grown_bytes = tuner.record_caller_growth(
            after_bytes - self._unmeasured_runs * (after_bytes - before_bytes), after_bytes
        )
        if grown_bytes > MIB:
            free_bytes = binding(memory_limits()).headroom_bytes
            if grown_bytes > min(_MAX_GROWTH_BYTES, free_bytes // 2, (self._budget_bytes or free_bytes) // 2):
                tuner.record_caller_check(False)

    def _make(self, jobs: list[Job], lanes: list[Lane]) -> None:
        made: list[Delivery] = []
        for job in jobs if self._is_gathered and self._tuner else ():
            if (batch := self._runner.gather(job.index)) is None:
                break
            made.append(Delivery(job, _NO_STATE, _MADE, batch))
        if len(made) < len(jobs):
            with self._as_worker():
                made += [self._make_one(job, lanes[job.lane].delivered) for job in jobs[len(made) :]]
        self._made += map(self._staged, made) if self._stages else made

    def _make_one(self, job: Job, state: LaneState) -> Delivery:
        runner, by_position = self._runner, self._spec.by_position
        request = job.request(
            Submit(worker=0, task=0, job=job, lane=job.lane, state=state, check=self._check_for(job)),
            by_position=by_position,
        )
        batch, result, error = None, _MADE, None
        try:
            runner.ready(request)
            batch, bad_samples = runner.make(request)
            batch = batch if self._stacks_everything else self._copy(batch)
            result = Result(bad_samples=bad_samples) if bad_samples else _MADE
        except Exception:
            error = unwrap_error(wrap_error(f"in DataLoader worker process {job.lane}"))
        return Delivery(job, state if by_position else state.updated(runner.changes()), result, batch, error)

    def _check_for(self, job: Job) -> Check:
        started = self._runner.lanes.started
        if self._spec.by_position:
            return Check.LAST_BATCH
        if self._runner.restored is Restored.OTHER_BITS:
            return Check.NONE
        if started.keys() == {job.lane}:  # It has this process to itself, so it has lost no state.
            return Check.PASSED
        return Check.LAST_BATCH if started else Check.REPLAY

    def _staged(self, delivery: Delivery) -> Delivery:
        assert self._stages
        try:
            return delivery if delivery.error else delivery._replace(batch=self._stages.apply(delivery.batch))
        except Exception as error:
            return delivery._replace(batch=None, error=error.with_traceback(None))

    @contextlib.contextmanager
    def _as_worker(self) -> Iterator[None]:
        threads, info = torch.get_num_threads(), torch_private.swap_worker_info(None)
        if threads > 1:  # A worker has one thread, and the thread count can change a floating-point sum.
            torch.set_num_threads(1)
        try:
            with randomness.preserved(), self._dataset_preserved(), self._spec.modes.applied():
                yield
        finally:
            torch_private.swap_worker_info(info)
            if threads > 1:
                torch.set_num_threads(threads)

    @contextlib.contextmanager
    def _dataset_preserved(self) -> Iterator[None]:
        """Put back the generators and the values that a lane changes, since here they are the user's own."""
        if not self._tuner:
            for lane in self._runner.lanes.started.values():
                lane.carried.values.observe(by_reading=False)
            try:
                yield
            finally:
                self._runner.lanes.leave()
            return
        with self._generators.preserved():
            yield

    @functools.cached_property
    def _generators(self) -> DatasetGenerators:
        return DatasetGenerators(self._spec.dataset, self._spec.collate_fn)

    @functools.cached_property
    def _packer(self) -> Packer:
        return Packer()

    def _copy(self, batch: Any) -> Any:
        """Return a copy that shares nothing with the dataset, as a batch from a worker would."""
        packer = self._packer
        *outgrown, last = [*packer.buffers] or [""]
        packer.forget(outgrown)
        packer.begin(last)
        return unpack(packer.pack(batch), lambda *_: None, packer.view, packer.shared)


def has_threads_that_may_draw() -> bool:
    """Return whether another thread may use the global generators or the worker info, which a lane overwrites."""
    return threading.active_count() > 1 and any(map(_may_draw, threading.enumerate()))


def _may_draw(thread: threading.Thread) -> bool:
    if thread is threading.current_thread() or thread.name.startswith("memsafe"):
        return False
    owner = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(owner, "__module__", "")).partition(".")[0] not in _QUIET_PACKAGES


def _shallow_copy(dataset: Any) -> Any:
    """Return a shallow copy, so that a handle opened on first use is not left for later forks to share."""
    kind = type(dataset)
    # A copy's `__del__` would close what the original still uses, and `copy.copy` would obey `__getstate__`.
    if hasattr(kind, "__del__") or any(vars(base).get("__slots__") for base in kind.__mro__):
        return dataset
    try:
        clone = object.__new__(kind)
        vars(clone).update(vars(dataset))
    except TypeError:  # A built-in type, or a subclass of one.
        return dataset
    if isinstance(clone, Subset):
        clone.dataset = _shallow_copy(clone.dataset)
    elif isinstance(clone, ConcatDataset):
        clone.datasets = [_shallow_copy(part) for part in clone.datasets]
    return clone
