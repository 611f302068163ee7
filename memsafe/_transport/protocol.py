"""What a pool and its workers say to each other. On the wire each is a plain tuple, which pickles much faster."""

from typing import Any, NamedTuple

from memsafe._system.channel import SegmentRef

Encoded = tuple[int, tuple[Any, ...]]


class FetchRequest(NamedTuple):
    """Make one batch."""

    lane_request: tuple[Any, ...]
    """The fields of a `LaneRequest`."""
    slab_name: str | None
    new_slab: SegmentRef | None
    ceiling_bytes: int
    batch_bytes: int
    sample_limit_bytes: int
    audit: bool
    checks_caller: bool


class Init(NamedTuple):
    """Seed this lane and run its `worker_init_fn` now."""

    lane: int


class Load(NamedTuple):
    """The pickled spec, for a worker that was not forked."""

    segment: SegmentRef


class Forget(NamedTuple):
    slab_names: list[str]


class Trim(NamedTuple):
    """Hand freed heap back, and report."""


class Resume(NamedTuple):
    """Ends a pause. The requests before this are void."""


class Ready(NamedTuple):
    report: Any
    stack_path: str


class CannotLoad(NamedTuple):
    error: bytes
    out_of_memory: bool


class EarlyEstimate(NamedTuple):
    working_bytes: int
    batch_bytes: int
    seconds: float
    waited_seconds: float


class Ok(NamedTuple):
    packed: tuple[Any, ...]
    bad_samples: Any


class Raised(NamedTuple):
    error: bytes


class OutOfMemory(NamedTuple):
    error: bytes
    sample: int | None


class Exhausted(NamedTuple):
    pass


class Reply(NamedTuple):
    task: int
    outcome: Encoded
    """`Ok`, `Raised`, `OutOfMemory` or `Exhausted`."""
    new_slabs: list[SegmentRef]
    state_changes: Any
    timing: tuple[float, float] | None
    report: Any
    paused: bool
    audit_sample: Any
    suits_caller: bool | None


class SharedStorages(NamedTuple):
    """Handles of storages that the next reply's batch refers to."""

    handles: list[Any]


class Advanced(NamedTuple):
    state_changes: Any


class Measured(NamedTuple):
    report: Any


class OwnCpus(NamedTuple):
    """`worker_init_fn` has changed the CPUs that this worker may run on."""


class Stack(NamedTuple):
    """Where a batch that is taking long has got to."""

    text: str


class Notice(NamedTuple):
    topic: str
    text: str


_KINDS: tuple[Any, ...] = (
    *(FetchRequest, Init, Load, Forget, Trim, Resume),
    *(Ready, CannotLoad, EarlyEstimate, Reply, Advanced, Measured, OwnCpus, Stack, Notice),
    SharedStorages,
    *(Ok, Raised, OutOfMemory, Exhausted),
)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def encode(message: tuple[Any, ...]) -> Encoded:
    return _NUMBERS[type(message)], tuple(message)


def decode(encoded: Encoded) -> Any:
    return tuple.__new__(_KINDS[encoded[0]], encoded[1])
