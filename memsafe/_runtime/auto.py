"""`num_workers="auto"`: each batch is seeded from its position, so any process may make any batch."""

import itertools
import time

from memsafe._base.text import MIB
from memsafe._core.tuner import Tuner
from memsafe._executors.processes import Crew, Worker
from memsafe._parity.leaves import data_bytes
from memsafe._parity.schedule import Lane, Schedule, Task
from memsafe._parity.spec import WorkerSpec
from memsafe._runtime import refusals
from memsafe._runtime.dispatch import Dispatcher
from memsafe._runtime.governor import Governor
from memsafe._runtime.reporter import Reporter
from memsafe._system import processes
from memsafe._transport.slabs import Slabs

_WINDOW_INDICES, _MIN_WINDOW_BATCHES, _MAX_WINDOW_BATCHES = 1 << 20, 16, 256
_TUNING_SECONDS = 0.05
_EAGER_BATCHES = 16
# Quick batches are queued deeper, so that a worker need not be woken for each.
_QUICK_BATCH_SECONDS, _QUICK_PREFETCH_FACTOR = 0.002, 8
_RUN_BATCHES, _RUN_BYTES = 16, MIB
_MAX_INLINE_GROWTH_BYTES = 256 * MIB


def window_batches(batch_size: object) -> int:
    """How far ahead the sampler is drawn from. The machine has no say: a sampler may share the loop's generator."""
    fitting = _WINDOW_INDICES // batch_size if isinstance(batch_size, int) and batch_size > 0 else _MAX_WINDOW_BATCHES
    return max(_MIN_WINDOW_BATCHES, min(_MAX_WINDOW_BATCHES, fitting))


