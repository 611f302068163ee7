"""Copies the user's objects to a process that is not forked.

Unlike a worker's copy, this shares no tensor with the child, whose writes must not reach the caller.
"""

import io
import math
import operator
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from memsafe._base.errors import MemoryLimitError
from memsafe._base.text import format_bytes
from memsafe._transport import pickling

_OBJECTS, _STORAGES = "objects", "storages"


@dataclass(frozen=True)
class Copy:
    original: object
    members: Mapping[str, object]
    """The user's objects in it, by the names that the user knows."""
    most_bytes: float = math.inf
    gpu_device: str | None = None
    """Where what is on a GPU goes, if not to the same one."""

    def write(self, folder: Path, *, by_value: bool) -> None:
        storages = _Storages(folder / _STORAGES, self.gpu_device)
        unshared = operator.methodcaller("__reduce_ex__", 5)
        reducers: dict[type, Any] = dict.fromkeys((torch.Tensor, torch.nn.Parameter), unshared)
        reducers[torch.UntypedStorage] = storages.reduce
        with _CappedFile(folder / _OBJECTS, self.most_bytes) as file:
            try:
                by_value = pickling.dump(
                    self.original, file, self.members, by_value=by_value, reducers=reducers, protocol=5
                )
            except pickling.CannotPickle as failure:
                raise TypeError(
                    f"cannot pickle `{failure.path}` to measure it in another process: {failure.error}. "
                    "Open or create it on first use, or leave it out in `__getstate__`."
                ) from failure.error
            pickle.dump(by_value, file)
            file.check_room(sum(storage.nbytes() for storage in storages.numbers))
        storages.save()


class WrittenAtStart:
    """An argument for `Process` that arrives as None. Locks and queues can be pickled only while a process starts."""

    def __init__(self, copy: Copy, folder: Path) -> None:
        self._copy, self._folder = copy, folder

    def __reduce__(self) -> tuple[Any, ...]:
        self._copy.write(self._folder, by_value=False)
        return type(None), ()


def load(folder: Path) -> tuple[Any, bool]:
    """A fresh copy, and whether it had to travel by value."""
    with (folder / _OBJECTS).open("rb") as file:
        return pickle.load(file), pickle.load(file)


class _Storages:
    """Tensors' data goes through `torch.save`, which takes it off a GPU and puts it back one piece at a time."""

    def __init__(self, path: Path, gpu_device: str | None) -> None:
        self._path, self._gpu_device = path, gpu_device
        self.numbers: dict[torch.UntypedStorage, int] = {}

    def reduce(self, storage: torch.UntypedStorage) -> tuple[Any, ...]:
        return operator.getitem, (self, self.numbers.setdefault(storage, len(self.numbers)))

    def save(self) -> None:
        torch.save([torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for s in self.numbers], self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_storages, (self._path, self._gpu_device)


def _load_storages(path: Path, gpu_device: str | None) -> list[torch.UntypedStorage]:
    def place(storage: Any, location: str) -> Any:
        location = location if location == "cpu" else gpu_device or location
        return torch.serialization.default_restore_location(storage, location)

    return [tensor.untyped_storage() for tensor in torch.load(path, map_location=place, weights_only=False)]


class _CappedFile(io.BufferedWriter):
    def __init__(self, path: Path, most_bytes: float) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self._most_bytes = most_bytes

    def write(self, data: Any) -> int:
        self.check_room(memoryview(data).nbytes)
        return super().write(pickle.PickleBuffer(data).raw())

    def check_room(self, size_bytes: int) -> None:
        if self.tell() + size_bytes > self._most_bytes:
            raise MemoryLimitError(
                f"the dataset holds more than {format_bytes(self._most_bytes)}, which leaves no room for the copy that "
                "is measured where processes are spawned. Measure a dataset built from part of the data."
            )
