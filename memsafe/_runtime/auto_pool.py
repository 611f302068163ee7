"""The pool for `num_workers="auto"`, with a short way for while the core has chosen to load in this process.

Such batches take microseconds and cannot be made again elsewhere, so they are no tasks: the core hears only their cost.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from time import perf_counter

from memsafe._base.text import KIB
from memsafe._core import events, tuning
from memsafe._executors.inline import measured
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes.jobs import Job
from memsafe._lanes.state import LaneState
from memsafe._runtime.driver import Delivery, Pool

# Small batches are made several at a time, which spreads the cost of putting the caller's state aside.
_RUN_BATCHES, _RUN_BYTES = 16, 384 * KIB
_MEASURING_SECONDS = 0.02
_NO_STATE = LaneState()


class AutoPool(Pool):
    _run_batches, _unmeasured_runs = 1, 0
    _measured_at = _confirmed_at = _step_seconds = 0.0

    def start_epoch(self, states: Sequence[LaneState], exhausted: Sequence[int], batches_to_come: int | None) -> None:
        self._withheld: deque[Job] = deque()
        """They follow the core's tasks."""
        self._made: deque[Delivery] = deque()
        self._confirmed_at = 0.0
        super().start_epoch(states, exhausted, batches_to_come)

    def add(self, jobs: Iterable[Job]) -> None:
        self._withheld.extend(jobs)
        super().add(() if tuning.loads_inline(self._state) else self._release())

    def take(self) -> Delivery:
        if not self._made:
            if self._withheld and not super().has_batches:
                self._make_run()
            if self._withheld and not tuning.loads_inline(self._state):
                super().add(self._release())
        return self._made[0] if self._made else super().take()

    def confirm(self, next_job: Job | None, sampler_ended: bool) -> None:
        if self._made:
            self._made.popleft()
            self._confirmed_at = 0.0 if self._made else perf_counter()
        else:
            with self._lock:
                is_inline = tuning.loads_inline(self._state)
                if is_inline and (queued := tuning.last_jobs_if_queued(self._state)):
                    self._withheld.extendleft(reversed(queued))
                    super().abandon_epoch()
                is_withheld = is_inline or self._withheld
                super().confirm(None if is_withheld else next_job, sampler_ended)
            next_job = next_job if is_withheld else None
        if next_job:
            self._withheld.append(next_job)

    def abandon_epoch(self) -> None:
        self._withheld.clear()
        self._made.clear()
        super().abandon_epoch()

    @property
    def has_batches(self) -> bool:
        return bool(self._made or self._withheld) or super().has_batches

    def _release(self) -> list[Job]:
        jobs = [*self._withheld]
        self._withheld.clear()
        return jobs

    def _make_run(self) -> None:
        state, now = self._state, perf_counter()
        if self._confirmed_at:
            self._step_seconds = now - self._confirmed_at
        if objections := self._inline.objections():
            with self._lock:
                self._run(*objections)
        if not tuning.loads_inline(state):
            return
        jobs = [self._withheld.popleft() for _ in range(min(self._run_batches, len(self._withheld)))]
        self._unmeasured_runs += 1
        if now - self._measured_at < _MEASURING_SECONDS and state.tuner and state.tuner.has_settled:
            self._make(jobs)
            return
        with measured(len(jobs)) as cost:
            self._make(jobs)
        size_bytes = data_bytes(self._made[0].batch)
        self._run_batches = max(1, min(_RUN_BATCHES, _RUN_BYTES // (1 + size_bytes))) if cost.is_quick else 1
        # The runs that were not measured are taken to have grown as this one did.
        before_bytes = cost.after_bytes - self._unmeasured_runs * (cost.after_bytes - cost.before_bytes)
        run = events.InlineRun(timing=cost.timing, step_seconds=self._step_seconds, position=jobs[-1].position, now=now)
        with self._lock:
            self._run(events.InlineMeasured(before_bytes=before_bytes, after_bytes=cost.after_bytes, run=run))
            if tuning.loads_inline(state) and (state.plan_is_stale or self._processes.has_workers):
                self._poll(0)
        self._unmeasured_runs, self._measured_at = 0, perf_counter()

    def _make(self, jobs: list[Job]) -> None:
        stages, pins = self._stages, self._state.memory.decision.plan.pin_memory
        for job, result in zip(jobs, self._inline.make_by_position(jobs), strict=True):
            try:
                self._made.append(Delivery(job, _NO_STATE, result, stages.finish(-1, result, pins)))
            except Exception as error:
                self._made.append(Delivery(job, _NO_STATE, result, None, error.with_traceback(None)))
