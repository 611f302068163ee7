"""What a pool and its workers say to each other. On the wire each is a plain tuple, which pickles much faster."""

from typing import Any, NamedTuple

from memsafe._system.channel import SegmentRef

Encoded = tuple[int, tuple[Any, ...]]


class FetchRequest(NamedTuple):
    """Make one batch."""

    task: int
    lane: int
    index: Any
    state: Any
    """The lane's `LaneState`, unless the worker has it already."""
    batch_seed: tuple[int, int] | None
    """The base seed and the position, for a batch that is seeded from them and not from its lane."""
    epoch: int
    datapipe_seed: int | None
    slab_name: str | None
    new_slab: SegmentRef | None
    ceiling_bytes: int
    batch_bytes: int
    spare_bytes: int
    substitution: Any
    isolate: bool
    sample_limit_bytes: int
    audit: bool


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
    in_setup: bool
    """In `worker_init_fn`, or while the lane was being brought to its state."""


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


class SharedStorages(NamedTuple):
    """Handles of storages that the next reply's batch refers to."""

    handles: list[Any]


class Advanced(NamedTuple):
    state_changes: Any


class Measured(NamedTuple):
    report: Any


class OpenedFiles(NamedTuple):
    """The dataset kept something open after its first batch."""


class Stack(NamedTuple):
    """Where a batch that is taking long has got to."""

    text: str


class Notice(NamedTuple):
    topic: str
    text: str


_KINDS: tuple[Any, ...] = (
    *(FetchRequest, Load, Forget, Trim, Resume),
    *(Ready, CannotLoad, EarlyEstimate, Reply, Advanced, Measured, OpenedFiles, Stack, Notice),
    SharedStorages,
    *(Ok, Raised, OutOfMemory, Exhausted),
)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def encode(message: tuple[Any, ...]) -> Encoded:
    return _NUMBERS[type(message)], tuple(message)


def decode(encoded: Encoded) -> Any:
    return tuple.__new__(_KINDS[encoded[0]], encoded[1])
