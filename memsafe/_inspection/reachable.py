"""The one walk over what a dataset holds: attributes, containers, classes, closures, and the globals its code names.

The walk runs none of the dataset's code, and its time and memory are bounded. It reads only the first items of a long
container, because a forked worker copies the memory page of each object that it touches.

Each object is given a path that reads like Python, such as `dataset.transforms[0].rng`. Paths are the same in every
process. They are keys in checkpoints and they seed `num_workers="auto"`, so their spelling must not change.
"""

import contextlib
import dis
import enum
import functools
import itertools
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from memsafe._inspection import generators, passive
from memsafe._inspection.passive import MISSING, is_a, is_atom

CACHED_FUNCTION: Any = type(functools.cache(len))

_MAX_OBJECTS = 20_000
_MAX_PARTS = 4096  # The longest container of datasets, transforms or generators that is read whole.
_MAX_DICT_ITEMS, _MAX_LIST_ITEMS, _SAMPLED_ITEMS = 64, 16, 2
_MAX_ATTRIBUTES = 512
_MAX_PATH_CHARACTERS = 8_000_000  # Of all paths together. In a linked list, they grow as the square of its length.
_MAX_KEY_LENGTH = 4096
_CONTAINERS = (dict, list, tuple, deque)
_LEAVES = (*generators.KINDS, torch.Tensor, np.ndarray, np.generic, str, bytes, enum.Enum, *weakref.ProxyTypes)
_CLOSED_PACKAGES = frozenset({*sys.stdlib_module_names, "memsafe", "numpy", "pandas", "pyarrow", "polars", "PIL"})
_OPEN_STANDARD_MODULES = ("types", "argparse", "collections", "functools")
_MODULE_TENSORS = ("_parameters", "_buffers")
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"_modules"}
_LOAD_GLOBAL, _STORE_GLOBAL = dis.opmap["LOAD_GLOBAL"], dis.opmap["STORE_GLOBAL"]
_GLOBAL_NAME_SHIFT = int(sys.version_info >= (3, 11))
_is_plain_container = passive.exactly(*_CONTAINERS)
_is_method = passive.exactly(MethodType, BuiltinMethodType, staticmethod, classmethod, property)
_is_code = passive.exactly(FunctionType, CACHED_FUNCTION, staticmethod, classmethod, property)


class Slot(NamedTuple):
    """The place where a value is stored: an item of a container or of a `__dict__`, or else an attribute."""

    owner: Any
    key: Any
    is_item: bool

    def get(self) -> Any:
        """Return the value that is stored here now, or `MISSING`."""
        owner, key, is_item = self
        if not is_item:
            return (
                passive.class_attributes(owner).get(key, MISSING)
                if is_a(owner, type)
                else passive.attribute(owner, key)
            )
        try:
            if not is_a(owner, dict):
                return passive.container_base(owner).__getitem__(owner, key)
            if is_atom(key):
                return dict.get(owner, key, MISSING)
            # Looking up a key such as an enum's member would call its `__hash__`.
            return next((item for each, item in list(dict.items(owner)) if each is key), MISSING)
        except (AttributeError, LookupError, TypeError):
            return MISSING

    def put(self, value: Any) -> bool:
        """Store a value here. Return False if the place cannot be written, as in a tuple or a bound method."""
        owner, key, is_item = self
        try:
            if not is_item and is_a(owner, type):
                type.__setattr__(owner, key, value)
            elif not is_item:
                passive.field_descriptor(type(owner), key).__set__(owner, value)
            elif type(owner) is list and key == len(owner):
                owner.append(value)
            else:
                (OrderedDict if is_a(owner, OrderedDict) else passive.container_base(owner)).__setitem__(
                    owner, key, value
                )
        except (AttributeError, LookupError, TypeError):
            return False
        return True

    def delete(self) -> None:
        """Remove the value, if there is one and its place can be empty."""
        owner, key, is_item = self
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            if is_item:
                (OrderedDict if is_a(owner, OrderedDict) else dict).__delitem__(owner, key)
            else:
                passive.field_descriptor(type(owner), key).__delete__(owner)


class Found(NamedTuple):
    """An object that the walk has reached. Compare these by identity, as `==` would compare the user's objects."""

    path: str
    value: Any
    slot: Slot | None
    """None for a root, a class, the cell of a closure, or the globals of a module."""
    parent: "Found | None"


def walk(
    roots: Mapping[str, object],
    max_objects: int = _MAX_OBJECTS,
    max_parts: int = _MAX_PARTS,
    *,
    code: bool = True,
    records: bool = False,
) -> Iterator[Found]:
    """Yield what the roots hold, nearest first, except for numbers, strings and None.

    An object is yielded once for each slot that holds it, and entered once. With `code`, the walk follows classes and
    functions. With `records`, it reads up to `max_parts` items of every container, whatever they are.
    """
    queue = [Found(path, value, None, None) for path, value in roots.items()]
    entered, characters = set(), 0
    for found in queue:
        yield found
        if id(found.value) in entered or is_a(found.value, _LEAVES):
            continue
        if len(queue) >= max_objects or characters >= _MAX_PATH_CHARACTERS:
            continue
        entered.add(id(found.value))
        with contextlib.suppress(Exception):  # Another thread may be changing the object.
            for child in _children(found, entered, max_parts, code, records):
                queue.append(child)
                characters += len(child.path)
                if len(queue) >= max_objects or characters >= _MAX_PATH_CHARACTERS:
                    break


