"""Notices that the dataset was changed after persistent workers took their copies of it."""

import contextlib
import dis
import enum
import itertools
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch

from memsafe._inspection import passive, reachable

_MAX_OBJECTS, _MAX_ATTRIBUTES, _MAX_PARTS = 200, 128, 32
_SAMPLED_ITEMS = 8
_READING_METHODS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward", "__len__")
_MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_OPAQUE = "opaque"


class Fingerprint:
    """The plain attributes of a dataset, and of the datasets and transforms that it wraps.

    Tensors, arrays and other objects do not count, since they may be in shared memory, where a change does arrive.
    """

    def __init__(self, dataset: object) -> None:
        self._summaries = {path: summary for path, _, _, summary in _attributes(dataset)}

    def changed_path(self, dataset: object) -> str | None:
        """Such as `dataset.dataset.epoch`."""
        for path, kind, name, summary in _attributes(dataset):
            before = self._summaries.get(path, summary)
            if summary == before or _OPAQUE in (summary, before):
                continue
            is_filled_cache = name.startswith("_") and before in (_summary(None), _summary({}), _summary([]))
            if not is_filled_cache and not _is_set_by_reading(kind, name):
                return path
        return None


def _attributes(dataset: object) -> Iterator[tuple[str, type, str, Any]]:
    queue, seen = [("dataset", dataset)], {id(dataset)}
    for owner_path, owner in itertools.islice(queue, _MAX_OBJECTS):
        kind = type(owner)
        members = list(itertools.islice(reachable.members_of(owner).items(), _MAX_ATTRIBUTES))
        for name, value in members:
            if name in _MODULE_BOOKKEEPING and issubclass(kind, torch.nn.Module):
                continue
            path = f"{owner_path}.{name}"
            with contextlib.suppress(RuntimeError):  # Another thread is changing a dict.
                yield path, kind, name, _summary(value)
                for step, part in _parts(value):
                    if id(part) not in seen:
                        seen.add(id(part))
                        queue.append((path + step, part))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if passive.is_atom(value):
        return []
    if type(value) not in (list, tuple, dict):
        return [("", value)] if reachable.is_part(value) else []
    items = itertools.islice(value.items() if type(value) is dict else enumerate(value), _MAX_PARTS)
    return [(f"[{key!r}]", item) for key, item in itertools.takewhile(lambda item: reachable.is_part(item[1]), items)]


def _summary(value: Any, depth: int = 2) -> Any:
    kind = type(value)
    if kind is float:
        return (value.hex(),)  # So that NaN equals itself.
    if passive.is_atom(value) or issubclass(kind, enum.Enum | PurePath | range):
        return (value,)
    if issubclass(kind, np.number | np.bool_):
        return _summary(value.item())
    if kind in (list, tuple) and depth:
        return len(value), [_summary(item, depth - 1) for item in value[:: len(value) // _SAMPLED_ITEMS + 1]]
    if kind is dict and depth:
        return len(value), [_summary(item, depth - 1) for item in itertools.islice(value.values(), _SAMPLED_ITEMS)]
    if kind is FunctionType:
        return (value.__code__,)
    return (kind,) if callable(value) else _OPAQUE


def _is_set_by_reading(kind: type, name: str) -> bool:
    """Whether it is a counter or a cache, which each worker keeps for itself: a look at a sample changes it too."""
    methods: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        methods.update(vars(base))
    names = list(_READING_METHODS)
    for method_name in names:
        if type(method := methods.get(method_name)) is FunctionType:
            names += (each for each in method.__code__.co_names if each not in names)
            steps = list(dis.get_instructions(method))
            if any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
                return True
            if _fills(steps, name):
                return True
    return False


def _fills(steps: list[dis.Instruction], name: str) -> bool:
    """As `self.name[key] = value` and `self.name.append(value)` do."""
    for step, following, last in zip(steps, steps[1:], steps[2:], strict=False):
        is_loaded = step.opname == "LOAD_ATTR" and step.argval == name
        if is_loaded and (last.opname == "STORE_SUBSCR" or following.argval in ("append", "setdefault", "update")):
            return True
    return False
