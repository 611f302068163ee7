"""A walk over what a dataset holds: attributes, containers, classes, closures, and the globals that its code names.

It runs none of the dataset's code and has a bounded cost. It only samples a long container, as each object that a
forked worker looks at costs it a copy of that page. Paths read like Python, and are the same in every process.
"""

import contextlib
import dis
import enum
import functools
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from memsafe._inspection import generators

MISSING: Any = object()
CONTAINERS = (dict, list, tuple, deque)
CACHED_FUNCTION: Any = type(functools.cache(len))
ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None)})

_MAX_OBJECTS = 20_000
_MAX_PARTS = 4096  # Of a container of datasets, transforms or generators.
_MAX_DICT_ITEMS, _MAX_LIST_ITEMS, _SAMPLED_ITEMS = 64, 16, 2
_MAX_ATTRIBUTES = 512
_LEAVES = (*generators.KINDS, torch.Tensor, np.ndarray, np.generic, str, bytes, enum.Enum, *weakref.ProxyTypes)
_CLOSED_PACKAGES = frozenset({*sys.stdlib_module_names, "memsafe", "numpy", "pandas", "pyarrow", "polars", "PIL"})
_OPEN_STANDARD_MODULES = ("types", "argparse", "collections", "functools")
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"_modules"}
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]
_GLOBAL_NAME_SHIFT = int(sys.version_info >= (3, 11))
_Answer = TypeVar("_Answer")


