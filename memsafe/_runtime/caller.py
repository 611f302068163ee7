"""Gives an iterator its batches from the caller's own process, and times them for the tuner.

This serves `"auto"` when batches are too cheap to be worth a worker, and any map-style loader that cannot start a
worker. It uses no pool, thread or socket.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable

from memsafe._base.text import KIB, MIB
from memsafe._core.tuner import QUICK_BATCH_SECONDS, Tuner
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes.jobs import Job
from memsafe._runtime.caller_runner import CallerRunner
from memsafe._runtime.caller_stages import CallerStages
from memsafe._runtime.driver import Delivery
from memsafe._sampling.schedule import Lane
from memsafe._system import memory_limits, processes
from memsafe._system.limits import binding

# These packages' threads only log, draw progress bars or move bytes. They never use the global generators.
_QUIET_PACKAGES = frozenset({"memsafe", "tqdm", "ipykernel", "IPython", "zmq", "tensorboard", "rich", "pytest_timeout"})
# Small batches are made several at a time, to spread the cost of saving and restoring the caller's state.
_RUN_BATCHES, _RUN_BYTES = 16, 384 * KIB
_MEASURING_SECONDS = 0.02
_MAX_GROWTH_BYTES = 256 * MIB


class CallerLane:
    """Makes batches in the caller on demand. With a `tuner`, it times them and stops when the tuner wants a worker."""

    def __init__(
        self,
        runner: CallerRunner,
        stages: CallerStages | None,
        tuner: Tuner | None,
        is_gathered: bool,
        batches_to_come: int | None,
        budget_bytes: int | None,
    ) -> None:
        self._runner, self._stages, self._tuner = runner, stages, tuner
        self._is_gathered, self._batches_to_come, self._budget_bytes = is_gathered, batches_to_come, budget_bytes
        self.made: deque[Delivery] = deque()
        self._confirmed_at = 0.0

    def take(self, jobs: Iterable[Job], lanes: list[Lane]) -> Delivery | None:
        """Return the first job's batch, or None if workers should take over. It is returned again until `confirm`."""
        if not self.made:
            tuner = self._tuner
            if tuner and not self._is_gathered and has_threads_that_may_draw():
                tuner.record_other_threads()
            if tuner and tuner.workers:
                return None
            run = list(itertools.islice(jobs, self._runner.run_batches))
            if tuner:
                self._make_and_tune(run, lanes, tuner)
            else:
                self._make(run, lanes)
        return self.made[0]

    def confirm(self) -> None:
        self.made.popleft()
        self._confirmed_at = 0.0 if self.made else time.perf_counter()

    def close(self) -> None:
        if self._stages:
            self._stages.close()

    def _make_and_tune(self, jobs: list[Job], lanes: list[Lane], tuner: Tuner) -> None:
        now = time.perf_counter()
        self._runner.unmeasured_runs += 1
        if now - self._runner.measured_at < _MEASURING_SECONDS and tuner.has_settled:
            self._make(jobs, lanes)
            return
        before_bytes, queued_seconds = processes.rough_own_usage().private_bytes, processes.queued_seconds()
        started_at, cpu_seconds = time.perf_counter(), time.thread_time()
        self._make(jobs, lanes)
        seconds, cpu_seconds = time.perf_counter() - started_at, time.thread_time() - cpu_seconds
        seconds = max(1e-9, cpu_seconds, seconds - (processes.queued_seconds() - queued_seconds))
        waited_seconds = max(0.0, seconds - cpu_seconds - processes.CPU_TICK_SECONDS)
        tuner.record_batch(seconds / len(jobs), waited_seconds / len(jobs), in_caller=True)
        tuner.batch_bytes = data_bytes(self.made[0].batch)
        fitting = _RUN_BYTES // (1 + tuner.batch_bytes)
        self._runner.run_batches = (
            max(1, min(_RUN_BATCHES, fitting)) if seconds / len(jobs) < QUICK_BATCH_SECONDS else 1
        )
        if not self._is_gathered:
            self._watch_growth(tuner, before_bytes)
        if not tuner.may_use_caller or (self._confirmed_at and tuner.record_step(now - self._confirmed_at, now)):
            left = self._batches_to_come and max(0, self._batches_to_come - jobs[-1].position)
            tuner.settle_on(tuner.propose(left, 0))
        self._runner.unmeasured_runs, self._runner.measured_at = 0, time.perf_counter()

    def _watch_growth(self, tuner: Tuner, before_bytes: int) -> None:
        """Switch to a worker if the caller's memory keeps growing, since only a worker can be restarted to end a leak.

        The runs that were not measured are assumed to have grown as much as this one.
        """
        after_bytes = processes.rough_own_usage().private_bytes
        grown_bytes = tuner.record_caller_growth(
            after_bytes - self._runner.unmeasured_runs * (after_bytes - before_bytes), after_bytes
        )
        if grown_bytes > MIB:
            free_bytes = binding(memory_limits()).headroom_bytes
            if grown_bytes > min(_MAX_GROWTH_BYTES, free_bytes // 2, (self._budget_bytes or free_bytes) // 2):
                tuner.record_caller_check(False)

    def _make(self, jobs: list[Job], lanes: list[Lane]) -> None:
        made = self._runner.gather(jobs) if self._is_gathered and self._tuner else []
        if len(made) < len(jobs):
            made += self._runner.make(jobs[len(made) :], lanes)
        self.made += map(self._staged, made) if self._stages else made

    def _staged(self, delivery: Delivery) -> Delivery:
        assert self._stages
        try:
            return delivery if delivery.error else delivery._replace(batch=self._stages.apply(delivery.batch))
        except Exception as error:
            return delivery._replace(batch=None, error=error.with_traceback(None))


def has_threads_that_may_draw() -> bool:
    """Return whether another thread may use the global generators or the worker info, which a lane overwrites."""
    return threading.active_count() > 1 and any(map(_may_draw, threading.enumerate()))


def _may_draw(thread: threading.Thread) -> bool:
    if thread is threading.current_thread() or thread.name.startswith("memsafe"):
        return False
    owner = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(owner, "__module__", "")).partition(".")[0] not in _QUIET_PACKAGES
