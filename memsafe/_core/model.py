"""What the planner is given and what it answers."""

from dataclasses import dataclass

from memsafe._base.text import Tabular, format_bytes
from memsafe._system import Limit, describe, remedy


@dataclass(frozen=True)
class Request:
    """The loader's arguments as written."""

    num_workers: int
    prefetch_factor: int | None
    pin_memory: bool
    persistent_workers: bool
    may_restart: bool = True
    """Whether workers may be replaced, parked or made to share a process: map-style data, and not `exact`."""


@dataclass(frozen=True)
class Footprint:
    """What loading costs, as measured so far."""

    worker_bytes: int = 0
    """One process at rest after its first batch."""
    grown_bytes: int = 0
    """What all the processes together have gained since then."""
    growth_bytes: int = 0
    """What one more batch is expected to leave behind in its process."""
    working_bytes: int = 0
    """What a process holds only while it makes a batch."""
    batch_bytes: int = 0


@dataclass(frozen=True)
class Room:
    """What a loader may hold under one limit, and its footprint as that limit counts it."""

    allowance_bytes: int
    footprint: Footprint
    limit: Limit | None = None
    """None stands for the user's `memory_budget`."""

    @property
    def counts_commit(self) -> bool:
        return bool(self.limit and self.limit.counts_commit)

    @property
    def description(self) -> str:
        return describe(self.limit) if self.limit else f"memory_budget is {format_bytes(self.allowance_bytes)}"

    @property
    def remedy(self) -> str:
        return remedy(self.limit) if self.limit else "raise memory_budget"


@dataclass(frozen=True)
class PlannerInput:
    rooms: tuple[Room, ...]
    cpus: int
    width: int
    """How many workers can make progress at once: the CPUs, or more if workers spend their time waiting."""
    accelerator: bool
    ram_bytes: int
    max_batches: int
    """How many batches in flight the limit on open files allows."""
    processes: int
    """How many processes the last plan had, or the number of workers asked for."""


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
    tightest: Room
    processes: int = 0
    depth: int = 0
    """Batches in flight. With none, a batch is started only when the loop asks for it."""
    frugal: bool = False
    """Workers take one batch at a time and hand freed heap back after each."""
    restart: bool = False
    """The processes have grown too much, and would fit if replaced."""
    fits: bool = True
    slack_bytes: int = 0
    warning: str = ""
    """Set when memory made the plan lower in a way that can slow the loop."""
