"""Gets a dataset into a worker that is not forked.

`Process.start` would write the pickle down a pipe, and wait for a child that reads only after its slow imports.
Here it goes into shared memory instead, so workers start side by side.
"""

import functools
import io
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from memsafe._parity.spec import WorkerSpec
from memsafe._system.current import host
from memsafe._system.segments import Passed, Segment
from memsafe._transport import pickling


class Shipper:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self.by_value = False
        """Whether to send classes and functions themselves, where a worker cannot find them by name."""
        self._last: weakref.ref[Segment] | None = None
        self._copies: dict[int, tuple[torch.UntypedStorage, Segment]] = {}

    def pickle(self) -> Segment:
        """Locks, queues and shared tensors can be pickled only while a process starts, and for that process alone."""
        spec, file = self._spec, io.BytesIO()
        members = {"dataset": spec.dataset, "collate_fn": spec.collate_fn, "worker_init_fn": spec.worker_init_fn}
        as_stock = ForkingPickler(file).dispatch_table[torch.UntypedStorage]
        reducers: dict[type, Any] = {torch.UntypedStorage: functools.partial(self._reduce_storage, as_stock)}
        try:
            self.by_value = pickling.dump(spec, file, members, by_value=self.by_value, reducers=reducers)
        except pickling.CannotPickle as failure:
            raise _in_words(failure.path, failure.error) from failure.error
        data = file.getvalue()
        segment = self._last and self._last()
        if not segment or segment.size_bytes != len(data) or not data.startswith(segment.memory):
            segment = Segment.holding(data)
            self._last = weakref.ref(segment)
        return segment

    def _reduce_storage(self, as_stock: Any, storage: torch.UntypedStorage) -> Any:
        """Stock moves a dataset's tensors to /dev/shm. Those that do not fit there get one shared copy elsewhere."""
        free_bytes = host.shm().free_bytes
        size_bytes = storage.nbytes()
        if storage.device.type != "cpu" or storage.is_shared() or free_bytes is None or 2 * size_bytes <= free_bytes:
            return as_stock(storage)
        if storage.data_ptr() not in self._copies:
            data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data
            self._copies[storage.data_ptr()] = storage, Segment.holding(data)
        return _storage_on, (Passed(self._copies[storage.data_ptr()][1]),)


def _in_words(path: str, error: Exception) -> Exception:
    kind = type(error) if type(error) in (pickle.PicklingError, RuntimeError, AttributeError) else TypeError
    return kind(
        f"cannot pickle `{path}` to send it to a worker process: {error}. Open or create it on first "
        "use in the worker, leave it out in `__getstate__`, or use num_workers=0."
    )


class Parcel:
    """An argument for `Process`, which has the shipper pickle its spec at the one moment when that can be done."""

    def __init__(self, shipper: Shipper) -> None:
        self._shipper = shipper
        self.segment: Segment | None = None
        self.error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        passed_before = len(pickling.passed_descriptors())
        try:
            self.segment = self._shipper.pickle()
        except Exception as error:  # On Windows the child is running by now, and must be stopped first.
            del pickling.passed_descriptors()[passed_before:]
            self.error = error
        return tuple, ()


def _storage_on(segment: Segment) -> torch.UntypedStorage:
    return torch.frombuffer(memoryview(segment.memory), dtype=torch.uint8).untyped_storage()
