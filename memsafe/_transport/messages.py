"""What a pool and its workers say to each other. On the wire each is a plain tuple, which pickles much faster."""

from typing import Any, NamedTuple

from memsafe._system.channel import SegmentRef


class Order(NamedTuple):
    """Make one batch."""

    lane: int
    indices: Any
    state: Any
    """The lane's `LaneState`, unless the worker already has it."""
    batch_seed: tuple[int, int] | None
    """The base seed and the position, for a batch that is seeded from them and not from its lane."""
    epoch: int
    datapipe_seed: int | None
    slab_name: str | None
    new_slab: SegmentRef | None
    ceiling_bytes: int
    """The worker measures itself if it may have grown past this."""
    batch_bytes: int
    """The largest batch that the plan allows for."""
    halts: int
    """How many of the worker's halts the pool has heard of. An order sent before the last one is void."""
    audit: bool


class Load(NamedTuple):
    """A pickled spec, for a worker that was not forked."""

    segment: SegmentRef


class Forget(NamedTuple):
    slab_names: list[str]


class Measure(NamedTuple):
    """Trim the heap and report."""


class Ready(NamedTuple):
    report: Any


class CannotLoad(NamedTuple):
    error: Any
    out_of_memory: bool


class Foretaste(NamedTuple):
    """A guess at the first batch, from its first samples."""

    working_bytes: int
    batch_bytes: int
    seconds: float
    waited_seconds: float


class Reply(NamedTuple):
    packed: Any
    error: Any
    ran_dry: bool
    out_of_memory: bool
    new_slabs: list[SegmentRef]
    state_changes: Any
    timing: tuple[float, float] | None
    """Seconds in all, and seconds spent waiting. Not every quick batch is timed."""
    report: Any
    halted: bool
    """The batch cost more than planned, so the worker drops the orders that it has queued."""
    evidence: Any


class Measured(NamedTuple):
    report: Any


class OpenedFiles(NamedTuple):
    """The dataset kept something open after its first batch."""


class Stalled(NamedTuple):
    seconds: float
    stack: str


_KINDS: tuple[Any, ...] = (
    Order,
    Load,
    Forget,
    Measure,
    Ready,
    CannotLoad,
    Foretaste,
    Reply,
    Measured,
    OpenedFiles,
    Stalled,
)
_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}


def encode(message: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    return _NUMBERS[type(message)], tuple(message)


def decode(encoded: tuple[int, tuple[Any, ...]]) -> Any:
    return tuple.__new__(_KINDS[encoded[0]], encoded[1])
