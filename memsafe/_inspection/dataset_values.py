"""Find, save and restore the plain values that reading changes in a dataset: counters, flags and short strings.

A value is carried to another process only if the rest of its owner has not changed with it. The number of a cached
shard, or a flag that says that a file is open, would be a lie without the shard or the file.
"""

import contextlib
import enum
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

from torch.utils.data import Dataset

from memsafe._inspection import generators, passive, reachable
from memsafe._inspection.passive import MISSING, is_a
from memsafe._inspection.reachable import Found, Slot

_MAX_OWNERS, _MAX_ITEMS, _MAX_ATTRIBUTES = 4096, 64, 512
_MAX_TEXT_LENGTH, _MAX_TUPLE_LENGTH = 256, 8
_is_number = passive.exactly(int, float, bool, type(None))
_GENERATOR = object()
_call = operator.methodcaller("__call__")

MOVING, FLAG, HANDLE = "moving", "flag", "handle"
"""A value has changed several times, or once. A handle is an attribute that became an integer, as a descriptor does."""
Entry = tuple[Any, Any, str, bool]
"""A value's key, the value, its kind, and whether it has changed with every batch, as a counter does."""
Values = dict[str, tuple[Entry, ...]]
"""Maps each owner's path to those of its values that reading has changed."""


class Selection(enum.Enum):
    """Which values a load sets. One that changed only once often records that its process has been set up."""

    USUAL = enum.auto()
    """All but possible handles."""
    MOVING = enum.auto()
    MOVING_AFTER_SETUP = enum.auto()
    """The same, and what this process has set up by itself stays."""
    ALL = enum.auto()
    NONE = enum.auto()
    COUNTERS = enum.auto()


_KINDS = {
    Selection.USUAL: (MOVING, FLAG),
    Selection.MOVING: (MOVING,),
    Selection.MOVING_AFTER_SETUP: (MOVING,),
    Selection.ALL: (MOVING, FLAG, HANDLE),
    Selection.NONE: (),
    Selection.COUNTERS: (MOVING,),
}


def selections(values: Values | None) -> list[Selection]:
    """Return the ways to load these values that a check should try, likeliest first."""
    kinds = {kind for entries in (values or {}).values() for _, _, kind, _ in entries}
    if kinds - {MOVING}:
        return list(Selection)[:-1]
    return [Selection.USUAL, Selection.NONE] if kinds else [Selection.USUAL]


class DatasetValues:
    """Tracks the plain values of a dataset and a collate function. Create it after `worker_init_fn`."""

    def __init__(self, dataset: object, collate_fn: object = None) -> None:
        self._owners = {path: _Watched(places) for path, places in _places(dataset, collate_fn)}
        self._changed: dict[str, _Watched] = {}
        self._has_new_objects = False
        self._list_readers()

    def observe(self, *, by_reading: bool = True) -> bool:
        """Note what has changed since the last call, and return whether any value has done so for the first time.

        Without `by_reading`, the changes are the training loop's own and are not counted.
        """
        if self._ids() == self._last_ids:
            return False
        is_news = False
        for path, owner in list(self._owners.items()):
            if owner.places.is_too_long():  # A container that keeps growing is a cache.
                del self._owners[path]
                self._changed.pop(path, None)
            else:
                is_news |= owner.observe(by_reading)
                self._has_new_objects |= owner.has_new_objects()
                if owner.counts:
                    self._changed[path] = owner
        self._list_readers() if len(self._owners) < self._listed else self._remember_ids()
        return is_news

    def has_new_objects(self) -> bool:
        """Return whether anything but a plain value has been replaced or added since the start."""
        self.observe(by_reading=False)
        return self._has_new_objects

    def after_batch(self) -> bool:
        """Like `observe`, and also note which values have stood still since the last batch."""
        is_news = self.observe()
        for owner in self._changed.values():
            owner.end_batch()
        return is_news

    def state(self) -> Values:
        """Return the values as they were at the last `observe`."""
        return {path: entries for path, owner in self._changed.items() if (entries := owner.entries())}

    def load(self, values: Values | None, selection: Selection = Selection.USUAL, *, is_later: bool = False) -> None:
        """Load `values`, and put all others back as they were at the start.

        If this state `is_later` than the last one loaded, what this process has set once by itself since then stays.
        """
        self.observe()
        values = values or {}
        for path in (self._changed.keys() | values.keys()) & self._owners.keys():
            owner = self._changed[path] = self._owners[path]
            owner.load(values.get(path, ()), selection, is_later)
        self._remember_ids()

    @contextlib.contextmanager
    def advanced(self, before: Values, batches: int) -> Iterator[bool]:
        """Move each number on as if the one batch since `before` had been `batches` more. Yield whether any moved."""
        self.observe()
        now, moved = self.state(), False
        for path, entries in before.items():
            for key, old, _, _ in entries if path in now else ():
                slot = self._owners[path].places.slot(key)
                new = slot.get()
                if all(type(each) in (int, float) for each in (old, new)) and old != new:
                    moved = slot.put(new + (new - old) * batches) or moved
        try:
            yield moved
        finally:
            if moved:
                self.load(now, is_later=True)

    def _list_readers(self) -> None:
        places = [owner.places for owner in self._owners.values()]
        self._dicts = [each.container for each in places if is_a(each.container, dict)]
        self._lists = [each.container for each in places if type(each.container) is list]
        self._getters = [getter for each in places for getter in each.getters]
        self._listed = len(places)
        self._remember_ids()

    def _remember_ids(self) -> None:
        self._last_ids = self._ids()

    def _ids(self) -> list[int]:
        """This runs after every batch, so its loops run in C. The owners keep plain values alive, so ids are unique."""
        try:
            return [*map(id, itertools.chain(*map(dict.values, self._dicts), *self._lists, map(_call, self._getters)))]
        except (AttributeError, ValueError):  # A slot or a cell has been emptied.
            self._getters = [slot.get for owner in self._owners.values() for slot in owner.places.slots.values()]
            return self._ids()