def _for_each_class(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    return functools.lru_cache(1024)(function)


class Slot(NamedTuple):
    """Where a value is kept: an item of a container or of a `__dict__`, or else an attribute."""

    owner: Any
    key: Any
    is_item: bool

    def get(self) -> Any:
        """The value, or `MISSING`."""
        owner, key, is_item = self
        try:
            if not is_item:
                return vars(owner)[key] if issubclass(type(owner), type) else object.__getattribute__(owner, key)
            return dict.get(owner, key, MISSING) if isinstance(owner, dict) else _base(owner).__getitem__(owner, key)
        except (AttributeError, LookupError, ValueError):
            return MISSING

    def put(self, value: Any) -> bool:
        """False if it cannot be written, as in a tuple or a bound method."""
        owner, key, is_item = self
        try:
            if not is_item:
                (type if issubclass(type(owner), type) else object).__setattr__(owner, key, value)
            elif type(owner) is list and key == len(owner):
                owner.append(value)
            else:
                owner[key] = value
        except (AttributeError, LookupError, TypeError):
            return False
        return True


class Found(NamedTuple):
    path: str
    value: Any
    slot: Slot | None
    """None for a root, a class, or the globals of a module."""
    parent: "Found | None"


def walk(
    roots: Mapping[str, object], max_objects: int = _MAX_OBJECTS, max_parts: int = _MAX_PARTS, *, code: bool = True
) -> Iterator[Found]:
    """All but `ATOMS`, nearest first. An object comes once for each slot that holds it, and is entered once."""
    queue = [Found(path, value, None, None) for path, value in roots.items()]
    entered = set()
    for found in itertools.islice(queue, max_objects):
        yield found
        value = found.value
        if id(value) in entered or len(queue) >= max_objects or issubclass(type(value), _LEAVES):
            continue
        entered.add(id(value))
        with contextlib.suppress(Exception):  # A dataset may hold anything, and another thread may be changing it.
            queue.extend(_inside(found, entered, max_parts, code))


def attributes_of(value: object) -> dict[str, Any] | None:
    """An instance's own `__dict__`."""
    kind = type(value)
    if not kind.__dictoffset__ or not _is_open(kind):
        return None
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return attributes if isinstance(attributes, dict) else None


def members_of(value: object) -> dict[str, Any]:
    """An instance's attributes, with those in `__slots__`. Only to be read."""
    attributes = attributes_of(value) or {}
    if not _is_open(type(value)) or not (names := _slot_names(type(value))):
        return attributes
    return attributes | {name: item for name in names if (item := Slot(value, name, False).get()) is not MISSING}


def slot_in(value: object, key: Any, is_attribute: bool) -> Slot:
    """Where `value.key` or `value[key]` is kept, or would be."""
    if not is_attribute:
        return Slot(value, key, True)
    attributes = attributes_of(value)
    if attributes is None or key in _slot_names(type(value)):
        return Slot(value, key, False)
    return Slot(attributes, key, True)


def _inside(found: Found, entered: set[int], max_parts: int, code: bool) -> Iterator[Found]:
    path, value = found[:2]
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        if found.slot is None and found.parent is not None:
            return  # A module's globals: only those that code names are followed.
        for key, item in _items(value, max_parts):
            if type(item) not in ATOMS and (label := _label(key)):
                yield Found(f"{path}[{label}]", item, Slot(value, key, True), found)
        if kind in CONTAINERS:
            return
    if issubclass(kind, type):
        yield from _in_class(found) if code else ()
    elif kind is FunctionType:
        yield from _in_function(found) if code else ()
    elif kind in (MethodType, BuiltinMethodType, staticmethod, classmethod, property):
        yield from _named(found, ("__self__", "__func__", "fget"))
    elif _is_open(kind):
        attributes = attributes_of(value) or {}
        skipped = _MODULE_BOOKKEEPING if issubclass(kind, torch.nn.Module) else ()
        for name, item in itertools.islice(attributes.items(), _MAX_ATTRIBUTES):
            if type(item) not in ATOMS and name not in skipped:
                yield Found(f"{path}.{name}", item, Slot(attributes, name, True), found)
        yield from _named(found, _slot_names(kind))
        if code and id(kind) not in entered:
            yield from (_class(base, found) for base in kind.__mro__ if _is_open(base))


def _named(found: Found, names: Iterable[str]) -> Iterator[Found]:
    for name in names:
        slot = Slot(found.value, name, False)
        if (item := slot.get()) is not MISSING and type(item) not in ATOMS:
            yield Found(f"{found.path}.{name}", item, slot, found)


def _class(kind: type, parent: Found) -> Found:
    """One that is made in a function, of which there may be many of one name, goes by the way to it."""
    if "<locals>" in kind.__qualname__:
        return Found(f"{parent.path}.<class {kind.__name__}>", kind, None, parent)
    return Found(f"{_module_name(kind.__module__)}.{kind.__qualname__}", kind, None, parent)


def _in_class(found: Found) -> Iterator[Found]:
    kind = found.value
    if not _is_open(kind) or _package(kind.__module__) in _CLOSED_PACKAGES or _package(kind.__module__) == "torch":
        return
    module_globals = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    is_installed = _is_installed(module_globals)
    follows_code = not is_installed or _has_generator(module_globals)
    for name, item in vars(kind).items():
        if type(item) in (FunctionType, CACHED_FUNCTION, staticmethod, classmethod, property):
            is_wanted = follows_code
        else:
            is_wanted = issubclass(type(item), generators.KINDS) or not (is_installed or name.startswith("__"))
        if is_wanted and type(item) not in ATOMS:
            yield Found(f"{found.path}.{name}", item, Slot(kind, name, False), found)
    yield from (_class(base, found) for base in kind.__bases__ if _is_open(base))


def _in_function(found: Found) -> Iterator[Found]:
    function = found.value
    code, module_globals = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        slot = Slot(cell, "cell_contents", False)
        if name != "__class__":
            holder = Found(f"{found.path}.<closure {name}>", cell, None, found)
            yield holder
            if (item := slot.get()) is not MISSING and type(item) not in ATOMS:
                yield Found(f"{found.path}.{name}", item, slot, holder)
    yield from _named(found, ("__defaults__", "__kwdefaults__"))
    global_names, all_names = _names_in(code)
    yield from _in_module(module_globals, global_names, all_names, found, depth=2)


def _in_module(
    members: dict[str, Any], names: Iterable[str], all_names: Iterable[str], parent: Found, depth: int
) -> Iterator[Found]:
    """Of a library's globals only generators are followed, or the walk would cover the whole library."""
    module_name = _module_name(members.get("__name__"))
    if _package(module_name) in _CLOSED_PACKAGES or _package(module_name) == "torch":
        return
    is_installed = _is_installed(members)
    yield (holder := Found(module_name, members, None, parent))
    for name in names:
        item = members.get(name)
        if type(item) is ModuleType:
            yield from _in_module(vars(item), all_names, all_names, parent, depth - 1) if depth else ()
        elif type(item) not in ATOMS and (not is_installed or issubclass(type(item), generators.KINDS)):
            yield Found(f"{module_name}.{name}", item, Slot(members, name, True), holder)


def _items(container: Any, max_parts: int) -> Iterable[tuple[Any, Any]]:
    """All of a short container or of one that holds parts of the dataset, and the first few of one of records."""
    base = _base(container)
    items = dict.items(container) if base is dict else enumerate(base.__iter__(container))
    head = list(itertools.islice(items, _SAMPLED_ITEMS))
    length = base.__len__(container)
    if length <= _SAMPLED_ITEMS:
        return head
    is_short = length <= (_MAX_DICT_ITEMS if base is dict else _MAX_LIST_ITEMS)
    if not is_short and not (length <= max_parts and any(is_part(item) for _, item in head)):
        return head
    return list(dict.items(container) if base is dict else enumerate(base.__iter__(container)))


def is_part(item: Any) -> bool:
    """Whether it is a dataset, a transform or a generator, and no mere record."""
    kind = type(item)
    if kind is tuple:  # Such as a transform with its weight.
        return any(type(member) is not tuple and is_part(member) for member in item[:3])
    if issubclass(kind, generators.KINDS) or callable(item):
        return True
    return _is_open(kind) and not issubclass(kind, CONTAINERS) and _is_indexed_or_iterated(kind)


@_for_each_class
def _is_indexed_or_iterated(kind: type) -> bool:
    return any(name in vars(base) for base in kind.__mro__ for name in ("__getitem__", "__iter__"))


def _base(container: object) -> Any:
    """The built-in class, whose methods run none of a subclass's code."""
    kind = type(container)
    return kind if kind in CONTAINERS else next(base for base in CONTAINERS if issubclass(kind, base))


def _label(key: object) -> str:
    """Empty for a key that would read differently in another process."""
    if type(key) is tuple:
        return repr(key) if all(map(_label, key)) else ""
    return repr(key) if type(key) in ATOMS or issubclass(type(key), enum.Enum | np.generic) else ""


@_for_each_class
def _is_open(kind: type) -> bool:
    """Whether its instances can hold a part of a dataset."""
    if issubclass(kind, (*_LEAVES, type, ModuleType)):
        return False
    return kind.__module__ in _OPEN_STANDARD_MODULES or _package(kind.__module__) not in _CLOSED_PACKAGES


@_for_each_class
def _slot_names(kind: type) -> tuple[str, ...]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return tuple(name for name, item in members if type(item) is MemberDescriptorType and not name.startswith("__"))


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that it loads, and all the names that it uses. `dis` would take twenty times as long."""
    operations, arguments = code.co_code[::2], code.co_code[1::2]
    global_names, all_names, at = [], list(code.co_names), -1
    while (at := operations.find(_LOAD_GLOBAL, at + 1)) >= 0:
        high_byte = arguments[at - 1] if operations[at - 1] == dis.EXTENDED_ARG else 0
        global_names.append(code.co_names[(high_byte << 8 | arguments[at]) >> _GLOBAL_NAME_SHIFT])
    for constant in code.co_consts:
        if type(constant) is CodeType:
            global_names += _names_in(constant)[0]
            all_names += _names_in(constant)[1]
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))


def _has_generator(members: dict[str, Any]) -> bool:
    return any(issubclass(kind, generators.KINDS) for kind in set(map(type, members.values())))


def _is_installed(members: dict[str, Any]) -> bool:
    file = str(members.get("__file__"))
    return members.get("__name__") != "__main__" and ("site-packages" in file or "dist-packages" in file)


def _module_name(name: object) -> str:
    return "__main__" if name == "__mp_main__" else str(name)


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]
