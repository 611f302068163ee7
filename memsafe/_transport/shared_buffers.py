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
from memsafe._transport.packing import Packed, Place, buffer_size_bytes, unpack

# Each mapping holds descriptors. Beyond these limits batches are copied out, so the loop can keep any number of them.
_MAX_LEASED_IN_POOL = 16
_MAX_LEASED_IN_PROCESS = 48
# A tensor this much smaller than its batch's largest is copied, so that keeping it does not hold a whole buffer.
_COPY_BELOW_SHARE = 1 / 8

_leased_in_process: "weakref.WeakSet[Any]" = weakref.WeakSet()


@dataclass(eq=False)
class SharedBuffer:
    """One shared buffer. `leases` counts the loop's storages on it, and `generation` detects a fork during a lease."""

    segment: Segment
    touched_bytes: int = 0
    leases: int = 0
    generation: int = 0


class SharedBuffers:
    """All of one pool's shared buffers, as the loop's process sees them."""

    def __init__(self) -> None:
        self._buffers: dict[str, SharedBuffer] = {}
        self._idle: list[SharedBuffer] = []
        self._returned: deque[SharedBuffer] = (
            deque()
        )  # A deque, since finalizers may append from any thread at any point.
        self._closed_names: list[str] = []
        forks.abandon_in_children(self)

    @property
    def held_bytes(self) -> int:
        return sum(buffer.touched_bytes for buffer in self._buffers.values() if not buffer.leases)

    @property
    def leased(self) -> int:
        return sum(1 for buffer in self._buffers.values() if buffer.leases)

    def __len__(self) -> int:
        return len(self._buffers)

    def take_closed_names(self) -> list[str]:
        """Return and clear the names of the closed buffers that workers have not yet been told to unmap."""
        names, self._closed_names = self._closed_names, []
        return names

    def lend(self, needed_bytes: int, mapped_names: Container[str]) -> Segment | None:
        """Return a buffer for a worker to fill, preferably one that it has mapped.

        On None, the worker makes its own.
        """
        self._collect()
        for buffer in [buffer for buffer in self._idle if buffer.segment.size_bytes < needed_bytes]:
            self._idle.remove(buffer)
            self._close(buffer)
        if self._idle:
            buffer = next((s for s in reversed(self._idle) if s.segment.name in mapped_names), self._idle[-1])
            self._idle.remove(buffer)
            return buffer.segment
        try:
            return self.adopt(Segment.create(buffer_size_bytes(needed_bytes)))
        except OSError:
            return None

    def adopt(self, segment: Segment) -> Segment:
        self._buffers[segment.name] = SharedBuffer(segment)
        return segment

    def record_filled(self, used_bytes: dict[str, int]) -> None:
        for name, size_bytes in used_bytes.items():
            buffer = self._buffers[name]
            buffer.touched_bytes = max(buffer.touched_bytes, size_bytes)

    def take_back(self, name: str) -> None:
        self._idle.append(self._buffers[name])

    def open(self, packed: Packed, shared: Sequence[torch.UntypedStorage] = ()) -> Any:
        """Unpack a batch. Its buffers become idle automatically once its tensors have been freed."""
        self._collect()
        leased = len(_leased_in_process)
        may_lease = leased < _MAX_LEASED_IN_POOL or (
            leased < _MAX_LEASED_IN_PROCESS and self.leased < _MAX_LEASED_IN_POOL
        )

        def borrow(place: Place, largest_bytes: int) -> memoryview | None:
            buffer = self._buffers[place[0]]
            if not may_lease or place[2] < largest_bytes * _COPY_BELOW_SHARE:
                return None
            if packed.used_bytes[place[0]] < buffer.touched_bytes * 2 * _COPY_BELOW_SHARE:
                return None
            if not buffer.leases:
                buffer.generation = forks.generation
                _leased_in_process.add(buffer.segment.memory)
            buffer.leases += 1
            view = self._view(place)
            batch_memory.when_unused(view, self._returned.append, buffer)
            return view

        try:
            return unpack(packed, borrow, self._view, shared)
        finally:
            self.release(packed)

    def release(self, packed: Packed) -> None:
        """Mark a batch's buffers as idle, except those that the loop has a view of."""
        self._idle += (buffer for name in packed.used_bytes if not (buffer := self._buffers[name]).leases)

    def shed(self, keep: int) -> None:
        """Close idle buffers until at most `keep` remain, not counting those leased to the loop."""
        self._collect()
        most = keep + self.leased
        while self._idle and len(self._buffers) > most:
            self._close(self._idle.pop(0))

    def close(self) -> None:
        self._collect()
        for buffer in list(self._buffers.values()):
            self._close(buffer)
        self._idle.clear()

    def abandon(self) -> None:
        for buffer in self._buffers.values():
            buffer.segment.close()
        self._buffers.clear()
        self._idle.clear()
        self._returned.clear()

    def _view(self, place: Place) -> memoryview:
        name, offset, size_bytes = place
        return memoryview(self._buffers[name].segment.memory)[offset : offset + size_bytes]

    def _collect(self) -> None:
        while self._returned:
            buffer = self._returned.popleft()
            buffer.leases -= 1
            if not buffer.leases and buffer.segment.name in self._buffers:
                _leased_in_process.discard(buffer.segment.memory)
                if buffer.generation == forks.generation and batch_memory.MAY_REUSE:
                    self._idle.append(buffer)
                else:
                    self._close(buffer, in_use=True)

    def _close(self, buffer: SharedBuffer, *, in_use: bool = False) -> None:
        del self._buffers[buffer.segment.name]
        self._closed_names.append(buffer.segment.name)
        if not in_use and not buffer.leases:
            buffer.segment.discard()
        buffer.segment.close()
