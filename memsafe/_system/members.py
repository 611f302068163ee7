"""The members of a process tree, and how the pages that they share are divided among them."""

from collections.abc import Sequence
from typing import NamedTuple


class Member(NamedTuple):
    pid: int
    parent_pid: int
    name: str
    worker: bool
    memory_bytes: int
    cpu_seconds: float


class Pages(NamedTuple):
    """One kind of memory in one process."""

    resident_bytes: int
    proportional_bytes: int
    """Each page divided by the number of processes that map it."""
    private_bytes: int = 0
    """At least this much is mapped by no other process."""


def is_spawned_worker(command: str) -> bool:
    """The fork server counts, as the parent of workers. The resource tracker does not."""
    return "multiprocessing.spawn import" in command or "multiprocessing.forkserver import" in command


def beyond_owner_bytes(owner: Pages, others: Sequence[Pages]) -> list[int]:
    """What each of the others adds, once the owner is charged for all that it maps.

    Proportional sizes add up correctly too, but each of them jumps whenever a worker starts or ends. These do not.
    """
    lent_bytes = owner.resident_bytes - owner.proportional_bytes
    shared = [max(0, pages.resident_bytes - pages.proportional_bytes) for pages in others]
    all_shared_bytes = sum(shared) or 1
    return [
        max(0, pages.private_bytes, pages.proportional_bytes - lent_bytes * shared_bytes // all_shared_bytes)
        for pages, shared_bytes in zip(others, shared, strict=True)
    ]
