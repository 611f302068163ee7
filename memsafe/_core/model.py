"""The data that the core and its planner are given, and the plan that they return."""

import enum
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from memsafe._base.text import Tabular, format_bytes
from memsafe._system.limits import Limit, ProcessUsage, describe, remedy


@dataclass(frozen=True)
class Request:
    """The loader's arguments as written."""

    num_workers: int
    prefetch_factor: int | None
    pin_memory: bool
    persistent_workers: bool
    may_restart: bool = True
    """Whether a worker that has grown may be replaced by a fresh one."""
    may_share: bool = True
    """Whether lanes may share a process, or have none for a while. That needs map-style data, and not `exact`."""


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    """Holds what was asked of a pool, and the facts about the machine that do not change while the pool lives."""

    request: Request
    lanes: int
    """The most processes that could ever be of use."""
    loader_id: int = 0
    budget_bytes: int | None = None
    by_position: bool = False
    """Whether each batch is seeded from its position, so that any process may make it."""
    in_order: bool = True
    may_replace: bool = True
    """Whether a worker that died may be replaced."""
    reads_rows_once: bool = False
    """Whether a stream holds a queue, a pipe or a socket, from which a dead worker may have taken a row."""
    has_worker_init: bool = False
    replaces_samples: bool = False
    reads_ahead: bool = False
    """Whether a worker reads the samples of all its requests at once."""
    prepares: bool = False
    """Whether batches are copied to a device ahead of the loop."""
    timeout_seconds: float = 0
    sample_timeout_seconds: float | None = None
    stall_seconds: float = 60.0
    forks: bool = True
    cpus: int
    ranks: int = 1
    accelerator: bool = False
    ram_bytes: int
    swap_free_bytes: int = 0
    max_batches: int = sys.maxsize
    parent: ProcessUsage
    new_worker: ProcessUsage


class Check(enum.Enum):
    """How a worker checks the state of a map-style lane that it takes over. `_lanes/restore.py` has the steps."""

    NONE = enum.auto()
    """The data is not repeatable."""
    PASSED = enum.auto()
    """A check has passed before, so a batch is made again only if the state cannot be loaded without."""
    LAST_BATCH = enum.auto()
    FIRST_BATCH = enum.auto()
    """The last batch came out differently. A new worker finds out whether the data is repeatable at all."""
    REPLAY = enum.auto()
    """The same, and if it is, the worker makes all of the lane's batches again."""


class Restored(enum.Enum):
    """What a checked restore has shown about the dataset."""

    CARRIED = enum.auto()
    """What could be carried was enough."""
    OTHER_BITS = enum.auto()
    """Its earlier batches cannot be matched, so later checks would be of no use."""


class BadSample(NamedTuple):
    """A sample that `on_error="replace"` went on without."""

    index: Any
    kind: str
    """`"error"`, `"crash"`, `"timeout"` or `"memory"`."""
    message: str


@dataclass(frozen=True)
class Footprint:
    """The memory that loading costs, as measured so far."""

    worker_bytes: int = 0
    """The size of one idle process after its first batch."""
    grown_bytes: int = 0
    """What all the processes together have gained since then."""
    growth_bytes: int = 0
    """What one more batch is expected to leave behind in its process."""
    working_bytes: int = 0
    """What a process holds only while it makes a batch."""
    batch_bytes: int = 0
    other_bytes: int = 0
    """The memory of the template and of stopping workers, and any growth that has not been reported yet."""
    read_ahead_bytes: int = 0
    """What the samples of a batch in flight take before they are collated."""
    early_batches: int = 0
    """How many batches are done ahead of their turn, and so stay in memory while another is made."""


@dataclass(frozen=True)
class Allowance:
    """The memory that a loader may hold under one limit, and its footprint as that limit counts it."""

    size_bytes: int
    footprint: Footprint
    limit: Limit | None = None
    """None stands for the user's `memory_budget`."""

    @property
    def counts_commit(self) -> bool:
        return bool(self.limit and self.limit.counts_commit)

    @property
    def description(self) -> str:
        return describe(self.limit) if self.limit else f"memory_budget is {format_bytes(self.size_bytes)}"

    @property
    def remedy(self) -> str:
        return remedy(self.limit) if self.limit else "raise memory_budget"


@dataclass(frozen=True)
class PlannerInput:
    allowances: tuple[Allowance, ...]
    cpus: int
    useful_concurrency: int
    """How many workers can make progress at once: the CPUs, or more if workers spend their time waiting."""
    accelerator: bool
    ram_bytes: int
    max_batches: int
    """How many batches in flight the limit on open files allows."""
    processes: int
    """How many processes the last plan had, or the number of workers asked for."""
    max_processes: int = sys.maxsize
    """How many processes the limit on open files allows."""


@dataclass(frozen=True)
class Plan(Tabular):
    """The settings in effect, and why any is lower than asked. `num_workers` is how many workers run at once."""

    num_workers: int
    prefetch_factor: int | None
    pin_memory: bool
    persistent_workers: bool
    reasons: tuple[str, ...] = ()

    def _settings(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "reasons"}

    def _rows(self) -> list[tuple[str, str]]:
        return [(name, str(value)) for name, value in self._settings().items()] + [("why", r) for r in self.reasons]


@dataclass(frozen=True)
class Decision:
    """A plan, with the detail that the engine needs to follow it."""

    plan: Plan
    tightest: Allowance
    processes: int = 0
    max_in_flight: int = 0
    """How many batches may be in flight. With zero, a batch is started only when the loop asks for it."""
    trims_each_batch: bool = False
    """Whether workers take one batch at a time, and return their free heap to the system after each."""
    restart: bool = False
    """Whether the processes have grown too much, and would fit if they were replaced."""
    fits: bool = True
    slack_bytes: int = 0
    warning: str = ""
    """The text for the user, if a shortage made the plan lower in a way that can slow the loop."""
    lacks_descriptors: bool = False
    """Whether lanes share processes because file descriptors are short, and not because memory is."""
