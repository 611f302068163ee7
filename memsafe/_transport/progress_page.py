"""Shares each worker's progress with the pool through shared memory.

The pool can then see which sample a worker is on without a message, even if the worker holds the GIL or has crashed.
"""

import errno
from typing import Any

from memsafe._lanes.progress import CELLS, Progress
from memsafe._system.segments import Passed, Segment

_CELL_BYTES = 8


class ProgressPage:
    """A block of shared memory with one slot of `Progress` cells for each worker."""

    def __init__(self, slots: int) -> None:
        try:
            self._segment = Segment.create(slots * CELLS * _CELL_BYTES)
        except OSError as error:
            if error.errno == errno.EMFILE:  # This is the pool's first file, so lowering its settings cannot help.
                error.strerror = f"{error.strerror}. Raise `ulimit -n`, or use fewer workers or fewer loaders at once"
            raise
        self._free = list(reversed(range(slots)))

    def take_slot(self) -> int:
        slot = self._free.pop()
        self.progress(slot).reset()
        return slot

    def free_slot(self, slot: int) -> None:
        self._free.append(slot)

    def progress(self, slot: int) -> Progress:
        return Progress(memoryview(self._segment.memory).cast("q")[slot * CELLS : (slot + 1) * CELLS])

    def close(self) -> None:
        self._segment.close()

    @property
    def is_full(self) -> bool:
        return not self._free

    def __getstate__(self) -> dict[str, Any]:
        return {"_segment": Passed(self._segment)}
