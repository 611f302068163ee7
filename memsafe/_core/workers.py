"""The one table of worker processes."""

import enum
import itertools
from dataclasses import dataclass

from memsafe._core.estimate import Report
from memsafe._core.events import Activity

INLINE = 0
"""Stands for the caller's own process, which is in no table."""


class WorkerState(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    TRIMMING = enum.auto()
    STOPPING = enum.auto()
    """Told to go. It holds its memory until it has."""


STARTING, READY, TRIMMING, STOPPING = WorkerState


@dataclass(eq=False, slots=True)
class Silence:
    """A stretch in which a worker owes an answer."""

    since: float
    activity: Activity | None = None
    """As last probed."""
    sample_since: float = 0.0
    idle_since: float = 0.0
    idle_cpu_seconds: float = 0.0
    is_blocked: bool = False
    """In each of the last two probes."""
    stack_requests: int = 0
    has_warned: bool = False
    backups: int = 0
    next_backup_at: float = 0.0
    lacks_room: bool = False
    """For a backup. An idle worker that goes to make room must not be replaced."""
    needs_spawn: bool = False
    backup_failed: bool = False


@dataclass(eq=False, slots=True)
class Worker:
    id: int
    number: int
    """The lowest that no other worker had. It stands in for a lane's id where batches are seeded by position."""
    spawned: bool
    state: WorkerState = STARTING
    lane: int | None = None
    """The lane that it hosts: the one whose state it will have after its tasks."""
    has_state: bool = False
    is_backup: bool = False
    replies: int = 0
    batches: int = 0
    """Not counting errors, or the end of a shard."""
    report: Report | None = None
    untrimmed: bool = False
    unreported_bytes: int = 0
    """How much it may have grown since its report, and still be below the ceilings that it was given."""
    silence: Silence | None = None
    left_a_task: bool = False
    """It was told to go in the middle of a batch."""
    kill_at: float | None = None

    @property
    def has_worked_since_report(self) -> bool:
        return self.replies > (self.report.batches if self.report else 0)


class WorkerTable:
    def __init__(self) -> None:
        self.all: dict[int, Worker] = {}
        self.active: list[Worker] = []
        """Those that take tasks, oldest first: neither stopping nor a backup."""
        self.hosts: dict[int, Worker] = {}
        self.last_removed = INLINE
        self._ids = itertools.count(INLINE + 1)

    def add(self, *, spawned: bool, is_backup: bool = False) -> Worker:
        taken = {worker.number for worker in self.all.values() if worker.state is not STOPPING}
        number = next(number for number in itertools.count() if number not in taken)
        worker = Worker(next(self._ids), number, spawned, is_backup=is_backup)
        self.all[worker.id] = worker
        if not is_backup:
            self.active.append(worker)
        return worker

    def host(self, worker: Worker, lane: int | None, *, has_state: bool = False) -> None:
        if worker.lane is not None:
            del self.hosts[worker.lane]
        if lane is not None and (previous := self.hosts.get(lane)):
            previous.lane = None
        worker.lane, worker.has_state = lane, has_state
        if lane is not None:
            self.hosts[lane] = worker

    def promote(self, backup: Worker) -> None:
        backup.is_backup = False
        self.active.append(backup)

    def mark_stopping(self, worker: Worker, kill_at: float | None) -> None:
        self.host(worker, None)
        if worker in self.active:
            self.active.remove(worker)
        worker.state, worker.kill_at, worker.is_backup, worker.silence = STOPPING, kill_at, False, None

    def remove(self, worker: Worker) -> None:
        del self.all[worker.id]
        self.last_removed = worker.id
