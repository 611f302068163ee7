"""The events that the core is given. An event records a fact, and the next `Tick` acts on it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from memsafe._core.estimate import NOTHING, Report
from memsafe._core.model import Restored
from memsafe._core.shares import Reservation
from memsafe._core.tasks import Job, LaneState
from memsafe._system.limits import Limit, ProcessUsage


@dataclass(slots=True, kw_only=True)
class Limits:
    """A reading of the machine, of the other pools in this process, and of what this pool holds beside its workers."""

    limits: tuple[Limit, ...]
    others: tuple[Reservation, ...] = ()
    most_free_bytes: Mapping[str, int] = field(default_factory=dict)
    """For each limit, the most that was ever free or held by this process's pools."""
    descriptors: int
    """How many open files all the pools of this process may have together."""
    buffer_bytes: int = 0
    buffers: int = 0
    template: ProcessUsage = NOTHING
    template_workers: Sequence[int] = ()
    """The workers that were forked from the template. It cannot end before they do."""
    others_are_releasing: bool = False


@dataclass(slots=True, kw_only=True)
class EpochStarted:
    now: float
    lane_states: Sequence[LaneState]
    exhausted_lanes: Sequence[int] = ()
    batches_to_come: int | None = None
    """How many batches the epoch has, or for persistent workers the next few, if that is known."""


@dataclass(slots=True)
class TemplateOffered:
    """The template can be made now. This is the last moment at which the dataset is as the first workers saw it."""


@dataclass(slots=True)
class Drawn:
    job: Job


@dataclass(slots=True)
class EpochAbandoned:
    """The loop has left its epoch, so the batches that it has not taken will be thrown away."""


@dataclass(slots=True)
class Wanted:
    """The loop waits for a batch, until it gets `Deliver`, `Raise` or `LoadInCaller`, or is `Interrupted`."""

    now: float


@dataclass(slots=True)
class Taken:
    """The loop has a batch of this lane, and the sampler has been asked for the next."""

    lane: int
    next_job: Job | None
    sampler_ended: bool
    now: float


@dataclass(slots=True)
class Tick:
    now: float


@dataclass(slots=True)
class ReleaseAsked:
    """Another pool needs memory or file descriptors. It waits for `ConfirmRelease`."""

    needs_memory: bool


@dataclass(slots=True)
class PinningRefused:
    reason: str


@dataclass(slots=True)
class Interrupted:
    """The loop has stopped waiting, because a signal handler raised or a warning was made an error."""


@dataclass(slots=True)
class Notice:
    """A worker has something to tell the user."""

    topic: str
    text: str


@dataclass(slots=True)
class OwnCpus:
    """A `worker_init_fn` has moved its worker to other CPUs, so the caller's count does not apply."""


@dataclass(slots=True, kw_only=True)
class Ready:
    worker: int
    report: Report | None
    start_seconds: float


@dataclass(slots=True, kw_only=True)
class CannotStart:
    worker: int
    why: str
    error: Exception | None = None
    is_fatal: bool = False
    """Whether no other process would start either, so that `error` must be raised."""
    is_cured: bool = False
    """Whether the executor will start the next process in another way, which may succeed."""


@dataclass(slots=True, kw_only=True)
class EarlyEstimate:
    """A worker's guess at the cost of its first batch, made from the first samples."""

    working_bytes: int
    batch_bytes: int
    seconds: float
    waited_seconds: float


class Outcome(enum.Enum):
    OK = enum.auto()
    RAISED = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    EXHAUSTED = enum.auto()
    """The lane's shard of a stream has no more batches."""
    CHECKED = enum.auto()
    """The worker has restored the lane and paused. The check made a batch, which the plan must count first."""
    NEEDS_NEW_WORKER = enum.auto()
    """The lane's state cannot be restored, or not checked, in a process that has made other batches."""


@dataclass(slots=True, kw_only=True)
class Finished:
    worker: int
    task: int
    outcome: Outcome
    result: Any = None
    """The batch or the error. The core hands it to exactly one `Deliver` or `Discard`."""
    size_bytes: int = 0
    buffer_bytes: int = 0
    state_changes: Any = None
    timing: tuple[float, float] | None = None
    """The seconds that the batch took, and how many of them were spent waiting. Not every quick batch is timed."""
    report: Report | None = None
    paused: bool = False
    """Whether the batch cost more than planned, so that the worker drops its requests until it gets `Cancel`."""
    sample: int | None = None
    """Which sample failed, as an offset into the job."""
    suits_caller: bool | None = None
    """The answer to `Submit.checks_caller`."""
    restored: Restored | None = None


@dataclass(slots=True, kw_only=True)
class Advanced:
    """A lane's state has changed in the middle of a task, or its replay has made another batch."""

    worker: int
    state_changes: Any


@dataclass(slots=True, kw_only=True)
class Measured:
    worker: int
    report: Report


@dataclass(slots=True, kw_only=True)
class Activity:
    """What a worker is doing, seen from outside."""

    pid: int = 0
    progress: int = 0
    """A number that changes with every sample."""
    sample: int | None = None
    samples: int = 0
    """How many samples the worker is reading in one call. It is zero outside a read."""
    cpu_seconds: float = 0.0
    is_runnable: bool = False
    private_bytes: int = 0
    stack: str = ""
    lock_waits: object = None
    """Set if all the worker's threads sleep on private locks with no time limit. It changes when one of them wakes."""


@dataclass(slots=True)
class Probed:
    activities: Mapping[int, Activity]


class Exit(enum.Enum):
    KILLED = enum.auto()
    """A signal from outside ended the worker, which says little about its batch."""
    CRASHED = enum.auto()
    OUT_OF_MEMORY = enum.auto()


@dataclass(slots=True, kw_only=True)
class Died:
    """A worker's process has gone, whether or not it was told to."""

    worker: int
    how: Exit
    description: str
    sample: int | None = None
