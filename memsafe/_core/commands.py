"""What the core asks for. The driver carries out each in order, and reports what comes of it as events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from memsafe._core.model import BadSample, Plan
from memsafe._core.shares import Reservation
from memsafe._core.tasks import Job, LaneState


@dataclass(slots=True, kw_only=True)
class Start:
    """Answered by `Ready`, `CannotStart` or `Died`. The worker takes requests at once."""

    worker: int
    init_lane: int | None = None
    """The lane whose `worker_init_fn` it runs at once, as stock's workers do whether or not they get a batch."""


@dataclass(slots=True, kw_only=True)
class Submit:
    worker: int
    task: int
    job: Job
    lane: int
    """The id that the dataset sees."""
    state: LaneState | None
    """The lane's, unless the worker has it already."""
    slab_bytes: int = 0
    ceiling_bytes: int = 0
    """The worker measures itself if it may have grown past this. Zero asks for an early estimate too."""
    batch_bytes: int = 0
    """The largest batch that the plan allows for."""
    spare_bytes: int = 0
    """What the worker may spend on reading samples at once."""
    bad_samples: Mapping[int, BadSample] | None = None
    """Those not to read again, by offset."""
    isolate: bool = False
    """Read the samples one by one first, to find which is at fault."""
    sample_limit_bytes: int = 0
    """If set, a sample that alone takes more fails."""
    checks_caller: bool = False
    """Whether to find out, for `Finished.suits_caller`, if the dataset could be read in the caller's process."""


@dataclass(slots=True)
class Cancel:
    """Forget the requests of a worker that has paused, and have it take new ones."""

    worker: int


@dataclass(slots=True)
class Trim:
    """Answered by `Measured`."""

    worker: int


@dataclass(slots=True)
class Stop:
    """Let a worker finish what it is writing, and go. Answered by `Died`."""

    worker: int


@dataclass(slots=True)
class Kill:
    worker: int


@dataclass(slots=True, kw_only=True)
class Probe:
    """Answered by `Probed`."""

    workers: Sequence[int]
    with_size: bool = False
    stacks_of: Sequence[int] = ()
    locks_of: Sequence[int] = ()


@dataclass(slots=True)
class KeepTemplate:
    """Make, or let go of, what later workers start from. It goes once the workers that were forked from it have."""

    keep: bool


@dataclass(slots=True)
class ReadLimits:
    """Close idle slabs down to this many, then answer with `Limits`."""

    keep_slabs: int
    measures_template: bool = False
    """Whether a refusal may follow, which an old figure for the template would bring too late."""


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
    """None where the lane had no more."""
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
    """The pool goes on, and the loop may wait again."""


@dataclass(slots=True)
class Adopt:
    plan: Plan
    processes: int
    warning: str = ""
    """For the user, if the plan is a change."""


@dataclass(slots=True)
class Log:
    text: str
    is_restart: bool = False


@dataclass(slots=True)
class Warn:
    """Only a loader's first warning on a topic is shown."""

    topic: str
    text: str