def attributes_of(value: object) -> dict[str, Any] | None:
    """Return the `__dict__` of an object that the walk enters. It may be of a subclass of dict."""
    return passive.instance_dict(value) if _is_open(type(value)) else None


def members_of(value: object) -> dict[str, Any]:
    """Return a new dict of the attributes of an object that the walk enters, including those in `__slots__`."""
    return passive.attributes(value) if _is_open(type(value)) else {}


def slot_names(value: object) -> list[str]:
    """Return the names in the `__slots__` of an object that the walk enters."""
    return list(passive.slot_descriptors(type(value))) if _is_open(type(value)) else []


def assigned_globals(function: Any) -> list[str]:
    """Return the globals that a function assigns to, unless it is a library's."""
    members = function.__globals__
    if _has_closed_code(_global_text(members, "__name__")) or is_installed(members):
        return []
    return list(_assigned_in(function.__code__))


def slot_in(value: object, key: Any, is_attribute: bool) -> Slot:
    """Return the place where `value.key` or `value[key]` is stored, or would be."""
    if not is_attribute:
        return Slot(value, key, True)
    attributes = attributes_of(value)
    if attributes is None or key in passive.slot_descriptors(type(value)):
        return Slot(value, key, False)
    return Slot(attributes, key, True)


def is_part(item: Any) -> bool:
    """Return whether an item looks like a dataset, a transform or a generator, as opposed to a record."""
    kind = type(item)
    if kind is tuple:  # Such as a transform with its weight.
        return any(type(member) is not tuple and is_part(member) for member in item[:3])
    if issubclass(kind, generators.KINDS) or callable(item):
        return True
    return _is_open(kind) and not issubclass(kind, _CONTAINERS) and _is_indexed_or_iterated(kind)


def _children(found: Found, entered: set[int], max_parts: int, code: bool, records: bool) -> Iterator[Found]:
    path, value = found[:2]
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        if found.slot is None and found.parent is not None:
            return  # These are a module's globals. Only those that some code names are followed.
        for key, item in passive.first(
            passive.items(value), max_parts if records else _count_to_read(value, max_parts)
        ):
            if not is_atom(item) and (label := _label(key)):
                yield Found(f"{path}[{label}]", item, Slot(value, key, True), found)
        if _is_plain_container(value):
            return
    if issubclass(kind, type):
        yield from _in_class(found) if code else ()
    elif kind is FunctionType:
        yield from _in_function(found) if code else ()
    elif _is_method(value):
        yield from _named(found, ("__self__", "__func__", "fget"))
    elif _is_open(kind):
        yield from _in_instance_dict(found)
        yield from _named(found, passive.slot_descriptors(kind))
        if code and id(kind) not in entered:
            yield from (_class(base, found) for base in passive.mro(kind) if _is_open(base))


def _in_instance_dict(found: Found) -> Iterator[Found]:
    if (attributes := passive.instance_dict(found.value)) is None:
        return
    skipped = _MODULE_BOOKKEEPING if is_a(found.value, torch.nn.Module) else ()
    for key, item in passive.first(dict.items(attributes), _MAX_ATTRIBUTES):
        if is_atom(item) or not is_a(key, str):
            continue
        name = str.__str__(key)
        if name not in skipped or (name in _MODULE_TENSORS and is_a(item, dict) and dict.__len__(item)):
            yield Found(f"{found.path}.{name}", item, Slot(attributes, key, True), found)


def _named(found: Found, names: Iterable[str]) -> Iterator[Found]:
    for name in names:
        slot = Slot(found.value, name, False)
        if (item := slot.get()) is not MISSING and not is_atom(item):
            yield Found(f"{found.path}.{name}", item, slot, found)


def _class(kind: type, parent: Found) -> Found:
    """A class that is defined in a function is named by the path to it, since many may have the same name."""
    name = passive.qualified_name(kind)
    if "<locals>" in name:
        return Found(f"{parent.path}.<class {passive.class_name(kind)}>", kind, None, parent)
    return Found(f"{_canonical(passive.module_name(kind))}.{name}", kind, None, parent)


