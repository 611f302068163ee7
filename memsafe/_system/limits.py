"""What a memory limit and a process's share of it look like, on any OS."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from memsafe._base.text import format_bytes

LimitName = Literal["ram", "cgroup", "commit", "job", "address_space"]


@dataclass(frozen=True)
class Limit:
    """One ceiling on memory, and the room that is left under it."""

    name: LimitName
    total_bytes: int
    headroom_bytes: int
    per_process: bool = False
    """Each process has this ceiling to itself, so more workers do not bring it closer."""

    @property
    def counts_commit(self) -> bool:
        """Whether memory counts when it is reserved, and not only once it is touched."""
        return self.name in ("commit", "job", "address_space")

    @property
    def present_headroom_bytes(self) -> int:
        """The part of the headroom that is there without waiting for the system to raise the limit."""
        return self.headroom_bytes


@dataclass(frozen=True)
class GrownLimit(Limit):
    """A commit limit as it will be once the system has enlarged its page files as far as it may."""

    growth_bytes: int = 0

    @property
    def present_headroom_bytes(self) -> int:
        return self.headroom_bytes - self.growth_bytes


@dataclass(frozen=True)
class ProcessUsage:
    private_bytes: int
    """Memory that only this process holds and that the system cannot drop. Mapped files and shared memory are not."""
    commit_bytes: int
    """What the process charges to a commit limit, touched or not. Shared memory is left out."""


@dataclass(frozen=True)
class Space:
    """The size of something that fills up, such as swap, and how much of it is free."""

    total_bytes: int | None = None
    free_bytes: int | None = None


def with_growth(limits: Iterable[Limit], swap_growth_bytes: int) -> tuple[Limit, ...]:
    """The limits that a loader plans by. Swap that the system will add raises its commit limit, and no other."""

    def grown(limit: Limit) -> Limit:
        total_bytes, headroom_bytes = limit.total_bytes + swap_growth_bytes, limit.headroom_bytes + swap_growth_bytes
        return GrownLimit(limit.name, total_bytes, headroom_bytes, growth_bytes=swap_growth_bytes)

    return tuple(grown(limit) if swap_growth_bytes and limit.name == "commit" else limit for limit in limits)


def tightest(limits: Iterable[Limit]) -> Limit | None:
    return min(limits, key=lambda limit: limit.headroom_bytes, default=None)


def binding(limits: Iterable[Limit]) -> Limit:
    """The tightest of a machine's limits, of which RAM is always one."""
    limit = tightest(limits)
    assert limit is not None
    return limit


def describe(limit: Limit) -> str:
    """A clause for a message, such as `this container has 410 MiB free of 2 GiB`."""
    subject = {
        "ram": "this machine",
        "cgroup": "this container",
        "commit": "the system's commit limit",
        "job": "the job object's limit for each process" if limit.per_process else "this job object",
        "address_space": "this process's address space",
    }[limit.name]
    return f"{subject} has {format_bytes(limit.headroom_bytes)} free of {format_bytes(limit.total_bytes)}"


def remedy(limit: Limit) -> str:
    """An imperative phrase that says how to get more room under a limit."""
    if limit.name == "commit" and sys.platform == "win32":
        return "enlarge the Windows page file or close other programs"
    return {
        "ram": "close other programs or use a machine with more RAM",
        "cgroup": "raise the container's memory limit",
        "commit": "add swap or raise the commit limit (`vm.overcommit_ratio` or `vm.overcommit_kbytes`)",
        "job": "raise the memory limit of the job object or container that runs this program",
        "address_space": "raise the address-space limit (`ulimit -v` or `ulimit -d`)",
    }[limit.name]
