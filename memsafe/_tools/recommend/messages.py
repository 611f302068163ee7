"""What the caller and the measuring process say to each other."""

from dataclasses import dataclass

from memsafe._system import ProcessUsage


@dataclass(frozen=True)
class ProfileOrder:
    seconds: float
    patience_seconds: float
    """If the first sample takes longer than this, it is the only one."""
    allowance_bytes: int


@dataclass(frozen=True)
class Profile:
    """Where the time and the memory go when one process loads the dataset. Times are for one sample."""

    batch_size: int
    """Samples in a batch, which is 1 without batching."""
    epoch_samples: int | None
    sample_bytes: int
    batch_bytes: int
    waiting_seconds: float
    transform_seconds: float
    collation_seconds: float
    held_bytes: int
    """What the process had gained with a batch's samples in hand."""
    growth_bytes_per_sample: float
    growth_cap_bytes: int | None
    """Where the growth must end, if it does."""
    shards: bool
    """Whether the dataset asked how many workers there are."""
    by_value: bool
    """Whether torch would be unable to send the dataset or its functions to a spawned worker."""

    @property
    def cpu_seconds(self) -> float:
        return self.transform_seconds + self.collation_seconds

    @property
    def seconds(self) -> float:
        return max(1e-9, self.waiting_seconds + self.cpu_seconds)


@dataclass(frozen=True)
class TrialOrder:
    num_workers: int
    prefetch_factor: int
    batch_size: int
    cut_short: bool
    """Whether that is less than the real size, because a whole batch would take too long."""
    seconds: float
    """How long to go on after the first batch."""
    most_seconds: float
    """When to settle for however few batches have come."""


@dataclass(frozen=True)
class Reading:
    """One run of the stock loader."""

    start_seconds: float
    """What an epoch takes beyond its samples at the steady pace."""
    sample_seconds: float
    cpu_seconds: float | None
    """For one sample, over all processes."""
    main_bytes: int
    worker: ProcessUsage | None
    whole_epoch_samples: int | None
    """Known if the run reached the end."""
    largest_batch_bytes: int = 0


@dataclass(frozen=True)
class Ready:
    """The process is idle, and has no workers."""


@dataclass(frozen=True)
class Workers:
    pids: tuple[int, ...]


@dataclass(frozen=True)
class Stalled:
    task: str
    seconds: float


@dataclass(frozen=True)
class Failed:
    wrapped: bytes
    summary: str
    in_dataset: bool
    """Whether the user's code or arguments raised, as opposed to the machine or torch's workers giving out."""
    out_of_memory: bool


@dataclass(frozen=True)
class Rejected:
    """Bad input, which needs no traceback from the child."""

    error: Exception


class Activity:
    """What the measuring process is at, kept cheaply enough to be set for each sample."""

    def __init__(self) -> None:
        self.now: tuple[str, object] = "", None

    def describe(self) -> str:
        template, detail = self.now
        return template.format(detail)[:200]