class AutoDispatcher(Dispatcher):
    def __init__(
        self, spec: WorkerSpec, crew: Crew, slabs: Slabs, governor: Governor, reporter: Reporter, tuner: Tuner
    ) -> None:
        super().__init__(spec, crew, slabs, governor, reporter)
        self._tuner = tuner
        self._prefetch_factor = governor.terms.request.prefetch_factor or 1
        self._tuned_at, self._is_quick = 0.0, False
        self._steps = self._inline_runs = self._inline_growth_bytes = self._first_inline_bytes = 0

    def start_epoch(self, schedule: Schedule, datapipe_seed: int | None) -> None:
        self.schedule = schedule
        self._tuner.start_epoch()
        self.review()
        self._tune()
        super().start_epoch(schedule, datapipe_seed)

    def drop_unsent(self) -> None:
        """No batch moves the state of another, so those that were never started need not be made."""
        for task in self.schedule.unsent:
            self.schedule.pending.remove(task)
        self.schedule.unsent.clear()

    def note_step(self, seconds: float, now: float) -> None:
        self._tuner.note_step(seconds)
        self._steps += 1
        if self._steps <= _EAGER_BATCHES or now - self._tuned_at > _TUNING_SECONDS:
            self._tuned_at = now
            self._tune()

    def note_timing(self, worker: Worker, seconds: float, waited_seconds: float) -> None:
        # A worker's first batch pays for its start.
        if self._tuner.workers and (worker.batches > 1 or not self._tuner.batch_seconds):
            self._tuner.note_batch(seconds, waited_seconds)

    def note_ready(self, worker: Worker) -> None:
        if not self._crew.forks:
            self._tuner.start_seconds = time.monotonic() - worker.started_at

    def note_open_files(self) -> None:
        """Opened in the caller, they would be shared by every later fork."""
        self._tuner.may_inline = self._tuner.may_inline and not self._crew.forks

    def _tune(self) -> None:
        tuner, governor, workers = self._tuner, self._governor, self._crew.workers
        started = len(workers) if self._steps else 0
        wanted = min(tuner.propose(self.schedule.batches_left, started), self.process_cap)
        if batch_seconds := tuner.batch_seconds:
            self._is_quick = batch_seconds < _QUICK_BATCH_SECONDS and governor.estimate.batch_bytes < MIB
        prefetch_factor = max(self._prefetch_factor, _QUICK_PREFETCH_FACTOR * self._is_quick)
        if governor.retarget(wanted, prefetch_factor):
            tuner.settle_on(governor.terms.request.num_workers)
            self.starting_more = True
            self.review()
        self.starting_more = self.starting_more or len(workers) < tuner.workers
        if governor.terms.request.may_restart:
            self._dismiss_idle(len(workers) - tuner.workers)

    def dismiss(self, lane: Lane) -> None:
        if not self.schedule.unsent:
            self._dismiss_idle(len(self._crew.workers))

    def _dismiss_idle(self, at_most: int) -> None:
        for worker in [worker for worker in reversed(self._crew.workers) if not worker.orders][: max(0, at_most)]:
            self._crew.dismiss(worker)

    def _start_ahead(self) -> None:
        """One process for each call, so that it is at work while the next is being forked."""
        workers = self._crew.workers
        wanted = min(self._governor.startable(), self._tuner.workers, self.process_cap)
        self.starting_more = len(workers) < wanted and bool(self.schedule.unsent or not self.schedule.pulled)
        if self.starting_more:
            self._start_one()

    def _start_one(self) -> None:
        taken = {worker.number for worker in self._crew.workers}
        started_at = time.monotonic()
        try:
            worker = self._start(None)
        except TypeError as error:  # It may have been a read in this process that made the dataset unpicklable.
            if not self._inline_runs:
                raise
            self.cannot_start(str(error).rstrip("."))
            return
        if worker:
            worker.number = next(number for number in itertools.count() if number not in taken)
            if self._crew.forks:
                self._tuner.start_seconds = (self._tuner.start_seconds + 2 * (time.monotonic() - started_at)) / 2

    def _may_make(self, worker: Worker, task: Task) -> bool:
        return True

    def _place(self, task: Task, by_caller: bool, awaited: bool) -> bool:
        tuner, crew = self._tuner, self._crew
        workers = crew.workers[: tuner.workers]
        if tuner.may_inline and not crew.forks:  # The loop need not wait for a spawn.
            workers = [worker for worker in workers if worker.ready]
        worker = min(workers, key=lambda each: len(each.orders), default=None)
        if worker is None and len(crew.workers) < min(1, tuner.workers, self.process_cap):
            if by_caller:
                self._start_one()
            return by_caller and self._place(task, by_caller, awaited)
        if worker is None:
            if awaited:
                self._run_inline(task)
            return awaited
        has_slot, prefetch_factor = self._has_slot(worker), self._governor.decision.plan.prefetch_factor or 1
        if has_slot:
            refusals.check(worker, self._governor, self._slabs.held_bytes)
        if not has_slot or not self._may_queue(worker) or len(worker.orders) >= prefetch_factor:
            return False
        self._send(worker, task, worker.number, None)
        return True

    def _run_inline(self, task: Task) -> None:
        """Quick batches are made several at a time, which spreads the cost of putting the caller's state aside."""
        tasks, estimate = [task], self._governor.estimate
        if self._is_quick and self._tuner.workers == 0:
            tasks += itertools.islice(
                self.schedule.unsent, 1, min(_RUN_BATCHES, _RUN_BYTES // (1 + estimate.batch_bytes))
            )
        self._inline_runs += 1
        before_bytes = processes.rough_own_usage().private_bytes
        started_at, cpu_seconds, queued_seconds = time.perf_counter(), time.thread_time(), processes.queued_seconds()
        self._in_this_process().run(tasks, self.schedule.base_seed)
        for extra in tasks[1:]:
            self.schedule.unsent.remove(extra)
        seconds = max(1e-9, time.perf_counter() - started_at - (processes.queued_seconds() - queued_seconds))
        waited_seconds = max(0.0, seconds - (time.thread_time() - cpu_seconds) - processes.CPU_TICK_SECONDS)
        self._tuner.note_batch(seconds / len(tasks), waited_seconds / len(tasks))
        estimate.note_batch(data_bytes(task.batch), 0)
        self._watch_for_leak(before_bytes)

    def _watch_for_leak(self, before_bytes: int) -> None:
        """Growth counts if it came while batches were made, and stayed. Only a worker can be cured of it."""
        after_bytes = processes.rough_own_usage().private_bytes
        self._first_inline_bytes = self._first_inline_bytes or after_bytes
        growth_bytes = self._inline_growth_bytes + after_bytes - before_bytes
        self._inline_growth_bytes = max(0, min(growth_bytes, after_bytes - self._first_inline_bytes))
        allowed_bytes = min(_MAX_INLINE_GROWTH_BYTES, self._governor.decision.tightest.allowance_bytes // 2)
        if self._inline_growth_bytes > allowed_bytes:
            self._tuner.may_inline = False
            self._tuned_at = 0.0

    def _batch_seed(self, task: Task) -> tuple[int, int]:
        return self.schedule.base_seed, task.position
