"""Questions about what a dataset holds: a queue or a socket, shared memory, or attributes that reading has changed."""

import contextlib
import io
import itertools
import multiprocessing.connection
import multiprocessing.managers
import multiprocessing.queues
import os
import queue
import socket
import stat
import subprocess
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from memsafe._inspection import connections, passive, randomness, reachable
from memsafe._inspection.digests import digest
from memsafe._inspection.generators import KINDS, access
from memsafe._inspection.leaves import data_bytes
from memsafe._inspection.passive import MISSING, is_a
from memsafe._system.mappings import Mapping, writable_mappings
from memsafe._torch import torch_private

_MAX_OBJECTS, _MAX_COPIED_ITEMS, _SAMPLED_ITEMS = 2000, 1024, 64
_CONTAINERS = (dict, list, set, deque)
_LIVE_SOURCES = (
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    socket.socket,
    subprocess.Popen,
)
_FILE_BASE = io.IOBase.__base__  # Unlike `io.IOBase`, it is not abstract.
_FILE_LAYERS = ((io.TextIOWrapper, "buffer"), (io.BufferedReader, "raw"), (io.BufferedRandom, "raw"))


def holds_live_source(dataset: object) -> bool:
    """Return whether the walk finds a queue, a pipe or a socket, from which a row can be read only once.

    An HTTP client's idle connections, and the queue that it keeps them in, hold no rows.
    """
    everything = reachable.walk({"dataset": dataset}, _MAX_OBJECTS)
    return any(_is_live_source(found.value) and not connections.is_in_idle_pool(found) for found in everything)


def holds_writable_shared_memory(root: object, least_bytes: int = 0) -> bool:
    """Return whether the walk finds a tensor or an array through which a write would reach a file or another process.

    Only Linux can tell for a tensor on memory that torch did not allocate. Elsewhere, such a tensor counts.
    """
    values = (found.value for found in reachable.walk({"root": root}, records=True))
    buffers = [each for each in values if is_a(each, (torch.Tensor, np.ndarray)) and data_bytes(each) >= least_bytes]
    if not buffers:
        return False
    mappings = writable_mappings()
    shared = mappings and [mapping for mapping in mappings if mapping.is_shared]
    return any(_is_writable_mapping(buffer, shared) for buffer in buffers)


class DatasetSnapshot:
    """A copy of the attributes, small containers, small arrays and generators that some objects hold.

    It shows whether reading has changed them, and it can undo the changes. Of a long container or a large array it
    keeps only a sample, but it notices any in-place torch operation on a tensor. With `generators=False`, it ignores
    the states of random generators.
    """

    def __init__(self, *roots: object, generators: bool = True, is_opaque: Callable[[Any], bool] | None = None) -> None:
        objects = (each for root in roots for each in objects_in(root, is_opaque))
        found = {id(each): each for each in objects if generators or not is_a(each, KINDS)}
        self._copies = [(each, copy) for each in found.values() if (copy := _copy(each)) is not None]
        self._versions = {key: (each, _version(each)) for key, each in found.items() if is_a(each, torch.Tensor)}

    def is_current(self) -> bool:
        if any(_version(tensor) != version for tensor, version in self._versions.values()):
            return False
        return all(_same(copy, _copy(each)) for each, copy in self._copies)

    def restore(self) -> None:
        """Undo the changes in place, since other objects may refer to the same containers.

        This never writes to a mapped file or to shared memory, and it leaves alone what was only sampled.
        """
        for each, copy in self._copies:
            with contextlib.suppress(Exception):
                is_restored = _same(copy, _copy(each)) or _restore(each, copy)
                if is_restored and id(each) in self._versions and type(copy) is np.ndarray:
                    self._versions[id(each)] = each, _version(each)


class _Sample(NamedTuple):
    """Stands for a container or an array that is too large to copy."""

    length: int
    contents: Any


