"""Pickles the user's objects for a process that is not forked, and names the member that cannot be pickled."""

import functools
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any

import cloudpickle

Reducer = Callable[[Any], Any]
_MAX_PATH_STEPS = 32


class CannotPickle(Exception):
    """Reports the path of the member that could not be pickled, so that the calling code can word the error."""

    def __init__(self, path: str, error: Exception) -> None:
        super().__init__(path, error)
        self.path, self.error = path, error


def dump(
    value: object,
    file: IO[bytes],
    members: Mapping[str, object],
    *,
    by_value: bool = False,
    reducers: Mapping[type, Reducer] | None = None,
    reducer_override: Reducer | None = None,
    protocol: int = pickle.DEFAULT_PROTOCOL,
) -> bool:
    """Pickle as `multiprocessing` does, or failing that with classes and functions by value. Return True if by value.

    Locks, queues and shared tensors can be pickled only while a process starts, so call this from the `__reduce__` of
    an argument for `Process`.

    Args:
        members: The user's objects within `value`, keyed by the names that start `CannotPickle.path`.
        by_value: Skip the attempt to pickle by name.
        reducers: Reducers by exact type. They take priority over those of `multiprocessing`.
        reducer_override: Used as `Pickler.reducer_override`, which also sees instances of subclasses.
        protocol: Protocol 5 writes arrays without a copy, but keeps them read-only if they were, unlike a stock worker.
    """
    pickler = functools.partial(_pickler_class, reducers or {}, reducer_override)
    start = file.tell()
    if not by_value:
        if _attempt(pickler(pickle.Pickler), value, file, protocol) is None:
            return False
        file.seek(start)
        file.truncate()
    if (error := _attempt(pickler(cloudpickle.Pickler), value, file, protocol)) is None:
        return True
    raise CannotPickle(_path_to_blame(members, pickler(cloudpickle.Pickler)), error) from error


def passed_descriptors() -> list[int]:
    """Return the list of file descriptors that pickling has queued for the process that is being started."""
    return getattr(context.get_spawning_popen(), "_fds", [])


def _attempt(
    pickler_class: Any, value: object, file: IO[bytes], protocol: int = pickle.HIGHEST_PROTOCOL
) -> Exception | None:
    passed_before = len(passed_descriptors())
    try:
        pickler_class(file, protocol).dump(value)
    except Exception as error:
        del passed_descriptors()[passed_before:]  # A process cannot be passed the same descriptor twice.
        if isinstance(error, MemoryError):
            raise
        return error
    return None


def _pickler_class(reducers: Mapping[type, Reducer], override: Reducer | None, base: Any) -> Any:
    by_value = base is cloudpickle.Pickler
    # A notebook's classes can be pickled by name, but a new process cannot import them.
    refuses_main = not by_value and not hasattr(sys.modules["__main__"], "__file__")

    def reducer_override(self: Any, value: Any) -> Any:
        if override and (reduced := override(value)) is not NotImplemented:
            return reduced
        if refuses_main and callable(value) and getattr(value, "__module__", None) == "__main__":
            raise pickle.PicklingError("a new process cannot import this")
        return base.reducer_override(self, value) if by_value else NotImplemented

    table = {**ForkingPickler(io.BytesIO()).dispatch_table, **(base.dispatch_table if by_value else {}), **reducers}
    hook = {"reducer_override": reducer_override} if override or refuses_main else {}
    return type("Pickler", (base,), {"dispatch_table": table, **hook})


def _path_to_blame(members: Mapping[str, object], pickler_class: Any) -> str:
    path, ancestors = "", set[int]()

    class Pickler(pickler_class):  # type: ignore[misc]
        def persistent_id(self, member: object) -> int | None:
            # Skip references to an owner, or this member would be blamed for the owner's other members.
            return 0 if id(member) in ancestors else None

    children: Iterator[tuple[str, object]] = iter(members.items())
    passed_before = len(passed_descriptors())
    with open(os.devnull, "wb") as nowhere:
        for _ in range(_MAX_PATH_STEPS):
            unseen = ((step, child) for step, child in children if id(child) not in ancestors)
            found = next((each for each in unseen if _attempt(Pickler, each[1], nowhere) is not None), None)
            if found is None:
                break
            path += found[0]
            ancestors.add(id(found[1]))
            children = _children(found[1])
    del passed_descriptors()[passed_before:]
    return path or next(iter(members))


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
