"""Pickles the dataset for workers that are not forked. It does so once, so that late workers get the same dataset.

`Process.start` would write the pickle to a pipe and wait for the child, which reads it only after its slow imports.
Here the pickle is in shared memory, so workers start in parallel. Locks, queues and shared tensors can be pickled only
for one process as it starts, so they are left out and passed among its arguments as `handles`.
"""

import ctypes
import functools
import io
import pickle
import socket
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from memsafe._base.classes import module_of
from memsafe._lanes import collation
from memsafe._lanes.spec import WorkerSpec
from memsafe._shared_list import SharedList
from memsafe._system.current import host
from memsafe._system.segments import Passed, Segment
from memsafe._transport import lazy_views, memory_maps, pickling


class PickledSpec:
    """A pickled `WorkerSpec` in shared memory, with the `handles` that it refers to."""

    def __init__(self, spec: WorkerSpec, *, by_value: bool) -> None:
        self.handles: list[Any] = []
        self._numbers: dict[int, tuple[int, object]] = {}
        file = io.BytesIO()
        members = {"dataset": spec.dataset, "collate_fn": spec.collate_fn, "worker_init_fn": spec.worker_init_fn}
        try:
            self.by_value = pickling.dump(spec, file, members, by_value=by_value, reducer_override=self._set_aside)
        except pickling.CannotPickle as failure:
            raise _pickling_error(failure.path, failure.error) from failure.error
        self.segment = Segment.holding(file.getbuffer())

    def _set_aside(self, value: Any) -> Any:
        if reduced := reduce_lazy(value) or memory_maps.reduce_mapped(value):
            return reduced
        is_on_device = isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)
        kind: Any = type(value)
        if not (is_on_device or _is_handle(kind)):
            return NotImplemented
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.handles), value
            self.handles.append(_SharedCopy(value) if _lacks_room_in_shm(value) else value)
        return _handle, (self._numbers[id(value)][0],)


def load(segment: Segment, handles: list[Any]) -> WorkerSpec:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return handles.__getitem__ if (module, name) == (__name__, "_handle") else super().find_class(module, name)

    spec: WorkerSpec = Unpickler(segment.memory).load()
    return spec


def _handle(number: int) -> Any:
    """Stand in for a handle in a pickle. `load` replaces this function with a lookup."""


def reduce_lazy(value: Any) -> tuple[Any, ...] | None:
    """Return a reduction that keeps a lazy tensor's values, or None if `value` needs none."""
    return (_itself, (lazy_views.resolved(value),)) if _would_lose_its_values(value) else None


def _itself(value: Any) -> Any:
    return value


def _would_lose_its_values(value: Any) -> bool:
    """Return whether this is a lazy tensor that torch's reducer would send with the wrong values.

    Other subclasses pickle their own flags, and a non-leaf tensor is left for torch to refuse.
    """
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_leaf:
        return False
    if collation.is_plain(value):
        return bool(value.numel() and lazy_views.is_lazy(value))
    return lazy_views.has_lazy_values(value)


@functools.cache
def _is_handle(kind: type) -> bool:
    if issubclass(kind, torch.UntypedStorage | SharedList | socket.socket | torch.cuda.Event):
        return True
    if issubclass(kind, ctypes.Array | ctypes.Structure | ctypes.c_int.__base__):
        return kind in ForkingPickler(io.BytesIO()).dispatch_table
    return any(module_of(base).startswith("multiprocessing.") for base in kind.__mro__)


def _lacks_room_in_shm(value: object) -> bool:
    if not isinstance(value, torch.UntypedStorage) or value.device.type != "cpu" or value.is_shared():
        return False
    if (free_bytes := host.shm().free_bytes) is not None and 2 * value.nbytes() > free_bytes:
        return True
    value.share_memory_()  # As stock would. Doing it now makes the next storage's check of free space accurate.
    return False


class _SharedCopy:
    """One shared copy of a storage that does not fit in /dev/shm, where stock would move it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._segment = Segment.holding(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)

    def __reduce__(self) -> tuple[Any, ...]:
        return _storage_on, (Passed(self._segment),)


def _storage_on(segment: Segment) -> torch.UntypedStorage:
    return torch.frombuffer(memoryview(segment.memory), dtype=torch.uint8).untyped_storage()


def _pickling_error(path: str, error: Exception) -> Exception:
    kind = type(error) if type(error) in (pickle.PicklingError, RuntimeError, AttributeError) else TypeError
    return kind(
        f"cannot pickle `{path}` to send it to a worker process: {error}. Open or create it on first "
        "use in the worker, leave it out in `__getstate__`, or use num_workers=0."
    )
