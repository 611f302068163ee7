"""The table of a pool's workers."""

import enum
import itertools
from dataclasses import dataclass

from memsafe._core.estimate import Report
from memsafe._core.events import Activity


class WorkerState(enum.Enum):
    STARTING = enum.auto()
    READY = enum.auto()
    TRIMMING = enum.auto()
    STOPPING = enum.auto()
    """The worker has been told to stop. It holds its memory until it has exited."""


STARTING, READY, TRIMMING, STOPPING = WorkerState


@dataclass(eq=False, slots=True)
class ReplyWait:
    """Records how long a worker has had a request without replying. Times are on `PoolState.unsuspended_seconds`."""

    since: float
    activity: Activity | None = None
    """What the last probe found."""
    sample_since: float = 0.0
    locked_since: float | None = None
    """Since when all the worker's threads have slept on private locks, without any of them waking."""
    is_blocked: bool = False
    """Whether the worker was asleep at each of the last two probes."""
    stack_requests: int = 0
    has_warned: bool = False


@dataclass(eq=False, slots=True)
class Worker:
    id: int
    number: int
    """The lowest number that no other worker had. It is the worker id where batches are seeded by position."""
    state: WorkerState = STARTING
    lane: int | None = None
    """The lane whose state this worker will have after its tasks."""
    has_state: bool = False
    replies: int = 0
    batches: int = 0
    """How many of the replies were batches, and not errors or the end of a shard."""
    report: Report | None = None
    untrimmed: bool = False
    unreported_bytes: int = 0
    """How much the worker may have grown since its report, and still be below the ceilings that it was given."""
    wait: ReplyWait | None = None
    left_a_task: bool = False
    """Whether the worker was told to stop in the middle of a batch."""
    kill_at: float | None = None

    @property
    def has_worked_since_report(self) -> bool:
        return self.replies > (self.report.batches if self.report else 0)


class WorkerTable:
    def __init__(self) -> None:
        self.all: dict[int, Worker] = {}
        self.active: list[Worker] = []
        """The workers that take tasks, oldest first. That is all but those that are stopping."""
        self.hosts: dict[int, Worker] = {}
        self.last_removed = 0
        self._ids = itertools.count(1)

    def add(self) -> Worker:
        taken = {worker.number for worker in self.all.values() if worker.state is not STOPPING}
        number = next(number for number in itertools.count() if number not in taken)
        worker = Worker(next(self._ids), number)
        self.all[worker.id] = worker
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

    def mark_stopping(self, worker: Worker, kill_at: float | None) -> None:
        self.host(worker, None)
        if worker in self.active:
            self.active.remove(worker)
        worker.state, worker.kill_at, worker.wait = STOPPING, kill_at, None

    def remove(self, worker: Worker) -> None:
        del self.all[worker.id]
        self.last_removed = worker.id
