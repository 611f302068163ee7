"""Keeps an actor's progress in a small file on its node, where a Ray task can read it.

The actor cannot be asked, since a sample may hold its GIL or may have crashed it. This module imports no torch, so
that such a task starts quickly.
"""

import contextlib
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from memsafe._base.notices import PACKAGE_FOLDER
from memsafe._core.events import Activity
from memsafe._lanes.progress import CELLS, Progress
from memsafe._system import probes, stack_dumps

_TASK, _REPLAYS = CELLS, CELLS + 1
_FILE_BYTES = 8 * (CELLS + 2)
_DUMP_SECONDS = 0.05


class Address(NamedTuple):
    """Where an actor runs, and where its node keeps its status."""

    node_id: str
    host: str
    pid: int
    path: str
    stack_path: str


class Status(NamedTuple):
    activity: Activity
    task: int
    """The last task that the actor began."""
    sample_to_blame: int | None
    replays: int
    """A number that rises while the actor makes a lane's earlier batches again."""


class StatusFile:
    """The actor's end of the file."""

    def __init__(self, folder: str) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="memsafe-", dir=folder if os.path.isdir(folder) else None)
        with open(descriptor, "r+b", buffering=0) as file:
            file.write(bytes(_FILE_BYTES))
            self._cells = memoryview(mmap.mmap(descriptor, _FILE_BYTES)).cast("q")
        self.progress = Progress(self._cells[:CELLS])
        self.progress.reset()
        self.record_task(-1)

    def record_task(self, task: int) -> None:
        self._cells[_TASK] = task

    def record_replay(self) -> None:
        self._cells[_REPLAYS] += 1


def read(addresses: Sequence[Address], stacks_of: Sequence[int]) -> list[Status | None]:
    """Return the status of some actors of this node, with the stacks of those whose pids are given."""
    for pid in stacks_of:
        stack_dumps.request(pid)
    if stacks_of:
        time.sleep(_DUMP_SECONDS)
    return [_status(address, address.pid in stacks_of) for address in addresses]


def read_last(address: Address) -> Status | None:
    """Return the status that a dead actor has left, and delete it."""
    status = _status(address, with_stack=False)
    remove(address)
    return status


def remove(address: Address) -> None:
    stack_dumps.remove(address.stack_path)
    with contextlib.suppress(OSError):
        os.unlink(address.path)


def _status(address: Address, with_stack: bool) -> Status | None:
    try:
        cells = memoryview(Path(address.path).read_bytes()).cast("q")
    except OSError:
        return None
    progress = Progress(cells[:CELLS])
    activity = Activity(pid=address.pid, progress=progress.counter, sample=progress.sample, samples=progress.samples)
    activity.cpu_seconds, activity.is_runnable, is_stopped = probes.activity_of(address.pid)
    if is_stopped:  # `sample_timeout` then applies between samples too.
        activity.samples = max(1, activity.samples)
    if with_stack:
        activity.stack = stack_dumps.as_traceback(stack_dumps.read(address.stack_path), PACKAGE_FOLDER)
    return Status(activity, cells[_TASK], progress.sample_to_blame, cells[_REPLAYS])
