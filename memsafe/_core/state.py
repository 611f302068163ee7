"""The core's state for one pool, and the few actions that all parts of the core share."""

import enum
from typing import Any

from memsafe._core import commands
from memsafe._core.estimate import UsageEstimate
from memsafe._core.events import Limits
from memsafe._core.memory import MemoryController
from memsafe._core.model import Check, PoolConfig, Restored
from memsafe._core.tasks import Task, TaskTable
from memsafe._core.tuner import Tuner
from memsafe._core.workers import Worker, WorkerTable

GRACE_SECONDS = 5.0
"""How long a worker may take to finish its batch before it is killed: it may be writing a file. Stock waits as long."""
_NEVER = float("-inf")
# Ticks come far more often than this. After a longer gap this process was suspended, and its workers probably too.
_LONGEST_GAP_SECONDS, _USUAL_GAP_SECONDS = 0.25, 0.02


class Drain(enum.Enum):
    """How far a pool that is short of memory has come in draining. Any new request sends it back to the start."""

    WAITING_FOR_WORKERS = enum.auto()
    AT_REST = enum.auto()
    """The limits have been read with nothing running."""
    ASKING_OTHERS = enum.auto()
    OTHERS_ANSWERED = enum.auto()


class PoolState:
    def __init__(self, config: PoolConfig, estimate: UsageEstimate, tuner: Tuner | None, reading: Limits) -> None:
        self.config, self.estimate, self.tuner = config, estimate, tuner
        self.tasks, self.workers = TaskTable(), WorkerTable()
        self.memory = MemoryController(config, estimate, reading)
        self.commands: list[Any] = []
        self.now = 0.0
        self.unsuspended_seconds = 0.0
        """A clock that stands still while the job is suspended. Every deadline is on it."""
        self.failure: Exception | None = None
        """The error that ends the epoch. It is raised once the loop has had the batches that are ready."""

        self.plan_is_stale = False
        """Whether the plan must be made again. Any module may set it, and only a new reading clears it."""

        # These describe the loop, and are kept by `machine`.
        self.waiting_since: float | None = None
        """When the loop began to wait for a batch, on `unsuspended_seconds`, or None if it is not waiting."""
        self.delivered_at: float | None = None
        self.delivered_batches = 1
        self.longest_step_seconds = 0.0
        self.replied_at: float | None = None
        """When a worker last replied, on `unsuspended_seconds`. It is None from a reply until the next tick."""
        self.first_task_of_epoch = 0
        self.sampler_ended = self.has_read_samples = False
        self.batches_to_come: int | None = None
        self.used_at = _NEVER
        self.replan_at: float | None = None

        # Kept by `stalls`.
        self.probed_at = self.checked_at = _NEVER

        # Kept by `admission`.
        self.leak_check_until: float | None = None

        # Kept by `pressure`.
        self.drain = Drain.WAITING_FOR_WORKERS
        self.others_deadline = _NEVER
        self.release_asked_for_memory: bool | None = None
        self.is_paused_for_memory = False
        """Whether the pool has stopped its workers to free memory. It starts nothing until the loop asks again."""

        # Kept by `recovery`.
        self.process_cap = config.lanes
        self.failed_starts = 0
        self.restored: Restored | None = None
        """What the checked restores have shown so far."""

    @property
    def is_idle(self) -> bool:
        return self.is_paused_for_memory or (not self.tasks.pending and self.tasks.added > self.first_task_of_epoch)

    def set_time(self, now: float) -> None:
        gap_seconds, self.now = now - self.now, now
        self.unsuspended_seconds += gap_seconds if gap_seconds <= _LONGEST_GAP_SECONDS else _USUAL_GAP_SECONDS

    def emit(self, command: object) -> None:
        self.commands.append(command)

    def start_worker(self, init_lane: int | None = None) -> Worker:
        worker = self.workers.add()
        self.emit(commands.Start(worker=worker.id, init_lane=init_lane))
        return worker

    def stop_worker(self, worker: Worker, *, kill: bool = False) -> None:
        self.dismiss(worker, None if kill else self.unsuspended_seconds + GRACE_SECONDS)
        self.emit(commands.Kill(worker.id) if kill else commands.Stop(worker.id))

    def dismiss(self, worker: Worker, kill_at: float | None = None) -> None:
        """Take a worker out of service, and queue its tasks again."""
        worker.left_a_task = worker.left_a_task or worker.id in self.tasks.attempts
        self.tasks.recall(worker.id)
        self.workers.mark_stopping(worker, kill_at)
        self.plan_is_stale = self.plan_is_stale or bool(self.tasks.queued)

    def submit(self, task: Task, worker: Worker) -> None:
        memory, faults, by_position = self.memory, task.faults, self.config.by_position
        self.tasks.run(task, worker.id)
        request = commands.Submit(
            worker=worker.id,
            task=task.id,
            job=task.job,
            lane=worker.number if by_position else task.lane.id,
            state=None if worker.has_state or by_position else task.lane.state,
            buffer_bytes=self.estimate.buffer_bytes,
            ceiling_bytes=memory.ceiling_bytes(worker),
            batch_bytes=memory.batch_ceiling_bytes,
            spare_bytes=memory.spare_bytes_per_worker,
        )
        if request.state is not None:
            request.check = self._check_for(task)
        request.checks_caller = self.tuner is not None and self.tuner.needs_caller_check and task.job.batches == 1
        if faults:
            request.bad_samples, request.isolate = dict(faults.bad_samples), faults.isolate
            if faults.limits_sample_size:
                request.sample_limit_bytes = memory.sample_limit_bytes
        self.commands.append(request)
        worker.has_state = True
        worker.untrimmed = worker.untrimmed or not memory.decision.trims_each_batch
        self.drain = Drain.WAITING_FOR_WORKERS

    def _check_for(self, task: Task) -> Check:
        has_grown = task.lane.was_restarted_for_memory
        if self.restored is Restored.OTHER_BITS:
            return Check.NONE
        # A check makes one batch more, and so adds to a leak.
        if has_grown and (self.restored is Restored.CARRIED or task.lane.is_checked):
            return Check.PASSED
        if not (task.faults and task.faults.failed_check):
            return Check.LAST_BATCH
        # Lanes that share a process would need a replay at every turn.
        is_sharing = min(self.memory.processes, self.process_cap) < self.config.lanes
        return Check.FIRST_BATCH if has_grown or is_sharing else Check.REPLAY

    def warn_of_new_process(self, text: str) -> None:
        self.emit(commands.Warn("new process", text))

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
