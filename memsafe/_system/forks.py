"""What must happen when this process forks, whoever forks it.

A child that kept a worker's socket would hide the parent's death from that worker, and one that kept a buffer would
keep its memory. A child that reads a batch must not see the parent write over it.
"""

import functools
import weakref
from typing import Protocol

from memsafe._system.processes import on_fork


class Inherited(Protocol):
    def abandon(self) -> None:
        """Close this process's handles, and touch nothing that the parent still uses."""


generation = 0
"""Changes whenever the process forks."""
_inherited: "weakref.WeakSet[Inherited]" = weakref.WeakSet()


def abandon_in_children(resource: Inherited) -> None:
    _install_hooks()
    _inherited.add(resource)


@functools.cache
def _install_hooks() -> None:
    on_fork(in_parent=_next_generation, in_child=_abandon_all)


def _next_generation() -> None:
    global generation
    generation += 1


def _abandon_all() -> None:
    for resource in list(_inherited):
        resource.abandon()
    _inherited.clear()
