"""Keeps a saved position exact when a framework prefetches batches that its training loop has not used yet."""

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from memsafe._base import notices
from memsafe._checkpoint import checkpoint
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._inspection import randomness
from memsafe._sampling.epoch import Epoch


class FrameworkPrefetch:
    """Remembers, during one pass, the position before the batches that a framework has prefetched.

    The framework takes `group_batches` batches at a time, and stays one group ahead of its loop.
    """

    def __init__(self, loader: Any, group_batches: int = 1) -> None:
        self._loader, self._group_batches = weakref.ref(loader), group_batches
        self._before_last: Checkpoint | None = None
        self.counted_batches = 0
        """For a resumed stream whose length the framework goes by: the batches that it counts as done."""
        self._batches = 0
        """How many the framework has asked for. A resumed epoch's own count need not start at a whole group."""

    def note_position(self, epoch: Epoch) -> None:
        """Record the position if a new group starts here. Call this before each batch."""
        batches = self._count_batch(epoch)
        if (loader := self._loader()) is None or batches % self._group_batches:
            return
        self._before_last = None
        saved = checkpoint.take(loader, epoch, is_routine=True)
        self._before_last = replace(saved, random_before_read_ahead=randomness.capture())

    def _count_batch(self, epoch: Epoch) -> int:
        """Return how many batches the framework had asked for before this one."""
        batches, self._batches = self._batches, self._batches + 1
        if self.counted_batches and epoch.batches < self.counted_batches + batches:  # The stream has started again.
            self.counted_batches = 0
            notices.warn(
                "the framework ends this epoch at the stream's length, and counts the batches from before the save. So "
                "the stream's last rows are lost in this epoch after all, as they would be without memsafe."
            )
        return batches

    def position(self) -> Checkpoint | None:
        """Return the position before the prefetched batches, or None if none has been recorded."""
        return self._before_last

    def length(self) -> int | None:
        """Return how many batches the framework means to take, if it has counted them."""
        return None

    def is_last_batch(self) -> bool:
        """Return whether the framework will stop after the batch that it is asking for, and never see the end."""
        return False

    def wants_more(self) -> bool:
        """Return whether the framework is known to be going to ask for another batch."""
        return False

    def agree_on_length(self, smallest: Callable[[int], int | None]) -> None:
        """Under `even_ranks`, tell a framework that counts batches the smallest of all ranks' counts."""


def frames_of(*packages: str) -> Iterator[FrameType]:
    """Yield the stack frames of these packages, innermost first. Frameworks tell a loader nothing directly."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] in packages:
            yield frame
        frame = frame.f_back
