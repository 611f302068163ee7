"""Copies the job to a process that is not forked.

Unlike the loader's shipping, this shares no tensor with the child, whose writes must not reach the caller.
"""

import io
import multiprocessing
import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import torch

from memsafe._base.notices import MemoryLimitError
from memsafe._base.text import format_bytes
from memsafe._tools.recommend.job import Job


class Parcel:
    """An argument for `Process` that arrives as a path. Locks and queues can be pickled only while a process starts."""

    def __init__(self, job: Job, path: Path, allowance_bytes: int) -> None:
        self._job, self._path, self._allowance_bytes = job, path, allowance_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        given = dict(self._job.given)
        if isinstance(context := given.get("multiprocessing_context"), multiprocessing.context.BaseContext):
            given["multiprocessing_context"] = context.get_start_method()
        job = Job(self._job.dataset, given, self._job.train)
        # A notebook's classes pickle by name without complaint, and then cannot be found.
        in_script = hasattr(sys.modules["__main__"], "__file__")
        try:
            self._write(job, pickle.Pickler if in_script else _NamesOnly, by_value=False)
        except MemoryError:
            raise
        except Exception:
            try:
                self._write(job, cloudpickle.Pickler, by_value=True)
            except MemoryError:
                raise
            except Exception as error:
                raise TypeError(
                    f"cannot pickle the dataset or a loader argument to measure it in another process: {error}. "
                    "Open or create that member on first use, or leave it out in `__getstate__`."
                ) from error
        return Path, (str(self._path),)

    def _write(self, job: Job, base: Any, *, by_value: bool) -> None:
        with self._path.open("wb") as file:
            # The file may be in memory as well as the child's copy.
            capped = _CappedFile(file, self._allowance_bytes // 2)
            _pickler(base, {torch.UntypedStorage: _reduce_storage})(capped, 5).dump((job, by_value))


def unpack(path: Path) -> tuple[Job, bool]:
    """A fresh copy of the job, and whether it had to travel by value."""
    with path.open("rb") as file:
        job, by_value = pickle.load(file)
    return job, by_value


class ByValue:
    """Arrives in a stock worker as the object itself, even a lambda or a notebook's class."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _pickler(cloudpickle.Pickler, {})(file).dump(self._value)
        return pickle.loads, (file.getvalue(),)


class _NamesOnly(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if callable(value) and getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError("a new process cannot import this")
        return NotImplemented


class _CappedFile:
    def __init__(self, file: BinaryIO, most_bytes: int) -> None:
        self._file, self._most_bytes = file, most_bytes

    def write(self, data: Any) -> int:
        if self._file.tell() + memoryview(data).nbytes > self._most_bytes:
            raise MemoryLimitError(
                f"the dataset holds more than {format_bytes(self._most_bytes)}, which leaves no room for the copy that "
                "recommend() measures where processes are spawned. Measure a dataset built from part of the data."
            )
        return self._file.write(data)


def _pickler(base: Any, own: dict[type, Any]) -> Any:
    by_value = base.dispatch_table if base is cloudpickle.Pickler else {}
    return type(
        "Pickler", (base,), {"dispatch_table": {**by_value, **ForkingPickler(io.BytesIO()).dispatch_table, **own}}
    )


def _reduce_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).numpy()
    return _storage_of, (pickle.PickleBuffer(data),)  # type: ignore[arg-type]


def _storage_of(data: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).untyped_storage() if data else torch.UntypedStorage(0)
