"""Notice that a dataset has been changed since persistent workers took their copies of it."""

import dis
import enum
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch

from memsafe._inspection import passive, reachable

_MAX_OBJECTS, _MAX_ATTRIBUTES, _MAX_PARTS = 1000, 128, 256
_SAMPLED_ITEMS = 8
_READING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward", "__len__")
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_OPAQUE = "opaque"
_is_container = passive.exactly(list, tuple, dict)


class AttributeRecord:
    """A record of the plain attributes of a dataset, and of the datasets and transforms that it wraps.

    Tensors, arrays and other objects are left out. They may be in shared memory, where a change does reach the workers.
    """

    def __init__(self, dataset: object) -> None:
        self._summaries = {path: summary for path, _, _, summary in _attributes(dataset)}

    def changed_path(self, dataset: object) -> str | None:
        """Return the path of an attribute that has changed, such as `dataset.dataset.epoch`, or None."""
        for path, kind, name, summary in _attributes(dataset):
            before = self._summaries.get(path, summary)
            if summary == before or _OPAQUE in (summary, before):
                continue
            is_filled_cache = name.startswith("_") and before in (_summary(None), _summary({}), _summary([]))
            if not is_filled_cache and not _is_set_by_reading(kind, name):
                return path
        return None


def _attributes(dataset: object) -> Iterator[tuple[str, type, str, Any]]:
    """Yield the path, the owner's class, the name and a summary of each attribute of the dataset and its parts."""
    followed: set[int] = set()  # Of `Found`s. The walk keeps them alive.
    owners: set[int] = set()
    for found in reachable.walk({"dataset": dataset}, _MAX_OBJECTS, _MAX_PARTS, code=False):
        owner, kind = found.value, type(found.value)
        if found.parent is not None and id(found.parent) not in followed:
            continue
        if found.parent is not None and _is_container(owner):
            followed.add(id(found))
        elif (found.parent is None or reachable.is_part(owner)) and id(owner) not in owners:
            followed.add(id(found))
            owners.add(id(owner))
            skipped = _MODULE_BOOKKEEPING if issubclass(kind, torch.nn.Module) else ()
            for name, value in passive.first(reachable.members_of(owner).items(), _MAX_ATTRIBUTES):
                if name not in skipped:
                    yield f"{found.path}.{name}", kind, name, _summary(value)


def _summary(value: Any, depth: int = 2) -> Any:
    """Return plain data that differs when the value does, or `_OPAQUE` for a value that is not compared."""
    kind = type(value)
    if kind is float:
        return (value.hex(),)  # So that NaN equals itself.
    if passive.is_atom(value) or kind is range or passive.is_path(value):
        return (value,)
    if passive.is_numpy_scalar(value) and issubclass(kind, np.number | np.bool_):
        return _summary(value.item()) if passive.is_atom(value.item()) else _OPAQUE
    if _is_container(value) and depth:
        items = (
            passive.first(value.values(), _SAMPLED_ITEMS)
            if kind is dict
            else value[:: len(value) // _SAMPLED_ITEMS + 1]
        )
        return len(value), [_summary(item, depth - 1) for item in items]
    if kind is FunctionType:
        return (value.__code__,)
    if issubclass(kind, enum.Enum):
        return "member", id(value)
    return ("class", id(kind)) if callable(value) else _OPAQUE


def _is_set_by_reading(kind: type, name: str) -> bool:
    """Return whether reading a sample sets an attribute. It is then a worker's own counter or cache."""
    methods: dict[str, Any] = {}
    for base in reversed(passive.mro(kind)):
        methods.update(passive.class_attributes(base))
    names = list(_READING_METHODS)
    for method_name in names:
        if type(method := methods.get(method_name)) is FunctionType:
            names += (each for each in method.__code__.co_names if each not in names)
            steps = list(dis.get_instructions(method))
            if any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
                return True
            if _adds_item(steps, name):
                return True
    return False


def _adds_item(steps: list[dis.Instruction], name: str) -> bool:
    """Return whether the code does something like `self.name[key] = value` or `self.name.append(value)`."""
    for step, following, last in zip(steps, steps[1:], steps[2:], strict=False):
        is_loaded = step.opname == "LOAD_ATTR" and step.argval == name
        if is_loaded and (last.opname == "STORE_SUBSCR" or following.argval in ("append", "setdefault", "update")):
            return True
    return False