class Rebinding:
    """Records which attributes and items a call gives other objects, so that this can be undone and done again."""

    def __init__(self, dataset: object, collate_fn: object, call: Callable[[], object]) -> None:
        before = [(places, places.read()) for _, places in _places(dataset, collate_fn)]
        call()
        self._changes = [
            (places.slot(key), old.get(key, MISSING), new.get(key, MISSING))
            for places, old, new in ((places, old, places.read()) for places, old in before)
            for key in {**old, **new}
            if old.get(key, MISSING) is not new.get(key, MISSING)
        ]

    def undo(self) -> None:
        for slot, old, _ in reversed(self._changes):
            _put(slot, old)

    def redo(self) -> None:
        for slot, _, new in self._changes:
            _put(slot, new)


class _Places:
    """The places that one object, class, container, closure or module stores values in."""

    def __init__(self, container: Any = None, slots: dict[Any, Slot] | None = None, most: int = _MAX_ITEMS) -> None:
        self.container, self.slots, self.most_items = container, slots or {}, most
        self.getters = list(map(_getter, self.slots.values()))

    def is_too_long(self) -> bool:
        container = self.container
        return container is not None and passive.container_base(container).__len__(container) > self.most_items

    def read(self) -> dict[Any, Any]:
        items = () if self.container is None else list(passive.items(self.container))
        stored = {key: value for key, value in items if type(key) is str or type(key) is int}
        return stored | {key: value for key, slot in self.slots.items() if (value := slot.get()) is not MISSING}

    def slot(self, key: Any) -> Slot:
        return self.slots.get(key) or Slot(self.container, key, True)


class _Opaque(int):
    """The id of an object that is no plain value. Holding the object itself would keep its memory in use."""


class _Watched:
    """One owner's values at the start and when last seen, and how often each has changed."""

    def __init__(self, places: _Places) -> None:
        self.places = places
        self._start = self._seen = self._read()
        self.counts: dict[Any, int] = {}
        self._opaque_changes = 0
        self._rested: set[Any] = set()
        self._last_changed: set[Any] = set()

    def observe(self, by_reading: bool) -> bool:
        before, now, known = self._seen, self._read(), len(self.counts)
        self._seen, is_opaque = now, False
        for key in {**before, **now} if by_reading else ():
            old, new = before.get(key, MISSING), now.get(key, MISSING)
            if new is _GENERATOR or _is_same(old, new):
                continue
            if _Opaque in (type(old), type(new)) or new is MISSING:
                is_opaque = True
            else:
                self.counts[key] = self.counts.get(key, 0) + 1
                self._last_changed.add(key)
        self._opaque_changes += is_opaque
        return len(self.counts) > known

    def has_new_objects(self) -> bool:
        return any(
            type(value) is _Opaque and not _is_same(self._start.get(key), value) for key, value in self._seen.items()
        )

    def end_batch(self) -> None:
        self._rested |= self.counts.keys() - self._last_changed
        self._last_changed.clear()

    def entries(self) -> tuple[Entry, ...]:
        return tuple(
            (key, self._seen[key], self._kind(key), key not in self._rested)
            for key in self.counts
            if self._is_carried(key)
        )

    def load(self, entries: tuple[Entry, ...], selection: Selection, is_later: bool) -> None:
        known = {key: kind for key, _, kind, _ in entries}
        wanted = {
            key: value
            for key, value, kind, is_counter in entries
            if kind in _KINDS[selection] and (is_counter or selection is not Selection.COUNTERS)
        }
        carried = [key for key in self.counts if self._is_carried(key)]
        for key in [*reversed(carried), *(key for key in wanted if key not in self.counts)]:
            start, kind = self._start.get(key, MISSING), known.get(key) or self._kind(key)
            is_own = kind != MOVING and key in self.counts and (is_later or selection is Selection.MOVING_AFTER_SETUP)
            if is_own or type(start) is _Opaque or start is _GENERATOR:
                continue
            if key in wanted:
                self.counts[key] = 2 if kind == MOVING else 1
                _put(self.places.slot(key), wanted[key])
            elif not is_later:
                del self.counts[key]
                _put(self.places.slot(key), start)
        self._rested = {key for key, _, _, is_counter in entries if not is_counter}
        self._last_changed.clear()
        self._seen = self._read()

    def _is_carried(self, key: Any) -> bool:
        value = self._seen.get(key, MISSING)
        is_plain = not (value is MISSING or value is _GENERATOR or type(value) is _Opaque)
        return is_plain and self._opaque_changes < min(2, self.counts[key])

    def _kind(self, key: Any) -> str:
        if self.counts[key] > 1:
            return MOVING
        value, is_attribute = self._seen.get(key), self.places.most_items > _MAX_ITEMS or key in self.places.slots
        return HANDLE if is_attribute and self._start.get(key) is None and type(value) is int and value > 2 else FLAG

    def _read(self) -> dict[Any, Any]:
        return {
            key: value if _is_plain(value) else _GENERATOR if is_a(value, generators.KINDS) else _Opaque(id(value))
            for key, value in self.places.read().items()
        }


