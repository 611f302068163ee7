"""Notices that a dataset's length has changed, though saving a state may not call its `__len__`.

A state keeps the lengths and integers that the dataset holds. On loading, those that equal `len(dataset)` show what
the length comes from, and their saved values show what it was.
"""

import itertools
from collections import deque
from typing import Any

from memsafe._inspection import passive
from memsafe._sampling.indices import built_in_length

_MAX_OBJECTS, _MAX_DEPTH, _MAX_PARTS = 128, 3, 4


def sizes_in(dataset: object) -> dict[str, int]:
    sizes: dict[str, int] = {}
    waiting: deque[tuple[str, Any, int]] = deque([("", dataset, 0)])
    for _ in range(_MAX_OBJECTS):
        if not waiting:
            break
        path, value, depth = waiting.popleft()
        if size := value if type(value) is int else len(value) if type(value) is dict else built_in_length(value):
            sizes[path] = abs(size)
        if depth < _MAX_DEPTH:
            is_short = type(value) in (list, tuple) and len(value) <= _MAX_PARTS
            parts = enumerate(value) if is_short else list((passive.instance_dict(value) or {}).items())
            waiting += ((f"{path}.{name}", part, depth + 1) for name, part in itertools.islice(parts, _MAX_OBJECTS))
    return sizes


def length_then(saved_sizes: dict[str, int], dataset: object, length: int) -> int | None:
    """Return the length that the dataset had, or None if nothing that it holds shows that."""
    before = [saved_sizes[path] for path, size in sizes_in(dataset).items() if size == length and path in saved_sizes]
    return length if length in before else next(iter(before), None)
