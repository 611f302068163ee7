"""Defines the messages between a pool and its workers. Each is sent as a plain tuple, which pickles much faster."""

from typing import Any, NamedTuple

from memsafe._system.channel import SegmentRef

Encoded = tuple[int, tuple[Any, ...]]


class FetchRequest(NamedTuple):
    """Asks a worker to make one batch."""

    lane_request: tuple[Any, ...]
    """The fields of a `LaneRequest`."""
    buffer_name: str | None
    new_buffer: SegmentRef | None
    ceiling_bytes: int
    batch_bytes: int
    sample_limit_bytes: int
    audit: bool
    checks_caller: bool
    batches_to_check: int


class Init(NamedTuple):
    """Asks a worker to seed this lane and run its `worker_init_fn` now."""

    lane: int


class Load(NamedTuple):
    """Gives the pickled `WorkerSpec` to a worker that was not forked."""

    segment: SegmentRef


class Forget(NamedTuple):
    """Asks a worker to unmap these shared buffers."""

    buffer_names: list[str]


class Trim(NamedTuple):
    """Asks a worker to return its free heap to the OS and reply with `Measured`."""


class Resume(NamedTuple):
    """Ends a worker's pause. The worker has dropped all unanswered requests that were sent before this."""


class Ready(NamedTuple):
    """Tells the pool that a worker has the dataset and can take requests."""

    report: Any
    stack_path: str


class CannotLoad(NamedTuple):
    """Tells the pool that a worker could not unpickle the dataset."""

    error: bytes
    out_of_memory: bool


class EarlyEstimate(NamedTuple):
    """Gives the pool an estimate of a batch's cost, based on its first samples."""

    working_bytes: int
    batch_bytes: int
    seconds: float
    waited_seconds: float


class Ok(NamedTuple):
    """The outcome of a request that produced a batch. `packed` holds the fields of a `Packed`."""

    packed: tuple[Any, ...]
    bad_samples: Any
    history_check: Any


class Raised(NamedTuple):
    """The outcome of a request that raised an error other than running out of memory."""

    error: bytes


class OutOfMemory(NamedTuple):
    """The outcome of a request that ran out of memory, with the sample's offset if it is known."""

    error: bytes
    sample: int | None


class Exhausted(NamedTuple):
    """The outcome of a request that found the lane's stream exhausted."""


class Checked(NamedTuple):
    """The outcome of a request for which the worker has only restored and checked the lane."""


class NeedsNewWorker(NamedTuple):
    """The outcome of a request whose lane cannot be restored in this worker."""


class Reply(NamedTuple):
    """A worker's answer to one `FetchRequest`."""

    task: int
    outcome: Encoded
    """`Ok`, `Raised`, `OutOfMemory`, `Exhausted`, `Checked` or `NeedsNewWorker`."""
    new_buffers: list[SegmentRef]
    state_changes: Any
    timing: tuple[float, float] | None
    report: Any
    paused: bool
    audit_sample: Any
    suits_caller: bool | None
    restored: Any


class SharedStorages(NamedTuple):
    """Carries the handles of the already shared storages that the next reply's batch uses."""

    handles: list[Any]


class Advanced(NamedTuple):
    """Reports progress in mid-request: a stream has given its first row, or a replay has made a batch."""

    state_changes: Any


class Measured(NamedTuple):
    """A worker's memory report, in answer to `Trim`."""

    report: Any


class OwnCpus(NamedTuple):
    """Tells the pool that `worker_init_fn` has changed the CPUs that this worker may run on."""


class Stack(NamedTuple):
    """Carries the stack of a batch that is taking a long time."""

    text: str


class Notice(NamedTuple):
    """Carries a warning for the user."""

    topic: str
    text: str


_KINDS: tuple[Any, ...] = (
    *(FetchRequest, Init, Load, Forget, Trim, Resume),
    *(Ready, CannotLoad, EarlyEstimate, Reply, Advanced, Measured, OwnCpus, Stack, Notice),
    SharedStorages,
    *(Ok, Raised, OutOfMemory, Exhausted, Checked, NeedsNewWorker),
)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def encode(message: tuple[Any, ...]) -> Encoded:
    return _NUMBERS[type(message)], tuple(message)


def decode(encoded: Encoded) -> Any:
    return tuple.__new__(_KINDS[encoded[0]], encoded[1])
