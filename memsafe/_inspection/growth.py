"""Find what has grown in a worker, such as a cache that the dataset fills, so that a warning can name it."""

import contextlib
import functools
import gc
import itertools
import operator
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from memsafe._base.text import MIB, format_bytes
from memsafe._inspection import leaves, passive, reachable
from memsafe._inspection.passive import is_a
from memsafe._inspection.reachable import CACHED_FUNCTION, Found

_FIRST_WALK_OBJECTS, _FIRST_WALK_PARTS = 150, 4
_LATER_WALK_OBJECTS = 6000
_SAMPLED_ITEMS, _SAMPLED_MEMBERS, _SAMPLED_PLACES = 24, 8, 4096
_MAX_SIZED_OBJECTS = 20_000
_NAMED_FROM_BYTES = MIB
_COLLECTIONS = (dict, list, set, deque)
_POSITION = re.compile(r"\[\d+\]")


class Growth:
    """Records the sizes of the dataset's containers when a worker starts, to compare them later."""

    def __init__(self, dataset: object, collate_fn: object = None) -> None:
        self._roots = {"dataset": dataset, "collate_fn": collate_fn}
        everything = list(reachable.walk(self._roots, _FIRST_WALK_OBJECTS, _FIRST_WALK_PARTS))
        self._before = {found.path: _extent(found.value, places=3) for found in everything}
        self._depth_seen = _depth(everything[-1]) if len(everything) == _FIRST_WALK_OBJECTS else sys.maxsize

    def describe(self) -> str:
        """Describe the largest growth, as in `dataset.cache: 12,000 items, +1.1 GiB`. Empty if there is none."""
        grown: dict[str, list[tuple[Found, int, int]]] = defaultdict(list)
        others: dict[int, object] = {}
        for found, before, now in self._grown(others):
            grown[_POSITION.sub("[*]", found.path)].append((found, before, now))
        sizer, largest = _Sizer(others), (_NAMED_FROM_BYTES - 1, "")
        for pattern, group in sorted(grown.items(), key=lambda item: -sum(now for _, _, now in item[1])):
            value = group[0][0].value
            name = pattern if len(group) > 1 else group[0][0].path
            gain = sum(now - before for _, before, now in group)
            if _is_buffer(value):
                largest = max(largest, (gain, f"{name}: +{format_bytes(gain)}"))
                continue
            with contextlib.suppress(Exception):  # An item may be anything, and another thread may be adding more.
                gain_bytes = int(gain * sizer.item_bytes(value))
                items = sum(now for _, _, now in group)
                text = f"{name}: {items:,} item{'s' * (items != 1)}, +{format_bytes(gain_bytes)}"
                largest = max(largest, (gain_bytes, text))
        return largest[1]

    def _grown(self, others: dict[int, object]) -> Iterator[tuple[Found, int, int]]:
        """Yield each container that has grown, with its extent before and now.

        This also fills `others` with the rest of the dataset, which must not be counted when an item refers to it, as
        the entries of a cached method refer to `self`.
        """
        # If the dataset has many similar parts, the first walk saw only a few of them.
        alike: dict[str, int] = defaultdict(int)
        for path, extent in self._before.items():
            alike[_POSITION.sub("[*]", path)] += extent
        seen, accounted_for = set(), set()
        for found in list(reachable.walk(self._roots, _LATER_WALK_OBJECTS)):
            if id(found.parent) in accounted_for:
                accounted_for.add(id(found))
                continue
            others[id(found.value)] = found.value
            if found.slot and id(found.value) not in seen and (now := _extent(found.value, _SAMPLED_PLACES)):
                seen.add(id(found.value))
                before = self._before.get(found.path)
                if before is None:
                    usual = alike.get(_POSITION.sub("[*]", found.path))
                    before = 0 if usual == 0 or (usual is None and _depth(found) < self._depth_seen) else now
                if now > before:
                    accounted_for.add(id(found))
                    yield found, before, now


class _Sizer:
    """Estimates the size of a container's items from a sample. An object that items share is counted once."""

    def __init__(self, seen: dict[int, object]) -> None:
        self._seen = seen

    def item_bytes(self, collection: Any) -> float:
        if type(collection) is CACHED_FUNCTION:
            # Its entries are in a dict, and with a `maxsize` also in a list that only the garbage collector sees.
            referents = gc.get_referents(collection)
            if collection.cache_info().maxsize is None:
                length = collection.cache_info().currsize
                return self.item_bytes(next(each for each in referents if type(each) is dict and len(each) == length))
            entries = (each for each in referents if not callable(each))
            count = min(_SAMPLED_ITEMS, collection.cache_info().currsize)
            return float(sum(self._size_bytes(each, 4) for each in itertools.islice(entries, 2 * count)) / count)
        return self._mean_bytes(_newest(collection, _SAMPLED_ITEMS), 5)

    def _mean_bytes(self, items: list[Any], depth: int) -> float:
        return sum(self._size_bytes(item, depth) for item in items) / max(1, len(items))

    def _size_bytes(self, value: Any, depth: int) -> float:
        if id(value) in self._seen or len(self._seen) > _MAX_SIZED_OBJECTS or callable(value):
            return 8
        self._seen[id(value)] = value
        if _is_buffer(value):
            return 128 + _extent(value, 0)
        if passive.is_image(value):
            return leaves.image_bytes(value, padded=True)
        members: Any = value if is_a(value, (*_COLLECTIONS, tuple)) else reachable.members_of(value)
        own_bytes, length = leaves.own_bytes(value), int(passive.container_base(members).__len__(members))
        if not depth or not length:
            return own_bytes
        if length <= 4 * _SAMPLED_MEMBERS and is_a(members, dict):
            return own_bytes + sum(self._size_bytes(each, depth - 1) for each in dict.values(members))
        return own_bytes + length * self._mean_bytes(_newest(members, _SAMPLED_MEMBERS), depth - 1)


def _newest(collection: Any, count: int) -> list[Any]:
    base = passive.container_base(collection)
    if base is dict:
        return passive.first(reversed(dict.items(collection)), count)
    if base in (list, tuple):
        spread = base.__getitem__(collection, slice(None, None, -(base.__len__(collection) // _SAMPLED_PLACES + 1)))
        return passive.first(filter(functools.partial(operator.is_not, None), spread), count)
    return passive.first(set.__iter__(collection) if base is set else base.__reversed__(collection), count)


def _is_buffer(value: object) -> bool:
    return issubclass(type(value), np.ndarray | torch.Tensor | bytearray)


def _extent(value: Any, places: int) -> int:
    """Return a buffer's size in bytes, or a container's number of items.

    A list of None may be a cache that fills up, so a list's items that are not None are estimated from some `places`.
    """
    kind = type(value)
    if kind is CACHED_FUNCTION:
        return int(value.cache_info().currsize)
    if kind is list and value:
        spread = value[:: len(value) // places + 1]
        return len(value) * sum(item is not None for item in spread) // len(spread)
    if issubclass(kind, np.ndarray | torch.Tensor):
        return 0 if issubclass(kind, np.memmap) else leaves.data_bytes(value)
    return next((base.__len__(value) for base in (*_COLLECTIONS, bytearray) if issubclass(kind, base)), 0)


def _depth(found: Found | None) -> int:
    depth = 0
    while found:
        depth, found = depth + 1, found.parent
    return depth