def objects_in(dataset: object, is_opaque: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Yield the objects and their `__dict__`s, but nothing inside an object that `is_opaque`."""
    hidden = set()
    for found in reachable.walk({"dataset": dataset}, _MAX_OBJECTS, code=False):
        if id(found.parent) in hidden:
            hidden.add(id(found))
            continue
        yield found.value
        if is_opaque and is_opaque(found.value):
            hidden.add(id(found))
        elif (attributes := reachable.attributes_of(found.value)) is not None:
            yield attributes


def _is_live_source(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, _LIVE_SOURCES) or passive.module_name(kind) == multiprocessing.connection.__name__:
        return True
    if issubclass(kind, multiprocessing.managers.BaseProxy):
        return passive.class_attribute(kind, "get_nowait") is not MISSING
    return _reads_pipe_or_socket(thing)


def _reads_pipe_or_socket(file: Any, depth: int = 6) -> bool:
    """Look through the layers of a file object, such as text over gzip over a buffer, for the system's own file."""
    if not depth or not is_a(file, _FILE_BASE):
        return False
    with contextlib.suppress(OSError, ValueError):
        if is_a(file, io.FileIO):
            mode = os.fstat(io.FileIO.fileno(file)).st_mode
            return io.FileIO.readable(file) and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
        if passive.inherits(socket.SocketIO, type(file)):
            return True
        inner = [vars(layer)[name].__get__(file) for layer, name in _FILE_LAYERS if is_a(file, layer)]
        return any(_reads_pipe_or_socket(each, depth - 1) for each in inner or passive.attributes(file).values())
    return False


def _is_writable_mapping(buffer: Any, mappings: list[Mapping] | None) -> bool:
    """Return whether a tensor or an array lies in one of `mappings`. If that is None, judge by the memory's owner."""
    if is_a(buffer, np.ndarray):
        array = passive.array_view(buffer)
        if not array.flags.writeable:
            return False
        if mappings is None:
            return _may_be_mapped(buffer)
        address = array.__array_interface__["data"][0]
    else:
        with torch_private.without_torch_function():
            tensor = passive.plain_tensor(buffer)
            if tensor is None or not tensor.is_cpu or tensor.layout is not torch.strided:
                return False
            storage = tensor.untyped_storage()
        if mappings is None:
            return storage.is_shared() or not storage.resizable()
        address = storage.data_ptr()
    return any(address in mapping.addresses for mapping in mappings)


def _may_be_mapped(array: Any) -> bool:
    owner = array
    while is_a(owner, np.ndarray) or type(owner) is memoryview:
        owner = owner.obj if type(owner) is memoryview else vars(np.ndarray)["base"].__get__(owner)
    if is_a(owner, torch.Tensor):
        return _is_writable_mapping(owner, None)
    return not (owner is None or is_a(owner, bytearray))


def _version(tensor: torch.Tensor) -> int | None:
    with contextlib.suppress(RuntimeError):
        return torch_private.tensor_version(tensor)
    return None


def _copy(thing: Any) -> Any:
    """Return a shallow copy of a mutable object, a `_Sample` if it is large, or None if it is not compared."""
    kind = type(thing)
    with contextlib.suppress(Exception):  # Another thread may be changing it.
        if issubclass(kind, _CONTAINERS):
            base = passive.container_base(thing)
            if (length := base.__len__(thing)) > _MAX_COPIED_ITEMS:
                return _Sample(length, [id(item) for item in passive.first(base.__iter__(thing), _SAMPLED_ITEMS)])
            if issubclass(kind, OrderedDict) and all(map(passive.is_atom, dict.keys(thing))):
                return list(OrderedDict.items(thing))  # This has an order of its own, but it hashes the keys.
            return list(dict.items(thing) if base is dict else base.__iter__(thing))
        # Another process may write to shared memory at any time, and that says nothing about this one's reading.
        if kind is np.ndarray or (kind is torch.Tensor and not _is_shared(thing)):
            if (array := passive.array_view(thing)) is None:
                return None
            return array.copy() if array.size <= _MAX_COPIED_ITEMS else _Sample(array.size, digest(array, 1))
        if issubclass(kind, KINDS) and not randomness.is_global(thing):
            return access(thing).read()
    return None


def _is_shared(tensor: torch.Tensor) -> bool:
    with torch_private.without_torch_function():
        return bool(tensor.untyped_storage().is_shared())


def _same(old: Any, new: Any, depth: int = 6) -> bool:
    """Compare plain data by value, and any other object by identity."""
    kind = type(old)
    if old is new or kind is not type(new) or not depth:
        return old is new
    if kind is dict:
        return len(old) == len(new) and all(map(_same, old.items(), new.items(), itertools.repeat(depth - 1)))
    if kind is list or kind is tuple or kind is _Sample:
        return len(old) == len(new) and all(_same(*pair, depth - 1) for pair in zip(old, new, strict=True))
    if kind is np.ndarray:
        return old.size == new.size and digest(old, 1024) == digest(new, 1024)
    return passive.is_atom(old) and bool(old == new)


def _restore(thing: Any, copy: Any) -> bool:
    """Write a copy back, and return whether that was possible."""
    if type(copy) is _Sample:
        return False
    if is_a(thing, KINDS):
        access(thing).write(copy)
    elif type(copy) is np.ndarray:
        if (array := passive.array_view(thing)).shape != copy.shape or _is_writable_mapping(thing, writable_mappings()):
            return False
        array[...] = copy
    elif is_a(thing, dict):
        base: Any = OrderedDict if is_a(thing, OrderedDict) else dict
        base.clear(thing)
        for key, value in copy:
            base.__setitem__(thing, key, value)
    else:
        base = passive.container_base(thing)
        base.clear(thing)
        (base.update if base is set else base.extend)(thing, copy)
    return True
