"""The commands that the core gives. The driver carries them out in order, and reports the results as events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from memsafe._core.model import BadSample, Check, Plan
from memsafe._core.shares import Reservation
from memsafe._core.tasks import Job, LaneState


@dataclass(slots=True, kw_only=True)
class Start:
    """Start a worker, which takes requests at once. The answer is `Ready`, `CannotStart` or `Died`."""

    worker: int
    init_lane: int | None = None
    """The lane whose `worker_init_fn` it runs at once, as stock's workers do whether or not they get a batch."""


@dataclass(slots=True, kw_only=True)
class Submit:
    worker: int
    task: int
    job: Job
    lane: int
    """The worker id that the dataset sees."""
    state: LaneState | None
    """The lane's state, or None if the worker has it already."""
    check: Check = Check.LAST_BATCH
    buffer_bytes: int = 0
    ceiling_bytes: int = 0
    """The worker measures itself if it may have grown past this size. Zero also asks for an early estimate."""
    batch_bytes: int = 0
    """The largest batch that the plan allows for."""
    spare_bytes: int = 0
    """The memory that the worker may spend on reading several samples at once."""
    bad_samples: Mapping[int, BadSample] | None = None
    """The samples that must not be read again, by their offset in the batch."""
    isolate: bool = False
    """Whether to read the samples one by one first, to find which is at fault."""
    sample_limit_bytes: int = 0
    """If this is set, a sample that alone takes more memory fails."""
    checks_caller: bool = False
    """Whether to find out, for `Finished.suits_caller`, if the dataset could be read in the caller's process."""


@dataclass(slots=True)
class Cancel:
    """Drop the requests of a worker that has paused, and have it take new ones."""

    worker: int


@dataclass(slots=True)
class Trim:
    """Have a worker return its free heap to the system. The answer is `Measured`."""

    worker: int


@dataclass(slots=True)
class Stop:
    """Let a worker finish the batch that it is making, and then exit. The answer is `Died`."""

    worker: int


@dataclass(slots=True)
class Kill:
    worker: int


@dataclass(slots=True, kw_only=True)
class Probe:
    """Find out what some workers are doing. The answer is `Probed`."""

    workers: Sequence[int]
    with_size: bool = False
    stacks_of: Sequence[int] = ()
    locks_of: Sequence[int] = ()


@dataclass(slots=True)
class KeepTemplate:
    """Make or drop the template. A template that is dropped ends only after the workers that it forked."""

    keep: bool


@dataclass(slots=True)
class ReadLimits:
    """Close idle buffers until at most `keep_buffers` are held, and then answer with `Limits`."""

    keep_buffers: int
    measures_template: bool = False
    """Whether the template must be measured now, because an old figure could let the pool pass its budget."""


@dataclass(slots=True)
class Publish:
    reservation: Reservation
    peak_bytes: int


@dataclass(slots=True)
class AskOthersToRelease:
    needs_memory: bool


@dataclass(slots=True)
class ConfirmRelease:
    pass


@dataclass(slots=True)
class Prepare:
    """Begin to pin a batch, or to copy it to the device, ahead of its `Deliver`."""

    task: int
    result: Any
    pins: bool


@dataclass(slots=True)
class Deliver:
    task: int
    job: Job
    result: Any
    """The batch or its error, or None if the lane had no more batches."""
    state_after: LaneState
    pins: bool


@dataclass(slots=True)
class LoadInCaller:
    """No worker will make the batch that the loop waits for. The pool is closed, and the caller makes the rest."""

    for_whole_epoch: bool
    """True if no worker can start. Otherwise "auto" has chosen this, and may choose again."""


@dataclass(slots=True)
class Discard:
    result: Any


@dataclass(slots=True)
class Raise:
    error: Exception
    is_timeout: bool = False
    """After a timeout the pool goes on, and the loop may wait again."""


@dataclass(slots=True)
class Adopt:
    plan: Plan
    processes: int
    warning: str = ""
    """The warning for the user, if this plan differs from the last one."""


@dataclass(slots=True)
class Log:
    text: str
    is_restart: bool = False


@dataclass(slots=True)
class Warn:
    """Warn the user. Only a loader's first warning on each topic is shown."""

    topic: str
    text: str