def _places(dataset: object, collate_fn: object) -> Iterator[tuple[str, _Places]]:
    paths: set[str] = set()
    seen: set[int] = set()
    private: set[int] = set()
    for found in reachable.walk({"dataset": dataset, "collate_fn": collate_fn}):
        if id(found.parent) in private or _is_a_librarys_own(found):
            private.add(id(found))
        elif id(found.value) not in seen and len(paths) < _MAX_OWNERS:
            seen.add(id(found.value))
            for suffix, places in _places_in(found):
                path = found.path + suffix
                while path in paths:  # Two classes can have one name.
                    path += "'"
                if not places.is_too_long():
                    paths.add(path)
                    yield path, places


def _places_in(found: Found) -> Iterator[tuple[str, _Places]]:
    value = found.value
    if type(value) is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        slots = {name: Slot(cell, "cell_contents", False) for name, cell in cells}
        slots |= {name: Slot(value.__globals__, name, True) for name in reachable.assigned_globals(value)}
        yield from [("", _Places(slots=slots))] if slots else ()
    elif is_a(value, type):
        members = passive.class_attributes(value).items()
        slots = {name: Slot(value, name, False) for name, item in members if _is_plain(item) and name[:2] != "__"}
        yield from [("", _Places(slots=slots))] if slots and not _is_installed(value) else ()
    elif found.slot or not found.parent:  # Otherwise it is a cell, or the globals of a module.
        if is_a(value, dict) or type(value) is list:
            yield "[]", _Places(value)
        attributes, fields = reachable.attributes_of(value), reachable.slot_names(value)
        if attributes is not None or fields:
            yield "", _Places(attributes, {name: Slot(value, name, False) for name in fields}, _MAX_ATTRIBUTES)


def _is_a_librarys_own(found: Found) -> bool:
    """Return whether an object is a library's client, file or the like, whose values only that library may set."""
    kind = type(found.value)
    if not found.parent or kind is SimpleNamespace or callable(found.value) or passive.inherits(Dataset, kind):
        return False
    return _is_installed(kind)


@passive.cached_by_class
def _is_installed(kind: type) -> bool:
    return reachable.is_installed(passive.instance_dict(sys.modules.get(passive.module_name(kind))) or {})


def _getter(slot: Slot) -> Callable[[], Any]:
    """Return a function that reads a slot, and that runs in C where possible."""
    owner, key, is_item = slot
    if is_item:
        return functools.partial(dict.get, owner, key)
    if is_a(owner, type):
        return functools.partial(passive.class_attributes(owner).get, key)
    descriptor = passive.field_descriptor(type(owner), key)
    return slot.get if slot.get() is MISSING else functools.partial(descriptor.__get__, owner)


def _put(slot: Slot, value: Any) -> None:
    slot.delete() if value is MISSING else slot.put(value)


def _is_plain(value: Any) -> bool:
    if type(value) is str:
        return len(value) <= _MAX_TEXT_LENGTH
    if type(value) is tuple:
        return len(value) <= _MAX_TUPLE_LENGTH and all(map(_is_number, value))
    return _is_number(value) or (passive.is_numpy_scalar(value) and value.dtype.kind in "biuf")


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and bool(old == new))
