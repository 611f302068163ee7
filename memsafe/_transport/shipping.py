"""Gets a dataset into a worker that is not forked.

`Process.start` would write the pickle down a pipe, and wait for a child that reads only after its slow imports.
Here it goes into shared memory instead, so workers start side by side.
"""

import copyreg
import functools
import io
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle
import torch

from memsafe._parity.spec import WorkerSpec
from memsafe._system.current import host
from memsafe._system.segments import Passed, Segment

_MAX_PATH_STEPS = 32


class Shipper:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self.by_value = False
        """Whether to send classes and functions themselves, where a worker cannot find them by name."""
        self._last: weakref.ref[Segment] | None = None
        self._copies: dict[int, tuple[torch.UntypedStorage, Segment]] = {}

    def pickle(self) -> Segment:
        """Locks, queues and shared tensors can be pickled only while a process starts, and for that process alone."""
        data = None
        passed = _passed_descriptors()
        passed_before = len(passed)
        if not self.by_value:
            try:
                data = self._dumps(self._spec, pickle.Pickler)
            except MemoryError:
                raise
            except Exception:
                data = None
            self.by_value = data is None or (not hasattr(sys.modules["__main__"], "__file__") and b"__main__" in data)
        if data is None or self.by_value:
            del passed[passed_before:]  # The first attempt's descriptors. A process cannot be given one twice.
            try:
                data = self._dumps(self._spec, cloudpickle.Pickler)
            except MemoryError:
                raise
            except Exception as error:
                raise self._explain(error) from error
        segment = self._last and self._last()
        if not segment or segment.size_bytes != len(data) or not data.startswith(segment.memory):
            segment = Segment.holding(data)
            self._last = weakref.ref(segment)
        return segment

    def _dumps(self, value: object, base: Any) -> bytes:
        reducers = ForkingPickler(io.BytesIO()).dispatch_table
        own = {torch.UntypedStorage: functools.partial(self._reduce_storage, reducers[torch.UntypedStorage])}
        table = {**(copyreg.dispatch_table if base is pickle.Pickler else base.dispatch_table), **reducers, **own}
        file = io.BytesIO()
        type("Pickler", (base,), {"dispatch_table": table})(file, pickle.DEFAULT_PROTOCOL).dump(value)
        return file.getvalue()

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

    def _explain(self, error: Exception) -> Exception:
        spec = self._spec
        members = {"dataset": spec.dataset, "collate_fn": spec.collate_fn, "worker_init_fn": spec.worker_init_fn}
        path, seen = "", set[int]()
        children: Iterator[tuple[str, object]] = iter(members.items())
        for _ in range(_MAX_PATH_STEPS):
            found = next(((s, c) for s, c in children if id(c) not in seen and not self._pickles(c, seen)), None)
            if found is None:
                break
            path += found[0]
            seen.add(id(found[1]))
            children = _children(found[1])
        message = (
            f"cannot pickle `{path or 'dataset'}` to send it to a worker process: {error}. Open or create it on first "
            "use in the worker, leave it out in `__getstate__`, or use num_workers=0."
        )
        return (type(error) if type(error) in (pickle.PicklingError, RuntimeError, AttributeError) else TypeError)(
            message
        )

    def _pickles(self, value: object, ancestors: set[int]) -> bool:
        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, member: object) -> int | None:
                # A member that points back at its owner is not to blame for the owner's other members.
                return 0 if id(member) in ancestors else None

        try:
            self._dumps(value, Pickler)
        except Exception:
            return False
        return True


class Parcel:
    """An argument for `Process`, which has the shipper pickle its spec at the one moment when that can be done."""

    def __init__(self, shipper: Shipper) -> None:
        self._shipper = shipper
        self.segment: Segment | None = None
        self.error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        passed_before = len(_passed_descriptors())
        try:
            self.segment = self._shipper.pickle()
        except Exception as error:  # On Windows the child is running by now, and must be stopped first.
            del _passed_descriptors()[passed_before:]
            self.error = error
        return tuple, ()


def _passed_descriptors() -> list[int]:
    """Those that pickling has asked to be passed to the process that is being started."""
    return getattr(context.get_spawning_popen(), "_fds", [])


def _storage_on(segment: Segment) -> torch.UntypedStorage:
    return torch.frombuffer(memoryview(segment.memory), dtype=torch.uint8).untyped_storage()


def _children(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{number}]", item) for number, item in enumerate(value))
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif closure := getattr(value, "__closure__", None):
        yield from (
            (f".<{name}>", cell.cell_contents) for name, cell in zip(value.__code__.co_freevars, closure, strict=True)
        )
    elif not isinstance(value, type):
        slots = (name for name in getattr(type(value), "__slots__", ()) if hasattr(value, name))
        yield from ((f".{name}", getattr(value, name)) for name in slots)
        yield from ((f".{name}", item) for name, item in getattr(value, "__dict__", {}).items())
