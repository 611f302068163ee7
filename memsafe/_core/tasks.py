"""The table of tasks. It tracks each batch from the drawing of its indices until the loop gets it."""

import enum
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any, Protocol

from memsafe._core.model import BadSample


class Job(Protocol):
    """A batch's indices. The core never looks inside them."""

    @property
    def lane(self) -> int: ...

    @property
    def position(self) -> int: ...

    @property
    def batches(self) -> int:
        """How many batches the job stands for. Only the tuner tells that from one."""

    def describe(self, sample: int | None = None) -> str:
        """Return the user's name for the batch, or for the sample at an offset into it."""


class LaneState(Protocol):
    @property
    def can_seek(self) -> bool:
        """Whether a new process goes on from here without making the epoch's batches again."""

    @property
    def can_be_checked(self) -> bool:
        """Whether a new process could tell that it gets the rows that the last one did."""

    def updated(self, changes: Any) -> "LaneState": ...


class TaskState(enum.Enum):
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    DONE = enum.auto()
    PREPARED = enum.auto()
    """The task is done, and its batch is being pinned or copied to the device."""


QUEUED, RUNNING, DONE, PREPARED = TaskState


@dataclass(eq=False, slots=True)
class Lane:
    id: int
    state: LaneState
    """The lane's state after its last finished task."""
    exhausted: bool = False
    running: int = 0
    was_restarted_for_memory: bool = False
    """Whether its last worker was stopped because it had grown. A replay would grow as much."""
    is_checked: bool = False
    """Whether a worker has restored its present state."""


@dataclass(eq=False, slots=True)
class Faults:
    """Records what has gone wrong with one task."""

    counts: Counter[Any] = field(default_factory=Counter)
    bad_samples: dict[int, BadSample] = field(default_factory=dict)
    isolate: bool = False
    first_kill: str = ""
    """The warning about the first kill. It is held back until it is known whether a sample was to blame."""
    limits_sample_size: bool = False
    failed_check: bool = False
    """Whether a new worker made the lane's last checked batch differently."""


@dataclass(eq=False, slots=True)
class Task:
    id: int
    job: Job
    lane: Lane
    state: TaskState = QUEUED
    result: Any = None
    has_failed: bool = False
    """Whether the result is an error, which takes no memory."""
    state_after: Any = None
    faults: Faults | None = None


class TaskTable:
    """Holds every task and lane of an epoch. Only its methods change a task's state."""

    def __init__(self) -> None:
        self.lanes: list[Lane] = []
        self.pending: deque[Task] = deque()
        """Every task, oldest first."""
        self.queued: deque[Task] = deque()
        self.attempts: dict[int, deque[Task]] = {}
        """The tasks of each busy worker, in the order in which it makes them."""
        self.added = 0

    @property
    def in_flight(self) -> int:
        """How many tasks hold memory: those that are running, or done and waiting."""
        return len(self.pending) - len(self.queued)

    def count_early(self) -> int:
        """Return how many batches are done, and wait behind one that is not."""
        behind = dropwhile(lambda task: task.state is DONE or task.state is PREPARED, self.pending)
        return sum(task.result is not None for task in behind) if self.in_flight else 0

    def start_epoch(self, states: Sequence[LaneState], exhausted: Sequence[int]) -> None:
        assert not self.pending
        self.lanes = [Lane(number, state, number in exhausted) for number, state in enumerate(states)]

    def add(self, job: Job) -> None:
        task = Task(self.added, job, self.lanes[job.lane])
        self.added += 1
        self.pending.append(task)
        self.queued.append(task)

    def run(self, task: Task, worker: int) -> None:
        self.queued.remove(task)
        task.state = RUNNING
        task.lane.running += 1
        if attempts := self.attempts.get(worker):
            attempts.append(task)
        else:
            self.attempts[worker] = deque((task,))

    def finish(self, worker: int, result: Any, state_changes: Any, has_failed: bool = False) -> Task:
        """Record that the worker's first task is done."""
        attempts = self.attempts[worker]
        task = attempts.popleft()
        if not attempts:
            del self.attempts[worker]
        lane = task.lane
        lane.running -= 1
        lane.was_restarted_for_memory = lane.is_checked = False
        if state_changes:
            lane.state = lane.state.updated(state_changes)
        lane.exhausted = lane.exhausted or result is None
        task.state, task.result, task.state_after, task.has_failed = DONE, result, lane.state, has_failed
        return task

    def advance(self, worker: int, state_changes: Any) -> None:
        lane = self.attempts[worker][0].lane
        lane.state = lane.state.updated(state_changes)

    def skip(self, task: Task) -> None:
        """Mark a queued task as done with no batch, because its lane has no more."""
        self.queued.remove(task)
        task.state, task.state_after = DONE, task.lane.state

    def recall(self, worker: int) -> None:
        """Queue again the tasks that a worker has been given."""
        recalled = self.attempts.pop(worker, ())
        for task in recalled:
            task.state = QUEUED
            task.lane.running -= 1
        if recalled:
            self.queued = deque(sorted([*recalled, *self.queued], key=lambda task: task.id))

    def next_done(self, in_order: bool) -> Task | None:
        for task in self.pending:
            if task.state is DONE or task.state is PREPARED:
                return task
            if in_order:
                break
        return None

    def mark_prepared(self, task: Task) -> None:
        task.state = PREPARED

    def remove(self, task: Task) -> None:
        self.pending.remove(task)

    def drop_queued(self) -> None:
        self.pending = deque(task for task in self.pending if task.state is not QUEUED)
        self.queued.clear()
