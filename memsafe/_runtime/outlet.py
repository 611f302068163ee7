"""Turns what a worker sent into the batch that the loop gets: unpacked and, if the plan says so, pinned."""

from concurrent.futures import Future
from itertools import islice
from typing import Any, NamedTuple

from memsafe._core.planner import PINNED_AHEAD
from memsafe._parity.schedule import Schedule, Task
from memsafe._runtime.pinning import Pinner
from memsafe._transport.packing import Packed
from memsafe._transport.slabs import Slabs


class _Pinning(NamedTuple):
    future: Future[Any]


class Outlet:
    """A failure becomes the task's error, so that the loop meets it at that batch."""

    def __init__(self, slabs: Slabs, pinner: Pinner) -> None:
        self._slabs, self._pinner = slabs, pinner

    def pin_ahead(self, schedule: Schedule) -> None:
        candidates = schedule.pending if schedule.in_order else [task for task in schedule.pending if task.done]
        room = PINNED_AHEAD - sum(type(task.batch) is _Pinning for task in candidates)
        for task in islice(candidates, PINNED_AHEAD):
            if room > 0 and type(task.batch) is Packed and self._unpack(task):
                task.batch, room = _Pinning(self._pinner.submit(task.batch)), room - 1

    def open(self, task: Task, pins: bool) -> None:
        if type(task.batch) is Packed:
            self._unpack(task)
        try:
            if type(task.batch) is _Pinning:
                task.batch = task.batch.future.result()
            elif pins and task.batch is not None:
                task.batch = self._pinner.pin(task.batch)
        except Exception as error:
            task.batch, task.error = None, error

    def _unpack(self, task: Task) -> bool:
        packed, task.batch = task.batch, None
        try:
            task.batch = self._slabs.open(packed)
        except Exception as error:
            task.error = error
        return task.error is None
