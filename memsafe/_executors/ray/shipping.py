"""Carries the dataset to actors, which may share no memory, files or environment with the loop's process.

The dataset travels as the bytes of an ordinary pickle, because arrays that Ray itself unpickles are read-only.
"""

import ctypes
import importlib.abc
import importlib.util
import io
import os
import pickle
import socket
import sys
import sysconfig
import tokenize
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from memsafe import __version__
from memsafe._base.classes import module_of
from memsafe._lanes.spec import WorkerSpec
from memsafe._transport import memory_maps, pickled_spec, pickling

# Streams choose their shards by these, and Lightning seeds its workers by the last two.
_RANK_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK"),
    *("SLURM_PROCID", "SLURM_NTASKS", "JSM_NAMESPACE_RANK", "PL_GLOBAL_SEED", "PL_SEED_WORKERS"),
)
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


class Source(NamedTuple):
    path: str | None
    """None for a namespace package."""
    text: str


class Shipment(NamedTuple):
    """All that an actor needs before its first request. It is put in the object store once for each pool."""

    version: str
    pickled: NDArray[np.uint8]
    sources: dict[str, Source]
    variables: dict[str, str | None]


class Refresh(NamedTuple):
    """Gives an actor the new contents of the dataset's shared tensors, by their numbers."""

    contents: dict[int, bytes]


class SharedTensors:
    """Watches the dataset's tensors in shared memory. Stock's persistent workers see what the loop writes there."""

    def __init__(self, storages: list[torch.UntypedStorage]) -> None:
        self._storages, self._digests = storages, [*map(_digest, storages)]

    def changes(self) -> Refresh | None:
        """Return what has changed since the last call."""
        before, self._digests = self._digests, [*map(_digest, self._storages)]
        changed = [number for number, digest in enumerate(self._digests) if digest != before[number]]
        return Refresh({number: bytes(memory_of(self._storages[number])) for number in changed}) if changed else None


def pack(spec: WorkerSpec) -> tuple[Shipment, SharedTensors]:
    # Both lists fill up while the spec is pickled, and are pickled after it.
    shared: list[torch.UntypedStorage] = []
    of_script: list[Any] = []

    def reduce(value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            if value.__module__ == "__main__" and vars(sys.modules["__main__"]).get(value.__qualname__) is value:
                of_script.append(value)
        elif isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
            if value.is_shared():
                shared.append(value)
            return storage_holding, (pickle.PickleBuffer(memory_of(value)),)
        elif isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta):
            raise TypeError(f"it is on {value.device}, which another machine cannot reach")
        elif isinstance(value, socket.socket) or module_of(type(value)).startswith("multiprocessing."):
            raise TypeError(f"a {type(value).__name__} works only on the machine that made it")
        return pickled_spec.reduce_lazy(value) or memory_maps.reduce_mapped(value) or NotImplemented

    file = io.BytesIO()
    members = {"dataset": spec.dataset, "collate_fn": spec.collate_fn, "worker_init_fn": spec.worker_init_fn}
    try:
        pickling.dump((spec, shared, of_script), file, members, by_value=True, reducer_override=reduce, protocol=5)
    except pickling.CannotPickle as failure:
        raise TypeError(
            f"cannot pickle `{failure.path}` to send it to a Ray actor: {failure.error}. Open or create it on first "
            "use in the worker, or leave it out in `__getstate__`."
        ) from failure.error
    variables = {name: os.environ.get(name) for name in _RANK_VARIABLES}
    pickled = np.frombuffer(file.getbuffer(), np.uint8)
    return Shipment(__version__, pickled, _user_sources(), variables), SharedTensors(shared)


def unpack(shipment: Shipment) -> tuple[WorkerSpec, list[torch.UntypedStorage]]:
    """Set up this process as the dataset expects, and return the spec and the storages that `Refresh` refers to."""
    if shipment.version != __version__:
        raise ImportError(f"this node has memsafe {__version__}, and the loop has {shipment.version}")
    for name, value in shipment.variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    sys.meta_path.append(_SentModules(shipment.sources))
    spec, shared, of_script = pickle.loads(shipment.pickled.data)
    # The script's classes can then go back by name. A class that went back by value would overwrite the original.
    script = sys.modules["__main__"] = ModuleType("__main__")
    vars(script).update({each.__qualname__: each for each in of_script})
    return spec, shared


def memory_of(storage: torch.UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def storage_holding(contents: bytes | bytearray) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(contents), device="cpu")
    memory_of(storage)[:] = contents
    return storage


def _digest(storage: torch.UntypedStorage) -> int:
    return xxhash.xxh3_64_intdigest(memory_of(storage))


def _user_sources() -> dict[str, Source]:
    """Return the source of each imported module that is neither Python's own nor an installed package's."""
    sources: dict[str, Source] = {}
    standard_folder = sysconfig.get_path("stdlib") + os.sep
    for name, module in list(sys.modules.items()):
        path = vars(module).get("__file__") if type(module) is ModuleType else None
        if type(path) is not str or not path.endswith(".py") or path.startswith(standard_folder):
            continue
        if name.partition(".")[0] in ("__main__", "memsafe") or any(each in path for each in _INSTALL_FOLDERS):
            continue
        try:
            with tokenize.open(path) as file:
                sources[name] = Source(path, file.read())
        except (OSError, SyntaxError, UnicodeError):
            continue
        while name := name.rpartition(".")[0]:
            sources.setdefault(name, Source(None, ""))
    return sources


class _SentModules(importlib.abc.MetaPathFinder, importlib.abc.ExecutionLoader):
    """Imports the user's modules from their sent source. It is asked last, so a node's own copy comes first."""

    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if fullname not in self._sources:
            return None
        if self._sources[fullname].path is None:
            return ModuleSpec(fullname, None, is_package=True)
        return importlib.util.spec_from_loader(fullname, self)

    def get_source(self, fullname: str) -> str:
        return self._sources[fullname].text

    def get_filename(self, fullname: str) -> str:
        return str(self._sources[fullname].path)

    def is_package(self, fullname: str) -> bool:
        return os.path.basename(self.get_filename(fullname)) == "__init__.py"
