"""What a stream's reader must know of a dataset's insides: its source, and what reading has changed."""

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
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from memsafe._inspection import generators, randomness, reachable
from memsafe._inspection.digests import digest

_MAX_OBJECTS, _MAX_COPIED_ITEMS, _SAMPLED_ITEMS = 2000, 1024, 64
_CONTAINERS = (dict, list, set, deque)
_LIVE_SOURCES = (
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.queues.SimpleQueue,
    socket.socket,
    socket.SocketIO,
    subprocess.Popen,
)


def holds_live_source(dataset: object) -> bool:
    """Whether it visibly holds a queue, a pipe or a socket, from which a row can be read only once."""
    return any(_is_live_source(found.value) for found in reachable.walk({"dataset": dataset}, _MAX_OBJECTS))


def hugging_face_streams(dataset: object) -> list[Any]:
    return [each for each in _walk(dataset) if is_hugging_face_stream(each)]


def is_hugging_face_stream(thing: object) -> bool:
    """Its rows depend only on its `epoch`, and on a loaded state, which it applies as each iteration begins."""
    return issubclass(type(thing), getattr(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", ()))


class DatasetSnapshot:
    """The dataset's attributes, small containers and generators, to see whether reading moved them, or to undo it."""

    def __init__(self, dataset: object) -> None:
        self._copies = [(each, copy) for each in _walk(dataset) if (copy := _copy(each)) is not None]

    def is_current(self) -> bool:
        return all(_same(copy, _copy(each)) for each, copy in self._copies)

    def restore(self) -> None:
        """In place, as others may hold these objects too. What it misses shows when the rows are checked."""
        for each, copy in self._copies:
            if not _same(copy, _copy(each)):
                with contextlib.suppress(Exception):
                    _restore(each, copy)


def _walk(dataset: object) -> Iterator[Any]:
    """The objects and their `__dict__`s, but nothing inside a Hugging Face stream, which starts afresh by itself."""
    hidden = set()
    for found in reachable.walk({"dataset": dataset}, _MAX_OBJECTS, code=False):
        if id(found.parent) in hidden:
            hidden.add(id(found))
            continue
        yield found.value
        if is_hugging_face_stream(found.value):
            hidden.add(id(found))
        elif (attributes := reachable.attributes_of(found.value)) is not None:
            yield attributes


def _is_live_source(thing: Any) -> bool:
    kind = type(thing)
    if issubclass(kind, _LIVE_SOURCES) or kind.__module__ == multiprocessing.connection.__name__:
        return True
    if issubclass(kind, multiprocessing.managers.BaseProxy):
        return hasattr(kind, "get_nowait")
    if issubclass(kind, io.IOBase):
        with contextlib.suppress(OSError, ValueError):
            mode = os.fstat(thing.fileno()).st_mode
            return bool(thing.readable()) and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
    return False


def _copy(thing: Any) -> Any:
    """A shallow copy, or for what is large, a checksum. None for what does not change in place."""
    kind = type(thing)
    with contextlib.suppress(Exception):
        if issubclass(kind, _CONTAINERS):
            if len(thing) > _MAX_COPIED_ITEMS:
                return len(thing), [id(item) for item in itertools.islice(thing, _SAMPLED_ITEMS)]
            return dict(thing) if issubclass(kind, dict) else list(thing)
        if kind is np.ndarray or (kind is torch.Tensor and thing.is_cpu and not thing.is_shared()):
            array = np.asarray(thing)
            return array.copy() if array.size <= _MAX_COPIED_ITEMS else digest(array, 1)
        if issubclass(kind, generators.KINDS) and not randomness.is_global(thing):
            return generators.access(thing).read()
    return None


def _same(old: Any, new: Any, depth: int = 4) -> bool:
    if old is new or type(old) is not type(new) or not depth:
        return old is new
    if type(old) is dict:
        return old.keys() == new.keys() and all(_same(old[key], new[key], depth - 1) for key in old)
    if type(old) in (list, tuple):
        return len(old) == len(new) and all(_same(*pair, depth - 1) for pair in zip(old, new, strict=True))
    if type(old) is np.ndarray:
        return old.size == new.size and digest(old, 1024) == digest(new, 1024)
    return type(old) in reachable.ATOMS and bool(old == new)


def _restore(thing: Any, copy: Any) -> None:
    if isinstance(thing, _CONTAINERS) and type(copy) is not tuple:
        thing.clear()
        (thing.update if isinstance(thing, dict | set) else thing.extend)(copy)
    elif isinstance(thing, np.ndarray | torch.Tensor) and type(copy) is np.ndarray:
        np.asarray(thing)[...] = copy
    elif isinstance(thing, generators.KINDS):
        generators.access(thing).write(copy)