def _in_class(found: Found) -> Iterator[Found]:
    kind = found.value
    if not _is_open(kind) or _has_closed_code(passive.module_name(kind)):
        return
    module_globals = passive.instance_dict(sys.modules.get(passive.module_name(kind))) or {}
    is_library = is_installed(module_globals)
    follows_code = not is_library or _has_generator(module_globals)
    for name, item in list(passive.class_attributes(kind).items()):
        if type(name) is not str or is_atom(item):
            continue
        if _is_code(item):
            is_wanted = follows_code
        else:
            is_wanted = is_a(item, generators.KINDS) or not (is_library or name.startswith("__"))
        if is_wanted:
            yield Found(f"{found.path}.{name}", item, Slot(kind, name, False), found)
    yield from (_class(base, found) for base in passive.bases(kind) if _is_open(base))


def _in_function(found: Found) -> Iterator[Found]:
    function = found.value
    code, module_globals = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        slot = Slot(cell, "cell_contents", False)
        if name != "__class__":
            holder = Found(f"{found.path}.<closure {name}>", cell, None, found)
            yield holder
            if (item := slot.get()) is not MISSING and not is_atom(item):
                yield Found(f"{found.path}.{name}", item, slot, holder)
    yield from _named(found, ("__defaults__", "__kwdefaults__"))
    global_names, all_names = _names_in(code)
    yield from _in_module(module_globals, global_names, all_names, found, depth=2)


def _in_module(
    members: dict[str, Any], names: Iterable[str], all_names: Iterable[str], parent: Found, depth: int
) -> Iterator[Found]:
    """Among an installed library's globals only generators are followed, or the walk would cover the whole library."""
    module_name = _canonical(_global_text(members, "__name__"))
    if _has_closed_code(module_name):
        return
    is_library = is_installed(members)
    yield (holder := Found(module_name, members, None, parent))
    for name in names:
        item = dict.get(members, name)
        if type(item) is ModuleType:
            yield from _in_module(vars(item), all_names, all_names, parent, depth - 1) if depth else ()
        elif not is_atom(item) and (not is_library or is_a(item, generators.KINDS)):
            yield Found(f"{module_name}.{name}", item, Slot(members, name, True), holder)


def _count_to_read(container: Any, max_parts: int) -> int:
    """A container is read whole if it is short or holds parts of the dataset. Of records, the first few are read."""
    base = passive.container_base(container)
    length: int = base.__len__(container)
    if length <= (_MAX_DICT_ITEMS if base is dict else _MAX_LIST_ITEMS):
        return length
    head = passive.first(passive.items(container), _SAMPLED_ITEMS)
    return length if length <= max_parts and any(is_part(item) for _, item in head) else _SAMPLED_ITEMS


def _label(key: Any) -> str:
    """Return a key as a path spells it. This is empty for a key that would read differently in another process."""
    if type(key) is tuple:
        labels = [_label(each) for each in key] if len(key) <= _MAX_KEY_LENGTH else [""]
        return f"({', '.join(labels)}{',' * (len(labels) == 1)})" if all(labels) else ""
    if (type(key) is str or type(key) is bytes) and len(key) > _MAX_KEY_LENGTH:
        return ""
    if is_a(key, enum.Enum):  # As `Enum.__repr__` spells it, which the class may have replaced.
        name, value = passive.attribute(key, "_name_"), passive.plain_repr(passive.attribute(key, "_value_"))
        member = passive.class_name(type(key)) + (f".{name}" if type(name) is str else "")
        return f"<{member}>" if value is None else f"<{member}: {value}>"
    return repr(key) if is_atom(key) or passive.is_numpy_scalar(key) else ""


@passive.cached_by_class
def _is_indexed_or_iterated(kind: type) -> bool:
    return any(passive.class_attribute(kind, name) is not MISSING for name in ("__getitem__", "__iter__"))


@passive.cached_by_class
def _is_open(kind: type) -> bool:
    """Return whether the walk enters a class's instances, because they can hold a part of a dataset."""
    if issubclass(kind, (*_LEAVES, type, ModuleType)):
        return False
    return passive.module_name(kind) in _OPEN_STANDARD_MODULES or passive.package_name(kind) not in _CLOSED_PACKAGES


def _has_closed_code(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _CLOSED_PACKAGES or package == "torch"


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the globals that the code loads, and all the names that it uses. `dis` would take twenty times as long."""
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


@functools.lru_cache(4096)
def _assigned_in(code: CodeType) -> tuple[str, ...]:
    if _STORE_GLOBAL not in code.co_code[::2]:
        return ()
    return tuple(dict.fromkeys(each.argval for each in dis.get_instructions(code) if each.opcode == _STORE_GLOBAL))


def _has_generator(members: dict[str, Any]) -> bool:
    return any(map(issubclass, map(type, dict.values(members)), itertools.repeat(generators.KINDS)))


def is_installed(members: dict[str, Any]) -> bool:
    file = _global_text(members, "__file__")
    return _global_text(members, "__name__") != "__main__" and ("site-packages" in file or "dist-packages" in file)


def _global_text(members: dict[str, Any], name: str) -> str:
    text = dict.get(members, name)
    return text if type(text) is str else "None"


def _canonical(module_name: str) -> str:
    """A spawned worker imports the main script under another name."""
    return "__main__" if module_name == "__mp_main__" else module_name
