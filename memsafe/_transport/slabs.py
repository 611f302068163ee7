"""Manages the reusable shared buffers in which a pool's batches travel.

A buffer is idle, lent to a worker, holding a batch that is waiting, or leased to the loop. It is reused only after
every storage on it has been freed, and never if a forked child or a device could still be reading it.
"""

import weakref
from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memsafe._lanes import batch_memory
from memsafe._system import forks
from memsafe._system.segments import Segment
from memsafe._transport.packing import Packed, Place, slab_size_bytes, unpack

# Each mapping holds descriptors. Beyond these limits batches are copied out, so the loop can keep any number of them.
_MAX_LEASED_IN_POOL = 16
_MAX_LEASED_IN_PROCESS = 48
# A tensor this much smaller than its batch's largest is copied, so that keeping it does not hold a whole buffer.
_COPY_BELOW_SHARE = 1 / 8

_leased_in_process: "weakref.WeakSet[Any]" = weakref.WeakSet()


@dataclass(eq=False)
class Slab:
    """One shared buffer. `leases` counts the loop's storages on it, and `generation` detects a fork during a lease."""

    segment: Segment
    touched_bytes: int = 0
    leases: int = 0
    generation: int = 0


class Slabs:
    """All of one pool's shared buffers, as the loop's process sees them."""

    def __init__(self) -> None:
        self._slabs: dict[str, Slab] = {}
        self._idle: list[Slab] = []
        self._returned: deque[Slab] = deque()  # A deque, since finalizers may append from any thread at any point.
        self._closed_names: list[str] = []
        forks.abandon_in_children(self)

    @property
    def held_bytes(self) -> int:
        return sum(slab.touched_bytes for slab in self._slabs.values() if not slab.leases)

    @property
    def leased(self) -> int:
        return sum(1 for slab in self._slabs.values() if slab.leases)

    def __len__(self) -> int:
        return len(self._slabs)

    def take_closed_names(self) -> list[str]:
        """Return and clear the names of the closed buffers that workers have not yet been told to unmap."""
        names, self._closed_names = self._closed_names, []
        return names

    def lend(self, needed_bytes: int, mapped_names: Container[str]) -> Segment | None:
        """Return a buffer for a worker to fill, preferably one that it has mapped.

        On None, the worker makes its own.
        """
        self._collect()
        for slab in [slab for slab in self._idle if slab.segment.size_bytes < needed_bytes]:
            self._idle.remove(slab)
            self._close(slab)
        if self._idle:
            slab = next((s for s in reversed(self._idle) if s.segment.name in mapped_names), self._idle[-1])
            self._idle.remove(slab)
            return slab.segment
        try:
            return self.adopt(Segment.create(slab_size_bytes(needed_bytes)))
        except OSError:
            return None

    def adopt(self, segment: Segment) -> Segment:
        self._slabs[segment.name] = Slab(segment)
        return segment

    def record_filled(self, used_bytes: dict[str, int]) -> None:
        for name, size_bytes in used_bytes.items():
            slab = self._slabs[name]
            slab.touched_bytes = max(slab.touched_bytes, size_bytes)

    def take_back(self, name: str) -> None:
        self._idle.append(self._slabs[name])

    def open(self, packed: Packed, shared: Sequence[torch.UntypedStorage] = ()) -> Any:
        """Unpack a batch. Its buffers become idle automatically once its tensors have been freed."""
        self._collect()
        leased = len(_leased_in_process)
        may_lease = leased < _MAX_LEASED_IN_POOL or (
            leased < _MAX_LEASED_IN_PROCESS and self.leased < _MAX_LEASED_IN_POOL
        )

        def borrow(place: Place, largest_bytes: int) -> memoryview | None:
            slab = self._slabs[place[0]]
            if not may_lease or place[2] < largest_bytes * _COPY_BELOW_SHARE:
                return None
            if packed.used_bytes[place[0]] < slab.touched_bytes * 2 * _COPY_BELOW_SHARE:
                return None
            if not slab.leases:
                slab.generation = forks.generation
                _leased_in_process.add(slab.segment.memory)
            slab.leases += 1
            view = self._view(place)
            batch_memory.when_unused(view, self._returned.append, slab)
            return view

        try:
            return unpack(packed, borrow, self._view, shared)
        finally:
            self.release(packed)

    def release(self, packed: Packed) -> None:
        """Mark a batch's buffers as idle, except those that the loop has a view of."""
        self._idle += (slab for name in packed.used_bytes if not (slab := self._slabs[name]).leases)

    def shed(self, keep: int) -> None:
        """Close idle buffers until at most `keep` remain, not counting those leased to the loop."""
        self._collect()
        most = keep + self.leased
        while self._idle and len(self._slabs) > most:
            self._close(self._idle.pop(0))

    def close(self) -> None:
        self._collect()
        for slab in list(self._slabs.values()):
            self._close(slab)
        self._idle.clear()

    def abandon(self) -> None:
        for slab in self._slabs.values():
            slab.segment.close()
        self._slabs.clear()
        self._idle.clear()
        self._returned.clear()

    def _view(self, place: Place) -> memoryview:
        name, offset, size_bytes = place
        return memoryview(self._slabs[name].segment.memory)[offset : offset + size_bytes]

    def _collect(self) -> None:
        while self._returned:
            slab = self._returned.popleft()
            slab.leases -= 1
            if not slab.leases and slab.segment.name in self._slabs:
                _leased_in_process.discard(slab.segment.memory)
                if slab.generation == forks.generation and batch_memory.MAY_REUSE:
                    self._idle.append(slab)
                else:
                    self._close(slab, in_use=True)

    def _close(self, slab: Slab, *, in_use: bool = False) -> None:
        del self._slabs[slab.segment.name]
        self._closed_names.append(slab.segment.name)
        if not in_use and not slab.leases:
            slab.segment.discard()
        slab.segment.close()
