"""Finds the samples that keep a batch from being collated or sent. It runs only after that has failed."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from memsafe._inspection.passive import class_name, is_a

_MAX_DEPTH, _MAX_PARTS, _MAX_SUSPECTS = 4, 64, 6

Suspects = dict[int, str]
"""How each of some samples differs from the others, by its offset in the batch."""


class _Trait(NamedTuple):
    path: str
    name: str


def suspects(samples: Sequence[Any], others: Sequence[Any] = ()) -> list[Suspects]:
    """Return groups of samples that differ from the majority, the likeliest group first.

    Each group differs in one trait, such as a shape, but the last may join them all. `others` are samples from outside
    the batch, which only help to find the majority.
    """
    values: dict[_Trait, dict[int, str]] = defaultdict(dict)
    for offset, sample in enumerate([*samples, *others]):
        for trait, value in _traits(sample, "sample", _MAX_DEPTH):
            values[trait][offset] = value
    found: list[tuple[bool, Suspects]] = []
    for trait, by_offset in values.items():
        [(usual, times)] = Counter(by_offset.values()).most_common(1)
        odd = {
            offset: f"`{trait.path}` has {trait.name} {value}, where {times} other samples have {usual}"
            for offset, value in by_offset.items()
            if value != usual and offset < len(samples)
        }
        if odd and 2 * times > len(by_offset):
            found.append((trait.name == "dtype", odd))  # Stacking converts most dtypes, so those come last.
    found.sort(key=lambda each: (each[0], len(each[1])))
    joined = {offset: how for is_dtype, odd in reversed(found) if not is_dtype for offset, how in odd.items()}
    unique: dict[frozenset[int], Suspects] = {}
    for group in filter(None, [*(odd for _, odd in found[:_MAX_SUSPECTS]), joined]):
        unique.setdefault(frozenset(group), group)
    return list(unique.values())


def first_difference(samples: Sequence[Any]) -> tuple[int, str] | None:
    """Where there is no majority, return the offset of the first sample that differs from the very first, and how."""
    first = dict(_traits(samples[0], "sample", _MAX_DEPTH)) if samples else {}
    for offset, sample in enumerate(samples):
        for trait, value in _traits(sample, "sample", _MAX_DEPTH):
            if first.get(trait, value) != value:
                return offset, f"`{trait.path}` has {trait.name} {value}, where the batch's first has {first[trait]}"
    return None


def failing_alone(samples: Sequence[Any], collate: Callable[[Any], Any]) -> Suspects:
    """Return the samples that cannot even be collated alone, unless that is true of all."""
    found = {}
    for offset, sample in enumerate(samples):
        try:
            collate([sample])
        except Exception as error:
            found[offset] = f"it cannot be collated even alone ({type(error).__name__}: {error})"
    return found if len(found) < len(samples) else {}


def unsendable(batch: Any, length: int | None) -> Suspects:
    """Return the samples whose part of a batch cannot be pickled. `length` is None if the batch is one sample.

    Such a part was not stacked, so it is in a list with an item for each sample. The outermost such list is taken.
    """
    if length is None:
        return {0: how} if (how := _unpicklable(batch, "sample", _MAX_DEPTH)) else {}
    # A list that holds a tensor with a row for each sample is a list of fields, such as `[images, paths]`.
    is_column = is_a(batch, (list, tuple)) and len(batch) == length
    if is_column and not any(is_a(each, torch.Tensor) and each.shape[:1] == (length,) for each in batch):
        found = {offset: _unpicklable(each, "its part of the batch", 0) for offset, each in enumerate(batch)}
        return {offset: how for offset, how in found.items() if how}
    return {offset: how for _, part in _parts(batch) for offset, how in unsendable(part, length).items()}


def _unpicklable(value: Any, path: str, depth: int) -> str:
    if is_a(value, torch.Tensor):
        return f"{path} holds a tensor that is part of an autograd graph" * (value.requires_grad and not value.is_leaf)
    if is_a(value, (dict, list, tuple)):
        inner = (_unpicklable(part, f"{path}[{key!r}]" if depth else path, depth) for key, part in _parts(value, None))
        return next(filter(None, inner), "")
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return f"{path} holds a {class_name(type(value))}, which cannot be pickled ({error})"
    return ""


def _parts(value: Any, most: int | None = _MAX_PARTS) -> Iterator[tuple[Any, Any]]:
    if is_a(value, dict):
        return itertools.islice(dict.items(value), most)
    return itertools.islice(enumerate(value if is_a(value, (list, tuple)) else ()), most)


def _traits(value: Any, path: str, depth: int) -> Iterator[tuple[_Trait, str]]:
    yield _Trait(path, "type"), class_name(type(value))
    if is_a(value, (torch.Tensor, np.ndarray)) and not getattr(value, "is_nested", False):
        yield _Trait(path, "shape"), str(tuple(value.shape))
        # Where lengths vary and are padded, one axis can still be odd.
        yield _Trait(path, "ndim"), str(value.ndim)
        yield from ((_Trait(path, f"size (axis {axis})"), str(size)) for axis, size in enumerate(value.shape))
        yield _Trait(path, "dtype"), str(value.dtype)
        yield _Trait(path, "requires_grad"), str(getattr(value, "requires_grad", False))
    elif is_a(value, dict):
        yield _Trait(path, "keys"), str(sorted(map(str, dict.keys(value))))
    elif is_a(value, (list, tuple)):
        yield _Trait(path, "length"), str(len(value))
    for key, part in _parts(value) if depth else ():
        yield from _traits(part, f"{path}[{key!r}]", depth - 1)
