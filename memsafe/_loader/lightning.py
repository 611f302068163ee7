"""What a saved position must know about Lightning, which saves and restores a loader's state unasked.

Lightning tells a loader nothing, so the facts are read from its objects on the stack. If they are not there, the state
is taken as it stands.
"""

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from memsafe._loader import checkpoint
from memsafe._loader.checkpoint import Checkpoint
from memsafe._parity.epoch import Epoch


class ReadAhead:
    """Lightning holds back one batch of a loader that has no length. A state must not count that batch as used."""

    def __init__(self, loader: Any, fetcher: Any) -> None:
        self._loader, self._fetcher = weakref.ref(loader), weakref.ref(fetcher)
        self._before_last: Checkpoint | None = None

    @classmethod
    def of(cls, loader: Any) -> "ReadAhead | None":
        """Call this as an epoch starts."""
        fetcher = next((caller for caller in _callers() if hasattr(caller, "prefetch_batches")), None)
        return cls(loader, fetcher) if fetcher is not None and hasattr(loader, "state_dict") else None

    def note_position(self, epoch: Epoch) -> None:
        """Call this before each batch."""
        loader, self._before_last = self._loader(), None
        if loader is not None and getattr(self._fetcher(), "length", 0) is None:
            self._before_last = checkpoint.take(loader, epoch)

    def position(self) -> Checkpoint | None:
        """The position before the batch that is being held back, if one is."""
        return self._before_last if getattr(self._fetcher(), "batches", None) else None


def epoch_batches(loader: Any, all_batches: int | None) -> float | None:
    """After how many batches Lightning ends an epoch without asking for another. None if it is not the caller."""
    callers = list(_callers())
    for caller in callers:
        for member, limit in zip(getattr(caller, "flattened", ()), getattr(caller, "limits", None) or (), strict=False):
            if member is loader and len(caller.flattened) == 1:
                return float(limit)  # Less than all of them, with `limit_train_batches`.
    return all_batches if callers else None


def _callers() -> Iterator[Any]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith(("lightning.", "pytorch_lightning.")):
            yield frame.f_locals.get("self")
        frame = frame.f_back
